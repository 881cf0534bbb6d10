/** Reads one of the datapath's ring buffers. A ring has room for one reader. */

import { closeSync } from "node:fs";
import koffi from "koffi";
import { SystemError } from "../linux/libc.ts";
import { libbpf, type Pointer } from "./libbpf.ts";
import { mapPin, type Pins } from "./pins.ts";

const SAMPLE = koffi.pointer(koffi.proto("int ring_sample(void *, void *, size_t)"));
/** This is more than a ring holds, so that a flood cannot keep a reader emptying it for ever. */
const MOST_AT_ONCE = 50_000;

export interface Ring {
  /** Returns the first `room` samples, and the number that there were. */
  empty(room?: number): { samples: Buffer[]; count: number };
  close(): void;
}

export function openRing(pins: Pins | undefined, name: string): Ring {
  const bpf = libbpf();
  const fd = pins?.open(mapPin(name));
  if (fd === undefined) throw new Error("the eBPF datapath is not loaded");
  let taken = { samples: [] as Buffer[], count: 0, room: 0 };
  const callback = koffi.register((_context: null, data: Pointer, size: number): number => {
    if (taken.count++ < taken.room) taken.samples.push(Buffer.from(koffi.view(data, size).slice(0)));
    return taken.count < MOST_AT_ONCE ? 0 : -1;
  }, SAMPLE);
  const ring = bpf.ring_buffer__new(fd, callback, null, null);
  if (!ring) throw new SystemError(`open the ring ${name}`, koffi.errno());
  return {
    empty(room = MOST_AT_ONCE) {
      taken = { samples: [], count: 0, room };
      bpf.ring_buffer__consume(ring);
      return taken;
    },
    close() {
      bpf.ring_buffer__free(ring);
      koffi.unregister(callback);
      closeSync(fd);
    },
  };
}
