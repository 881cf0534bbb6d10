/** The cluster's last known state, kept in a record so that a node can start while the API server is away. */

import type { Log } from "../agent/log.ts";
import { keepHeapSmall } from "../agent/memory.ts";
import { releaseVpp } from "../dataplane/vpp/provider.ts";
import { RunPaths } from "../model/paths.ts";
import type { Config } from "../model/settings.ts";
import { DamagedRecord, readRecord, writeRecord } from "../store/records.ts";
import { VppProcess } from "../vpp/process.ts";
import { ClusterState, type Stored } from "./state.ts";

const SAVE_MS = 500;
/** A large cluster that keeps changing is saved less often, so that saving takes 1 part in this many of a core. */
const SAVE_SHARE = 100;

export function lastKnownCluster({ runDir, self }: Config): ClusterState | undefined {
  try {
    const stored = readRecord<Stored>(new RunPaths(runDir).cluster);
    return stored && new ClusterState(self.name, stored);
  } catch (error) {
    if (error instanceof DamagedRecord) return undefined;
    throw error;
  }
}

/** Resolves once there is a whole state, from the record or from the server. `changed` is called from then on. */
export async function openCluster(
  config: Config,
  log: Log,
  signal: AbortSignal,
  changed: () => void,
): Promise<ClusterState> {
  keepHeapSmall();
  const paths = new RunPaths(config.runDir);
  const known = lastKnownCluster(config);
  const state = known ?? new ClusterState(config.self.name);
  // The server cannot be reached by a NIC that is parked with no VPP.
  if (!known && new VppProcess(paths).pids().length === 0) await releaseVpp(paths, log);
  let [saving, pause]: [NodeJS.Timeout | undefined, number] = [undefined, SAVE_MS];
  const save = (): void => {
    const start = performance.now();
    saving = undefined;
    try {
      writeRecord(paths.cluster, state.stored, false);
    } catch (error) {
      log.warn((error as Error).message);
    }
    pause = Math.max(SAVE_MS, (performance.now() - start) * SAVE_SHARE);
  };
  signal.addEventListener("abort", () => saving && save());
  const { watchCluster } = await import("./watch.ts");
  if (!known) log.info("waiting for the API server");
  const listed = new Promise<void>((resolve) => {
    if (known || signal.aborted) resolve();
    signal.addEventListener("abort", () => resolve());
    const onChange = (): void => {
      saving ??= setTimeout(save, pause).unref();
      changed();
      resolve();
    };
    watchCluster(config, state, { signal, changed: onChange, warn: (message) => void log.warn(message) });
  });
  await listed;
  // Before the takeover, which the next start may have to finish without the server.
  if (!known && !signal.aborted) save();
  return state;
}
