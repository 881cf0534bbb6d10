/** Which dataplane would serve the node, and why. Nothing here changes anything. */
import { HostRecord } from "../ebpf/host-record.ts";
import type { Host } from "../linux/host.ts";
import type { RunPaths } from "../model/paths.ts";
import type { Config, DataplaneName } from "../model/settings.ts";
import type { Selection } from "../uplink/selection.ts";
import { Takeover } from "../uplink/takeover.ts";
import { availablePortMode } from "../vpp/ports.ts";
import { missingBinary } from "../vpp/process.ts";
import { findProgram } from "../vpp/startup.ts";
import { ebpfProblems, firewallWarnings, tryEbpf } from "./ebpf/dataplane.ts";
import {
  bufferProblems,
  hostProblems,
  hostWarnings,
  machineProblems,
  takeoverProblems,
  takeoverWarnings,
} from "./preflight.ts";
import { VETH_WARNING } from "./vpp/dataplane.ts";
import { driversFor, tryVpp } from "./vpp/provider.ts";

export interface Choice {
  readonly dataplane: DataplaneName;
  readonly reason: string;
}

export interface Assessment extends Choice {
  /** Empty if the node can run. */
  readonly problems: readonly string[];
  readonly warnings: readonly string[];
  /** On a VPP node. */
  readonly drivers?: Selection;
}

export const VPP_CAN_RUN: Choice = { dataplane: "vpp", reason: "VPP can run" };

export const insteadOfVpp = (problems: readonly string[]): Choice => ({
  dataplane: "ebpf",
  reason: `VPP cannot run: ${problems.join(" ")}`,
});

/** The choice that the config, or an installed eBPF datapath, has made already. */
export function settledChoice({ dataplane }: Config, paths: RunPaths): Choice | undefined {
  if (dataplane !== "auto") return { dataplane, reason: "the config asks for it" };
  const { reason } = new HostRecord(paths);
  // Changing over would interrupt traffic, which a restart must not.
  return reason === undefined
    ? undefined
    : { dataplane: "ebpf", reason: `it is already installed (${reason}). After a release, auto chooses again.` };
}

export async function assess(config: Config, paths: RunPaths, host: Host): Promise<Assessment> {
  const machine = machineProblems();
  const common = [...machine, ...hostProblems(config, host)];
  if (machine.length > 0) {
    const absent = config.dataplane === "vpp" && !findProgram(config.vpp.binary) ? [missingBinary(config)] : [];
    return {
      dataplane: config.dataplane === "vpp" ? "vpp" : "ebpf",
      reason: "",
      problems: [...common, ...absent],
      warnings: [],
    };
  }
  const warnings = [...config.notices, ...hostWarnings(config, host)];
  let choice = settledChoice(config, paths);
  if (choice?.dataplane !== "ebpf") {
    // An eBPF datapath is released before the takeover, and its own qdisc with it.
    const untouched = !new Takeover(paths).record && new HostRecord(paths).reason === undefined;
    const drivers = driversFor(config, host, new Takeover(paths));
    const problems = [
      ...drivers.problems,
      ...bufferProblems(config),
      ...(untouched ? takeoverProblems(config, host) : []),
      ...(await tryVpp(config, paths)),
    ];
    if (choice || problems.length === 0) {
      warnings.push(
        ...(untouched ? takeoverWarnings(config, host) : []),
        ...(availablePortMode() === "veth" ? [VETH_WARNING] : []),
      );
      return { ...(choice ?? VPP_CAN_RUN), problems: [...common, ...problems], warnings, drivers };
    }
    choice = insteadOfVpp(problems);
  }
  return {
    ...choice,
    problems: [...common, ...ebpfProblems(config, host), ...tryEbpf(config)],
    warnings: [...warnings, ...firewallWarnings()],
  };
}
