import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { Namespace } from "../../linux/namespace.ts";
import { RunPaths } from "../../model/paths.ts";
import { Problems } from "../../model/problems.ts";
import type { Settings } from "../../model/settings.ts";
import { withDrivers } from "../../uplink/selection.ts";
import { missingBinary, VppProcess } from "../../vpp/process.ts";
import type { Vpp } from "../../vpp/session.ts";
import { findProgram } from "../../vpp/startup.ts";
import type { LocalNode } from "../local-node.ts";

const ANSWER_MS = 10_000;

/** Connects to the node's own VPP for a look, if one answers. */
export const visitVpp = ({ vppProcess }: LocalNode): Promise<Vpp | undefined> =>
  vppProcess.connect({ timeoutMs: ANSWER_MS }).catch(() => undefined);

/** Returns what is wrong with the VPP that the settings name. It asks the node's own, or else starts one apart from everything. */
export async function tryVpp(settings: Settings, local: LocalNode): Promise<readonly string[]> {
  if (!findProgram(settings.vpp.binary)) return [missingBinary(settings)];
  const outdated = local.vppProcess.isOutdated(withDrivers(settings, local.takeover.record?.uplinks ?? []));
  const running = outdated ? undefined : await visitVpp(local);
  if (running) {
    const problems = running.problems();
    running.client.close();
    return problems;
  }
  const scratch = new RunPaths(mkdtempSync(`${tmpdir()}/tapwright-`));
  const process = new VppProcess(scratch);
  const namespace = Namespace.create();
  try {
    (
      await process.start({ ...settings, vpp: { ...settings.vpp, hugepages: false, exec: "" } }, namespace)
    ).client.close();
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
