/** Opening, inspecting, trying out and releasing the VPP dataplane. */
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { isDeepStrictEqual } from "node:util";
import { VppClient } from "../../../vpp-api/index.ts";
import type { Log } from "../../agent/log.ts";
import type { Host } from "../../linux/host.ts";
import { Namespace } from "../../linux/namespace.ts";
import { RunPaths } from "../../model/paths.ts";
import { type Config, Problems } from "../../model/settings.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { ensureParking, openParking, removeParking } from "../../uplink/parking.ts";
import { type Selected, type Selection, selectDrivers, withDrivers } from "../../uplink/selection.ts";
import { Takeover } from "../../uplink/takeover.ts";
import { choosePortModes } from "../../vpp/ports.ts";
import { missingBinary, VppProcess } from "../../vpp/process.ts";
import { Vpp } from "../../vpp/session.ts";
import { findProgram } from "../../vpp/startup.ts";
import { watchVpp } from "../../vpp/watchdog.ts";
import type { Dataplane, DataplaneContext } from "../contract.ts";
import { bufferProblems, takeoverProblems } from "../preflight.ts";
import { VppNode } from "./dataplane.ts";

/** How long a VPP that is already running gets to answer before it is replaced. */
const ADOPT_MS = 10_000;

/** Gives the NICs back and ends VPP. Safe to repeat, and to run after any crash. */
export async function releaseVpp(paths: RunPaths, log: Log): Promise<void> {
  const takeover = new Takeover(paths);
  const names = takeover.record?.uplinks.map(({ nic }) => nic.name) ?? [];
  const parking = openParking(paths);
  try {
    // Otherwise the NIC comes first, since a VPP with many ports takes seconds to end.
    if (takeover.needsVppStopped) await new VppProcess(paths).stop();
    const { warnings, stranded } = await takeover.giveBack(parking);
    for (const { message } of warnings) log.warn(`while restoring the host: ${message}`);
    await new VppProcess(paths).stop();
    if (stranded.length > 0) throw new Problems(stranded.map(({ message }) => `cannot give a NIC back: ${message}`));
    removeParking(paths);
    if (names.length > 0) log.info(`gave ${names.join(", ")} back to Linux`);
  } finally {
    parking?.close();
  }
}

/** Undoes a takeover that was cut short, or that is of other NICs or settings than `config` gives. One that stands is left. */
export async function undoUnlessStanding(paths: RunPaths, log: Log, config?: Config): Promise<void> {
  const takeover = new Takeover(paths);
  const taken = takeover.record?.uplinks;
  if (!taken) return;
  const parking = openParking(paths);
  const standing = taken.every((_, position) => takeover.standing(position, parking));
  parking?.close();
  const settings = taken.map((uplink) => uplink.settings);
  if (!standing || (config && !isDeepStrictEqual(JSON.parse(JSON.stringify(config.uplinks)), settings)))
    await releaseVpp(paths, log);
}

/** The drivers that are to stay. Once the NICs are taken, the record knows. */
export function driversFor(config: Config, host: Host, takeover: Takeover, failed?: ReadonlySet<string>): Selection {
  const uplinks = takeover.record?.uplinks.map(({ settings, driver, pci }) => ({
    driver: settings.driver === "auto" ? driver : settings.driver,
    pci,
  }));
  return uplinks ? { uplinks, problems: [], reasons: [] } : selectDrivers(config, host, failed);
}

/** A driver that VPP can only start with waits for a second VPP, behind a tap that is already standing. */
const firstStage = (selected: Selected): Selected =>
  driverNamed[selected.driver].stanza ? { ...selected, driver: "af_packet" } : selected;

function bindForStartup(takeover: Takeover, selected: readonly Selected[], parking: Namespace): void {
  for (const [position, { driver }] of selected.entries()) {
    if (!driverNamed[driver].stanza) continue;
    takeover.amend(position, { driver });
    driverNamed[driver].prepare(takeover.site(position, parking));
  }
}

async function adoptOrStart(
  config: Config,
  { paths, log }: DataplaneContext,
  parking: Namespace,
  adopt: boolean,
  beforeStart: () => void,
): Promise<Vpp> {
  const process = new VppProcess(paths);
  if (adopt && process.pids().length > 0 && !process.isOutdated(config)) {
    const vpp = await process.connect({ waitMs: ADOPT_MS }).catch(() => undefined);
    if (vpp?.problems().length === 0) {
      log.info("adopted the running VPP");
      return vpp;
    }
    vpp?.client.close();
  }
  await process.stop();
  beforeStart();
  return process.start(config, parking);
}

/** Starts or adopts VPP. Throws `Problems`, having touched no NIC, if it cannot serve this node. */
export async function openVpp(
  config: Config,
  host: Host,
  surroundings: DataplaneContext,
  adopt: boolean,
  drivers: Selection,
): Promise<Dataplane> {
  const { paths, signal, lost, stale } = surroundings;
  const takeover = new Takeover(paths);
  const problems = [
    ...bufferProblems(config),
    ...(takeover.record ? [] : takeoverProblems(config, host)),
    ...drivers.problems,
  ];
  if (problems.length > 0 || !findProgram(config.vpp.binary))
    throw new Problems([...problems, ...(await tryVpp(config, paths))]);
  // Without a takeover, whatever is there is left from an attempt that never got as far.
  if (!takeover.record) await releaseVpp(paths, surroundings.log);
  const parking = ensureParking(paths);
  let vpp: Vpp | undefined;
  try {
    const selected = takeover.record ? drivers.uplinks : drivers.uplinks.map(firstStage);
    const bind = (): void => bindForStartup(takeover, selected, parking);
    const session = await adoptOrStart(withDrivers(config, selected), surroundings, parking, adopt, bind);
    vpp = session;
    const mismatches = selected.flatMap(({ driver }) =>
      session.client.incompatibilities(driverNamed[driver].operations),
    );
    if (mismatches.length > 0) throw new Error(mismatches.join(". "));
    const [{ vpe_pid: pid }, { version }] = await Promise.all([vpp.api.control_ping(), vpp.api.show_version()]);
    const stopWatching = watchVpp(vpp, pid, lost);
    const onClose = (): void => {
      stopWatching();
      session.client.close();
      parking.close();
    };
    const mode = takeover.record?.ports ?? choosePortModes(config.uplinks.flatMap(({ name }) => host.link(name) ?? []));
    return new VppNode({
      vpp,
      paths,
      parking,
      takeover,
      mode,
      selected,
      details: { pid, version },
      inspecting: false,
      signal,
      stale,
      onClose,
    });
  } catch (error) {
    vpp?.client.close();
    parking.close();
    throw error;
  }
}

/** What is wrong with the VPP that `config` names. Asks the node's own, or else starts one apart from everything. */
export async function tryVpp(config: Config, paths: RunPaths): Promise<readonly string[]> {
  if (!findProgram(config.vpp.binary)) return [missingBinary(config)];
  const own = new VppProcess(paths);
  const running = own.isOutdated(withDrivers(config, new Takeover(paths).record?.uplinks ?? []))
    ? undefined
    : await own.connect({ timeoutMs: ADOPT_MS }).catch(() => undefined);
  if (running) {
    const problems = running.problems();
    running.client.close();
    return problems;
  }
  const scratch = new RunPaths(mkdtempSync(`${tmpdir()}/tapwright-`));
  const process = new VppProcess(scratch);
  const namespace = Namespace.create();
  try {
    (await process.start({ ...config, vpp: { ...config.vpp, hugepages: false, exec: "" } }, namespace)).client.close();
    return [];
  } catch (error) {
    if (error instanceof Problems) return error.problems;
    throw error;
  } finally {
    await process.stop();
    namespace.close();
    rmSync(scratch.root, { recursive: true, force: true });
  }
}

/** The dataplane as it is, to be read and not changed. Without a VPP, VPP's kinds are empty. */
export async function inspectVpp(config: Config, host: Host, paths: RunPaths): Promise<Dataplane> {
  const takeover = new Takeover(paths);
  const running = await new VppProcess(paths).connect({ timeoutMs: ADOPT_MS }).catch(() => undefined);
  const vpp = running ?? new Vpp(VppClient.disconnected());
  const parking = openParking(paths) ?? Namespace.create();
  const onClose = (): void => {
    vpp.client.close();
    parking.close();
  };
  const mode = takeover.record?.ports ?? choosePortModes(config.uplinks.flatMap(({ name }) => host.link(name) ?? []));
  const { signal } = new AbortController();
  const node = new VppNode({
    vpp,
    paths,
    parking,
    takeover,
    mode,
    selected: driversFor(config, host, takeover).uplinks,
    details: { pid: 0, version: "" },
    inspecting: true,
    signal,
    stale: () => {},
    onClose,
  });
  for (const handler of running ? [] : node.handlers) if (/^vpp-|-port$/.test(handler.kind)) handler.list = () => [];
  return node;
}
