/** Taking all of tapwright off the node. The caller holds the lock. */

import { withdrawAnnouncements } from "../linux/announcements.ts";
import { removeInterfaceDevice } from "../linux/pod/interface-link.ts";
import { removePodDevice } from "../linux/pod/link.ts";
import type { Log } from "../model/log.ts";
import type { PodInterface } from "../model/network.ts";
import type { Pod } from "../model/pod.ts";
import { Table } from "../model/table.ts";
import { removeFence } from "../peer/fence.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import { PodStore } from "../pod/store.ts";
import { releaseEbpf } from "./ebpf/release.ts";
import type { LocalNode } from "./local-node.ts";
import { releaseVpp } from "./vpp/release.ts";

/** Returns the pods. Their records stay: the containers still exist, and the next `run` connects them again. */
export async function releaseNode(local: LocalNode, log: Log): Promise<PodStore> {
  withdrawAnnouncements();
  const further = (): InterfaceStore => new InterfaceStore(local.records, new Table<PodInterface>());
  try {
    await further().noteRoutes();
  } catch (error) {
    // Nothing about a pod may keep the NICs from the host.
    log.warn(`cannot record the pods' routes: ${(error as Error).message}`);
  }
  await releaseVpp(local, log);
  await releaseEbpf(local, log);
  await removeFence();
  const store = new PodStore(local.records, new Table<Pod>());
  for (const pod of store.pods.values()) removePodDevice(pod);
  for (const each of further().interfaces.values()) removeInterfaceDevice(each);
  return store;
}
