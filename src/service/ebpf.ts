/** Services on an eBPF node: an entry for each frontend, which points at a list of backends. bpf/service.h reads them. */
import { createHash } from "node:crypto";
import { type Fields, pack, sizeOf, unpack } from "../ebpf/layouts.ts";
import type { BpfMap } from "../ebpf/map.ts";
import { byPrefix, entryHandler, entryKind, type KeyCodec } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { u32 } from "../linux/attributes.ts";
import { frontendKey } from "../model/service.ts";
import type { Settings } from "../model/settings.ts";
import { forEachInSlices, mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import type { Frontend } from "./compile.ts";

/**
 * A list of backends is named by a hash of itself, so frontends share it, and it never changes. Both fields are in hex,
 * and `entries` has the map's values by slot.
 */
const backendList = defineKind<{ id: string; entries: string }>("bpf-backends", ({ id }) => id);

/** These are keyed as `frontendKey` writes. */
const frontendEntry = entryKind<Fields<"frontend">>("frontends");
const unmasqueradedEntry = entryKind<true>("unmasqueraded");

const byFrontend: KeyCodec = {
  write(key) {
    const [, name, address = "", port] = /^(\w+) \[?(.+?)\]?:(\d+)$/.exec(key) ?? [];
    return pack("endpoint", { address, port: Number(port), protocol: name === "tcp" ? 6 : 17, is_host: 0 });
  },
  read(bytes) {
    const { address, port, protocol } = unpack("endpoint", bytes);
    return frontendKey({ address: String(address), port: Number(port), protocol: Number(protocol) });
  },
};

export const masqueradeExceptions = ({ masquerade }: Settings): Resource[] =>
  masquerade.except.map((key) => unmasqueradedEntry({ key, value: true }));

/** Returns the list of backends, and the entry of the frontends map that points at it. */
export function frontendResources(frontend: Frontend): Resource[] {
  const { backends, affinitySeconds } = frontend;
  const bytes = Buffer.concat(
    backends.map(({ address, port, here }) =>
      pack("endpoint", { address, port, protocol: 0, is_host: Number(here === "host") }),
    ),
  );
  const hash = createHash("sha256").update(bytes).digest();
  const value = {
    list_high: hash.readUInt32LE(0),
    list_low: hash.readUInt32LE(4),
    count: backends.length,
    affinity_seconds: affinitySeconds,
  };
  const list =
    backends.length > 0 ? [backendList({ id: hash.toString("hex", 0, 8), entries: bytes.toString("hex") })] : [];
  return [...list, frontendEntry({ key: frontendKey(frontend), value })];
}

function backendLists(map: BpfMap): Handler {
  type Spec = Parameters<typeof backendList>[0];
  const width = sizeOf("endpoint") * 2;
  const keyOf = (id: string, slot: number): Buffer => Buffer.concat([Buffer.from(id, "hex"), u32(slot)]);
  const removeFrom = (first: number, { id, entries }: Spec): void => {
    for (let slot = first; slot < entries.length / width; slot++) map.delete(keyOf(id, slot));
  };
  const put = ({ id, entries }: Spec, current?: Spec): void => {
    for (let slot = 0; slot < entries.length / width; slot++)
      map.write(keyOf(id, slot), Buffer.from(entries.slice(slot * width, (slot + 1) * width), "hex"));
    if (current) removeFrom(entries.length / width, current);
  };
  return handle(backendList, {
    async list() {
      const lists = new Map<string, string[]>();
      await forEachInSlices(map.entries(), ([key, value]) => {
        const id = key.toString("hex", 0, 8);
        const slots = lists.get(id) ?? [];
        slots[key.readUInt32LE(8)] = value.toString("hex");
        lists.set(id, slots);
      });
      return mapInSlices(lists, ([id, slots]) => ({
        id,
        entries: Array.from(slots, (hex) => hex ?? "-".repeat(width)).join(""),
      }));
    },
    fingerprint: () => map.fingerprint(),
    create: put,
    update: put,
    remove: (spec) => removeFrom(0, spec),
    showCommand: () => map.showCommand,
  });
}

/** A list is made before a frontend points at it, and removed after none does. */
export const serviceHandlers = (maps: Maps): Handler[] => [
  entryHandler(unmasqueradedEntry, maps, { keys: byPrefix, bytesOf: () => u32(1) }),
  backendLists(maps.get("backends")),
  entryHandler(frontendEntry, maps, {
    keys: byFrontend,
    bytesOf: (value) => pack("frontend", value),
    size: sizeOf("frontend"),
  }),
];
