import { AddressPool, type Pod, podKey } from "../model/pod.ts";
import { mapInSlices } from "../model/slices.ts";
import type { Table } from "../model/table.ts";
import { DamagedRecord, type RecordStore, type RecordType } from "../store/records.ts";
import { forgetSettings } from "./carried-settings.ts";
import { folderOf, NamespaceWatch } from "./namespace-watch.ts";

const POD_RECORD: RecordType<Pod> = { migrations: [], vital: false };

const recordName = ({ slot }: Pod): string => `pods/${slot}.json`;

/** The pods, one record each, so that adding one costs the same on a full node and a damaged file loses one. */
export class PodStore {
  /** This says why records had to be passed over. */
  readonly damaged: string[] = [];
  readonly pods: Table<Pod>;
  readonly #records: RecordStore;
  readonly #pool = new AddressPool();
  readonly #addresses = new Set<string>();
  readonly #slots = new Set<number>();
  readonly #namespaces = new NamespaceWatch();

  /** Reads the records into `pods`, and keeps the two in step from then on. */
  constructor(records: RecordStore, pods: Table<Pod>) {
    this.#records = records;
    this.pods = pods;
    for (const name of records.namesIn("pods")) {
      try {
        const pod = records.read(POD_RECORD, name);
        if (pod) this.#note(pod);
      } catch (error) {
        if (!(error instanceof DamagedRecord)) throw error;
        this.damaged.push(error.message);
      }
    }
  }

  /** Gives the pod a slot and addresses, and records it before anything is made for it. `isStray` names further addresses that are taken. */
  add(
    request: Omit<Pod, "slot" | "addresses">,
    ranges: readonly string[],
    isStray = (_address: string): boolean => false,
  ): Pod {
    let slot = 1;
    while (this.#slots.has(slot)) slot++;
    const addresses = this.#pool.take(ranges, (address) => this.#addresses.has(address) || isStray(address));
    const pod = { ...request, netnsFolder: folderOf(request.netns), slot, addresses };
    this.#records.write(POD_RECORD, recordName(pod), pod);
    this.#note(pod);
    this.#namespaces.note(pod);
    return pod;
  }

  remove(pod: Pod): void {
    this.pods.set(podKey(pod), undefined);
    forgetSettings(this.#records, pod);
    this.#records.remove(POD_RECORD, recordName(pod));
    this.#slots.delete(pod.slot);
    this.#namespaces.forget(pod);
    for (const address of pod.addresses) this.#addresses.delete(address);
  }

  /** Returns the pods whose namespaces are known to be gone. One that merely cannot be seen from here is not among them. */
  vanished(): Promise<Pod[]> {
    return mapInSlices(this.pods.values(), (pod) => (this.#namespaces.isGone(pod) ? pod : undefined));
  }

  #note(pod: Pod): void {
    this.pods.set(podKey(pod), pod);
    this.#slots.add(pod.slot);
    for (const address of pod.addresses) this.#addresses.add(address);
  }
}
