import { closeSync } from "node:fs";
import { ignoring } from "../linux/libc.ts";
import { checked, infoOf, libbpf } from "./libbpf.ts";
import { mapPin, type Pins } from "./pins.ts";

const FULL = [-7, -28];

/** A pinned map. Without its pin it reads as empty. */
export class BpfMap {
  readonly capacity: number;
  readonly showCommand: string;
  readonly #name: string;
  readonly #fd: number | undefined;
  readonly #keySize: number;
  readonly #valueSize: number;

  constructor(name: string, pins: Pins | undefined) {
    this.#name = name;
    this.#fd = pins?.open(mapPin(name));
    [, , this.#keySize = 0, this.#valueSize = 0, this.capacity = 0] = this.#fd === undefined ? [] : infoOf(this.#fd, 5);
    this.showCommand = `bpftool map dump pinned RUNDIR/bpf/${mapPin(name)}`;
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
  }

  read(key: Buffer, value: Buffer): boolean {
    return this.#fd !== undefined && libbpf().bpf_map_lookup_elem(this.#fd, key, value) === 0;
  }

  /** A short `value` is filled up with zeros. */
  write(key: Buffer, value: Buffer): void {
    const result = libbpf().bpf_map_update_elem(this.#fd ?? -1, key, Buffer.concat([value], this.#valueSize), 0);
    if (FULL.includes(result)) throw new Error(`the map ${this.#name} is full, at ${this.capacity} entries`);
    checked(`write to the map ${this.#name}`, result);
  }

  delete(key: Buffer): void {
    const what = `delete from the map ${this.#name}`;
    ignoring(["ENOENT"], () => checked(what, libbpf().bpf_map_delete_elem(this.#fd ?? -1, key)));
  }

  /** A map that changes meanwhile may be walked from its start again, so this stops at its capacity. */
  count(): number {
    const key = Buffer.alloc(this.#keySize);
    let count = 0;
    while (count < this.capacity && libbpf().bpf_map_get_next_key(this.#fd ?? -1, count ? key : null, key) === 0)
      count++;
    return count;
  }

  /** The same two buffers serve for every entry. */
  *entries(): Iterable<[key: Buffer, value: Buffer]> {
    if (this.#fd === undefined) return;
    const [key, value] = [Buffer.alloc(this.#keySize), Buffer.alloc(this.#valueSize)];
    for (let first = true; libbpf().bpf_map_get_next_key(this.#fd, first ? null : key, key) === 0; first = false) {
      if (this.read(key, value)) yield [key, value];
    }
  }
}
