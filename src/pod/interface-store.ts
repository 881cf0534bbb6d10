/** The pods' interfaces on further networks, one record each. */

import type { PodInterface } from "../model/network.ts";
import { podKey } from "../model/pod.ts";
import { mapInSlices } from "../model/slices.ts";
import { Table } from "../model/table.ts";
import type { RecordType } from "../store/records.ts";
import { DamagedRecord, RecordStore } from "../store/records.ts";
import { forgetSettings } from "./carried-settings.ts";
import { folderOf, NamespaceWatch } from "./namespace-watch.ts";

const RECORD: RecordType<PodInterface> = { migrations: [], vital: false };

const recordName = ({ slot }: PodInterface): string => `interfaces/${slot}.json`;

function firstFree(taken: readonly number[]): number {
  const numbers = new Set(taken);
  let number = 1;
  while (numbers.has(number)) number++;
  return number;
}

export class InterfaceStore {
  /** This says why records had to be passed over. */
  readonly damaged: string[] = [];
  readonly interfaces: Table<PodInterface>;
  readonly #records: RecordStore;
  readonly #namespaces = new NamespaceWatch();

  /** Reads the records into `interfaces`, and keeps the two in step from then on. */
  constructor(records: RecordStore, interfaces: Table<PodInterface>) {
    this.#records = records;
    this.interfaces = interfaces;
    for (const name of records.namesIn("interfaces")) {
      try {
        const each = records.read(RECORD, name);
        if (each) interfaces.set(podKey(each), each);
      } catch (error) {
        if (!(error instanceof DamagedRecord)) throw error;
        this.damaged.push(error.message);
      }
    }
  }

  /** Records the interface before anything is made for it. */
  add(request: Omit<PodInterface, "slot" | "place">): PodInterface {
    const others = [...this.interfaces.values()];
    const added = {
      ...request,
      netnsFolder: folderOf(request.netns),
      slot: firstFree(others.map(({ slot }) => slot)),
      place: firstFree(others.flatMap(({ network, place }) => (network === request.network ? place : []))),
    };
    this.#records.write(RECORD, recordName(added), added);
    this.interfaces.set(podKey(added), added);
    this.#namespaces.note(added);
    return added;
  }

  remove(each: PodInterface): void {
    this.interfaces.set(podKey(each), undefined);
    forgetSettings(this.#records, each);
    this.#records.remove(RECORD, recordName(each));
    this.#namespaces.forget(each);
  }

  /** Returns those whose namespaces are known to be gone. */
  vanished(): Promise<PodInterface[]> {
    return mapInSlices(this.interfaces.values(), (each) => (this.#namespaces.isGone(each) ? each : undefined));
  }
}
