/** Taking all of tapwright off the node. The caller holds the lock. */

import { withdrawAnnouncements } from "../linux/announcements.ts";
import { removeInterfaceDevice } from "../linux/pod/interface-link.ts";
import { removePodDevice } from "../linux/pod/link.ts";
import type { Log } from "../model/log.ts";
import { removeFence } from "../peer/fence.ts";
import type { PodStore } from "../pod/store.ts";
import { releaseEbpf } from "./ebpf/release.ts";
import type { LocalNode } from "./local-node.ts";
import { recordedInterfaces, recordedPods } from "./recorded-pods.ts";
import { releaseVpp } from "./vpp/release.ts";

/** Returns the pods. Their records stay: the containers still exist, and the next `run` connects them again. */
export async function releaseNode(local: LocalNode, log: Log): Promise<PodStore> {
  withdrawAnnouncements();
  await releaseVpp(local, log);
  await releaseEbpf(local, log);
  await removeFence();
  const store = recordedPods(local.records);
  for (const pod of store.pods.values()) removePodDevice(pod);
  for (const each of recordedInterfaces(local.records)) removeInterfaceDevice(each);
  return store;
}
