/** Lists of backends. One is named by a hash of itself, so frontends share it, and it never changes. */
import { createHash } from "node:crypto";
import { pack, sizeOf } from "../ebpf/layouts.ts";
import type { BpfMap } from "../ebpf/map.ts";
import { u32 } from "../linux/attributes.ts";
import { type Frontend, frontendKey } from "../model/service.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";

/** Both are in hex. `entries` has the map's values, by slot. */
const backendList = defineKind<{ id: string; entries: string }>("bpf-backends", ({ id }) => id);

/** The list's resource, and the entry of the frontends map that points at it. */
export function listOf(frontend: Frontend): { list: Resource[]; entry: { key: string; value: FrontendValue } } {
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
  return { list, entry: { key: frontendKey(frontend), value } };
}

type FrontendValue = Record<"list_high" | "list_low" | "count" | "affinity_seconds", number>;

export function backendLists(map: BpfMap): Handler {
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
    list() {
      const lists = new Map<string, string[]>();
      for (const [key, value] of map.entries()) {
        const id = key.toString("hex", 0, 8);
        const slots = lists.get(id) ?? [];
        slots[key.readUInt32LE(8)] = value.toString("hex");
        lists.set(id, slots);
      }
      return Array.from(lists, ([id, slots]) => ({
        id,
        entries: Array.from(slots, (hex) => hex ?? "-".repeat(width)).join(""),
      }));
    },
    create: put,
    update: put,
    remove: (spec) => removeFrom(0, spec),
    showCommand: () => map.showCommand,
  });
}
