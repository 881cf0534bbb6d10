/** The pods and their further interfaces as the records have them, for a release, which may have no agent around it. */

import type { Log } from "../model/log.ts";
import type { PodInterface } from "../model/network.ts";
import type { Pod } from "../model/pod.ts";
import { Table } from "../model/table.ts";
import { noteSettings } from "../pod/carried-settings.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import { PodStore } from "../pod/store.ts";
import type { RecordStore } from "../store/records.ts";

export const recordedPods = (records: RecordStore): PodStore => new PodStore(records, new Table<Pod>());

export const recordedInterfaces = (records: RecordStore): PodInterface[] => [
  ...new InterfaceStore(records, new Table<PodInterface>()).interfaces.values(),
];

/** Call this before a dataplane's devices go. It never throws. */
export async function notePodDevices(records: RecordStore, log: Log): Promise<void> {
  try {
    await noteSettings(records, [...recordedPods(records).pods.values(), ...recordedInterfaces(records)], log);
  } catch (error) {
    log.warn(`cannot record the settings of the pods' devices: ${(error as Error).message}`);
  }
}
