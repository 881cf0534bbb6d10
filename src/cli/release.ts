import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { createLog } from "../agent/log.ts";
import { ask } from "../agent/socket.ts";
import { releaseEbpf } from "../dataplane/ebpf/dataplane.ts";
import { machineProblems } from "../dataplane/preflight.ts";
import { releaseVpp } from "../dataplane/vpp/provider.ts";
import { removePodDevice } from "../linux/pod-link.ts";
import { RunPaths } from "../model/paths.ts";
import { type Config, Problems } from "../model/settings.ts";
import { PodStore } from "../pod/store.ts";
import { Locked, lock } from "../store/lock.ts";

const STOP_MS = 90_000;

/** An agent that is running would put back what `release` takes away, so it is asked to stop first. */
async function lockOnceStopped(paths: RunPaths): Promise<() => void> {
  const deadline = performance.now() + STOP_MS;
  for (;;) {
    try {
      return lock(paths, "release");
    } catch (error) {
      if (!(error instanceof Locked) || performance.now() > deadline) throw error;
      await ask(paths.control, "stop");
      await sleep(50);
    }
  }
}

/** With `vppOnly`, an eBPF datapath and the pods' devices stay. */
export async function release(
  config: Pick<Config, "runDir" | "logDir" | "logLevel">,
  vppOnly: boolean,
): Promise<number> {
  const paths = new RunPaths(config.runDir);
  if (machineProblems().length > 0) throw new Problems(machineProblems());
  if (!existsSync(paths.root)) return 0;
  const unlock = await lockOnceStopped(paths);
  try {
    const log = createLog(config);
    await releaseVpp(paths, log);
    if (vppOnly) return 0;
    if (releaseEbpf(paths)) log.info("removed the eBPF datapath");
    // Their records stay: the containers still exist, and the next `run` connects them again.
    for (const pod of new PodStore(paths).pods.values()) removePodDevice(pod);
    return 0;
  } finally {
    unlock();
  }
}
