/** Which dataplane serves the node, and why. */
import type { Host } from "../linux/host.ts";
import { type Config, type DataplaneName, Problems } from "../model/config.ts";
import type { RunPaths } from "../model/paths.ts";
import { Takeover } from "../uplink/takeover.ts";
import { availablePortMode } from "../vpp/ports.ts";
import { bufferProblems, hostProblems, hostWarnings, machineProblems, takeoverProblems } from "./preflight.ts";
import { tryVpp } from "./vpp-lifecycle.ts";
import { VETH_WARNING } from "./vpp-node.ts";

export interface Assessment {
  readonly dataplane: DataplaneName | undefined;
  readonly reason: string;
  readonly problems: readonly string[];
  readonly warnings: readonly string[];
}

/** What `run` would choose now, and all that would stop it. Changes nothing. */
export async function assess(config: Config, paths: RunPaths, host: Host): Promise<Assessment> {
  const machine = machineProblems();
  const problems = [...machine, ...hostProblems(config, host), ...bufferProblems(config)];
  if (machine.length === 0) {
    if (!new Takeover(paths).record) problems.push(...takeoverProblems(config, host));
    problems.push(...(await tryVpp(config, paths)));
  }
  const warnings = [...hostWarnings(config, host), ...(availablePortMode() === "veth" ? [VETH_WARNING] : [])];
  return { dataplane: problems.length === 0 ? "vpp" : undefined, reason: "VPP can run", problems, warnings };
}

export async function requireFit(config: Config, paths: RunPaths, host: Host): Promise<void> {
  if (machineProblems().length + hostProblems(config, host).length > 0)
    throw new Problems((await assess(config, paths, host)).problems);
}
