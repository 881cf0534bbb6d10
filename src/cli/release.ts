import { withLog } from "../agent/log.ts";
import { releaseEbpf } from "../dataplane/ebpf/release.ts";
import { LocalNode } from "../dataplane/local-node.ts";
import { releaseVpp } from "../dataplane/vpp/release.ts";
import { removePodDevice } from "../linux/pod-link.ts";
import { machineProblems } from "../linux/privileges.ts";
import type { Pod } from "../model/pod.ts";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";
import { Table } from "../model/table.ts";
import { PodStore } from "../pod/store.ts";
import { stopAgentAndLock } from "./stop-agent.ts";

/** With `vppOnly`, an eBPF datapath and the pods' devices stay. */
export async function release(
  settings: Pick<Settings, "runDir" | "logDir" | "logLevel">,
  vppOnly: boolean,
): Promise<number> {
  if (machineProblems().length > 0) throw new Problems(machineProblems());
  const local = new LocalNode(settings.runDir);
  return withLog(settings, async (log) => {
    const unlock = await stopAgentAndLock(local.paths, log);
    try {
      await releaseVpp(local, log);
      if (vppOnly) return 0;
      releaseEbpf(local, log);
      // Their records stay: the containers still exist, and the next `run` connects them again.
      for (const pod of new PodStore(local.records, new Table<Pod>()).pods.values()) removePodDevice(pod);
      return 0;
    } finally {
      unlock();
    }
  });
}
