import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { Namespace } from "../../linux/namespace.ts";
import { RunPaths } from "../../model/paths.ts";
import { Awaited, Problems } from "../../model/problems.ts";
import { type Settings } from "../../model/settings.ts";
import { withDrivers } from "../../uplink/drivers/startup-settings.ts";
import { WIREGUARD } from "../../vpp/features.ts";
import { missingBinary } from "../../vpp/launch.ts";
import { VppProcess } from "../../vpp/process.ts";
import type { Vpp } from "../../vpp/session.ts";
import { findProgram } from "../../vpp/startup.ts";
import type { LocalNode } from "../local-node.ts";

const ANSWER_MS = 10_000;

/** Connects to the node's own VPP for a look, if one answers. */
export const visitVpp = ({ vppProcess }: LocalNode): Promise<Vpp | undefined> =>
  vppProcess.connect({ timeoutMs: ANSWER_MS }).catch(() => undefined);

/** Whether this process would have to start VPP itself, and has no such program. */
export const lacksBinary = ({ vpp }: Settings): boolean => vpp.manager === "agent" && !findProgram(vpp.binary);

async function judge(vpp: Vpp, settings: Settings): Promise<readonly string[]> {
  try {
    const problems = await vpp.problems();
    const unencrypted = problems.length === 0 && settings.wireguard.enabled && (await vpp.whyNot(WIREGUARD));
    return unencrypted ? [unencrypted] : problems;
  } finally {
    vpp.client.close();
  }
}

/**
 * Returns what is wrong with the VPP that the settings name. It asks the node's own, or else starts one apart from
 * everything. Throws `Awaited` if that takes a manager and none answers.
 */
export async function tryVpp(settings: Settings, local: LocalNode): Promise<readonly string[]> {
  if (lacksBinary(settings)) return [missingBinary(settings.vpp.binary)];
  const adoptable = local.vppProcess.isAdoptable(withDrivers(settings, local.takeover.record?.uplinks ?? []));
  const running = adoptable ? await visitVpp(local) : undefined;
  if (running) return judge(running, settings);
  // The manager's container reaches this one's files through /proc.
  const root = settings.vpp.manager === "external" ? `/proc/${process.pid}/root` : "";
  const scratch = new RunPaths(root + mkdtempSync(`${tmpdir()}/tapwright-`));
  const trial = new VppProcess(scratch, local.paths);
  const namespace = Namespace.create();
  try {
    const plain = { ...settings, vpp: { ...settings.vpp, hugepages: false, exec: "" } };
    return await judge(await trial.start(plain, namespace), settings);
  } catch (error) {
    if (error instanceof Problems && !(error instanceof Awaited)) return error.problems;
    throw error;
  } finally {
    await trial.stop();
    namespace.close();
    rmSync(scratch.root, { recursive: true, force: true });
  }
}
