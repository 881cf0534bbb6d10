import { mkdirSync, readdirSync, rmSync } from "node:fs";
import { ignoring } from "../linux/libc.ts";
import type { RunPaths } from "../model/paths.ts";
import { AddressPool, type Pod, podKey } from "../model/pod.ts";
import { DamagedRecord, readRecord, writeRecord } from "../store/records.ts";

/** The pods, one record each, so that adding one costs the same on a full node and a damaged file loses one. */
export class PodStore {
  readonly pods = new Map<string, Pod>();
  /** Why records had to be passed over. */
  readonly damaged: string[] = [];
  readonly #folder: string;
  readonly #pool = new AddressPool();
  readonly #addresses = new Set<string>();
  readonly #slots = new Set<number>();

  constructor(paths: RunPaths) {
    this.#folder = paths.pods;
    const names = ignoring(["ENOENT"], () => readdirSync(this.#folder)) ?? [];
    for (const name of names.filter((each) => /^\d+\.json$/.test(each))) {
      try {
        const pod = readRecord<Pod>(`${this.#folder}/${name}`);
        if (pod) this.#note(pod);
      } catch (error) {
        if (!(error instanceof DamagedRecord)) throw error;
        this.damaged.push(error.message);
      }
    }
  }

  /** Gives the pod a slot and addresses, and records it before anything is made for it. */
  add(request: Omit<Pod, "slot" | "addresses">, ranges: readonly string[]): Pod {
    let slot = 1;
    while (this.#slots.has(slot)) slot++;
    const pod = { ...request, slot, addresses: this.#pool.take(ranges, (address) => this.#addresses.has(address)) };
    mkdirSync(this.#folder, { recursive: true, mode: 0o700 });
    writeRecord(this.#path(pod), pod, false);
    this.#note(pod);
    return pod;
  }

  remove(pod: Pod): void {
    rmSync(this.#path(pod), { force: true });
    this.pods.delete(podKey(pod));
    this.#slots.delete(pod.slot);
    for (const address of pod.addresses) this.#addresses.delete(address);
  }

  #path({ slot }: Pod): string {
    return `${this.#folder}/${slot}.json`;
  }

  #note(pod: Pod): void {
    this.pods.set(podKey(pod), pod);
    this.#slots.add(pod.slot);
    for (const address of pod.addresses) this.#addresses.add(address);
  }
}
