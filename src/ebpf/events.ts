import { closeSync } from "node:fs";
import koffi from "koffi";
import { SystemError, watchDescriptor } from "../linux/libc.ts";
import { sizeOf, unpack } from "./layouts.ts";
import { libbpf, type Pointer } from "./libbpf.ts";
import { BpfObject } from "./object.ts";
import { mapPin, type Pins } from "./pins.ts";

export interface DropEvent {
  readonly reason: string;
  /** pod, tunnel, uplink or host. */
  readonly origin: string;
  readonly link: number;
  readonly protocol: number;
  readonly source: string;
  readonly sourcePort: number;
  readonly destination: string;
  readonly destinationPort: number;
  readonly length: number;
}

/** Reports each drop from now on, as far as the reader keeps up. The ring has room for one reader. */
export function watchDrops(pins: Pins, report: (event: DropEvent) => void): () => void {
  const bpf = libbpf();
  const object = new BpfObject();
  const { dropReasons } = object;
  const origins = (object.types.enums.get("origin") ?? []).map((name) => name.replace("FROM_", "").toLowerCase());
  object.close();
  const fd = pins.open(mapPin("drop_events"));
  if (fd === undefined) throw new Error("the eBPF datapath is not loaded");
  let backlog = true;
  let budget = Number.POSITIVE_INFINITY;
  const sample = (_context: null, data: Pointer): number => {
    if (backlog) return 0;
    const event = unpack("drop_event", Buffer.from(koffi.view(data, sizeOf("drop_event"))));
    report({
      reason: dropReasons[Number(event.reason)] ?? "unknown",
      origin: origins[Number(event.origin)] ?? "unknown",
      link: Number(event.link),
      protocol: Number(event.protocol),
      source: String(event.source),
      sourcePort: Number(event.source_port),
      destination: String(event.destination),
      destinationPort: Number(event.destination_port),
      length: Number(event.length),
    });
    // A negative result ends the call, so that a flood leaves time for signals.
    return --budget > 0 ? 0 : -1;
  };
  const callback = koffi.register(sample, koffi.pointer(koffi.proto("int ring_sample(void *, void *, size_t)")));
  const ring = bpf.ring_buffer__new(fd, callback, null, null);
  if (!ring) throw new SystemError("open the ring of drop events", koffi.errno());
  bpf.ring_buffer__consume(ring);
  backlog = false;
  const stop = watchDescriptor(fd, () => {
    budget = 1000;
    bpf.ring_buffer__consume(ring);
  });
  return () => {
    stop();
    bpf.ring_buffer__free(ring);
    koffi.unregister(callback);
    closeSync(fd);
  };
}
