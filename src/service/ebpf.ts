/** Services on an eBPF node: an entry for each frontend, which points at a list of backends. bpf/service.h reads them. */
import { createHash } from "node:crypto";
import { addressBytes, addressText, type Fields, pack, sizeOf, unpack } from "../ebpf/layouts.ts";
import type { BpfMap } from "../ebpf/map.ts";
import { byPrefix, entryHandler, entryKind, type KeyCodec, mappedBits } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { u32 } from "../linux/attributes.ts";
import { addressOf, lengthOf } from "../model/address.ts";
import { frontendKey, parseFrontendKey } from "../model/service.ts";
import type { Settings } from "../model/settings.ts";
import { forEachInSlices, mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import type { Backend, Frontend } from "./compile.ts";

/**
 * A list of backends is named by a hash of itself, so frontends share it, and it never changes. Both fields are in hex,
 * and `entries` has the map's values by slot.
 */
const backendList = defineKind<{ id: string; entries: string }>("bpf-backends", ({ id }) => id);

/** These are keyed as `frontendKey` writes, with `FOR_PODS` behind it in an entry that is for the node's pods alone. */
const frontendEntry = entryKind<Fields<"frontend">>("frontends");
const FOR_PODS = " for pods";
/** The key is the frontend's, then `FROM`, then a range or `OTHERS`. The value says whether those clients are served. */
const sourceRangeEntry = entryKind<boolean>("source_ranges");
const [FROM, OTHERS] = [" from ", "others"];
const unmasqueradedEntry = entryKind<true>("unmasqueraded");

const byFrontend: KeyCodec = {
  write: (key) => pack("endpoint", { ...parseFrontendKey(key), is_host: Number(key.endsWith(FOR_PODS)) }),
  read(bytes) {
    const { address, port, protocol, is_host } = unpack("endpoint", bytes);
    const key = frontendKey({ address: String(address), port: Number(port), protocol: Number(protocol) });
    return is_host ? key + FOR_PODS : key;
  },
};

/** This is `struct source_range`: a prefix's length, and then the frontend and the client as one long address. */
const FRONTEND_BITS = sizeOf("endpoint") * 8;
const bySourceRange: KeyCodec = {
  write(key) {
    const [frontend = "", range = OTHERS] = key.split(FROM);
    const [length, client] = range === OTHERS ? [0, "::"] : [mappedBits(range) + lengthOf(range), addressOf(range)];
    return Buffer.concat([u32(FRONTEND_BITS + length), byFrontend.write(frontend), addressBytes(client)]);
  },
  read(bytes) {
    const length = bytes.readUInt32LE() - FRONTEND_BITS;
    const client = addressText(bytes.subarray(4 + sizeOf("endpoint")));
    return (
      byFrontend.read(bytes.subarray(4)) + FROM + (length === 0 ? OTHERS : `${client}/${length - mappedBits(client)}`)
    );
  },
};

export const masqueradeExceptions = ({ masquerade }: Settings): Resource[] =>
  masquerade.except.map((key) => unmasqueradedEntry({ key, value: true }));

/** Returns the list of backends, and the entry of the frontends map that points at it. */
function entryResources(
  key: string,
  backends: readonly Backend[],
  { affinitySeconds, onlyElsewhere }: Frontend,
): Resource[] {
  const bytes = Buffer.concat(
    backends.map(({ address, port, here }) =>
      pack("endpoint", { address, port, protocol: 0, is_host: Number(here === "host") }),
    ),
  );
  const hash = createHash("sha256").update(bytes).digest();
  const value = {
    list_high: hash.readUInt32LE(0),
    list_low: backends.length > 0 ? hash.readUInt32LE(4) : Number(onlyElsewhere ?? false),
    count: backends.length,
    affinity_seconds: affinitySeconds,
  };
  const list =
    backends.length > 0 ? [backendList({ id: hash.toString("hex", 0, 8), entries: bytes.toString("hex") })] : [];
  return [...list, frontendEntry({ key, value })];
}

export function frontendResources(frontend: Frontend): Resource[] {
  const { backends, forPods, sourceRanges } = frontend;
  const key = frontendKey(frontend);
  // A range of length 0 serves everybody, and would have the key of the entry that bars the others.
  const ranges = sourceRanges?.every((range) => lengthOf(range) > 0) ? [...sourceRanges, OTHERS] : [];
  return [
    ...ranges.map((range) => sourceRangeEntry({ key: key + FROM + range, value: range !== OTHERS })),
    ...entryResources(key, backends, frontend),
    ...(forPods ? entryResources(key + FOR_PODS, forPods, frontend) : []),
  ];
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
  entryHandler(sourceRangeEntry, maps, { keys: bySourceRange, bytesOf: (serves) => u32(Number(serves)) }),
  backendLists(maps.get("backends")),
  entryHandler(frontendEntry, maps, {
    keys: byFrontend,
    bytesOf: (value) => pack("frontend", value),
    size: sizeOf("frontend"),
  }),
];
