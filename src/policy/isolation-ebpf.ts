/** NetworkPolicy on an eBPF node. Pods with equal permits share one table of them, which is named by its hash. */
import { createHash } from "node:crypto";
import { pack } from "../ebpf/layouts.ts";
import type { BpfMap } from "../ebpf/map.ts";
import { byAddress, entryHandler, entryKind } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { u32 } from "../linux/attributes.ts";
import { fromNumber } from "../model/address.ts";
import { type Denials, DIRECTIONS, type Isolation, type Restriction } from "../model/network-policy.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { forEachInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { type Grant, permitTable } from "./permit-table.ts";

/** `grants` is absent from a table that is not as wanted. */
interface Table {
  readonly id: string;
  readonly grants: readonly Grant[] | undefined;
}

interface Entry {
  readonly map: BpfMap;
  readonly key: Buffer;
  readonly value: Buffer;
}

const permits = defineKind<Table>("bpf-permits", ({ id }) => id);
const isolated = entryKind<{ ingress: string; egress: string; incarnation: number; epoch: number }>("isolated");
const isolating = defineKind<object>("bpf-isolating", () => "on");

const OPEN = "0".repeat(16);
/** The bits of a key that come before its address, and before its protocol. */
const [BEFORE_ADDRESS, BEFORE_PROTOCOL] = [64, 104];

const digest = (text: string): string => createHash("sha256").update(text).digest("hex").slice(0, OPEN.length);
const halves = (id: string): [number, number] => [
  Number.parseInt(id.slice(0, 8), 16),
  Number.parseInt(id.slice(8), 16),
];
const idOf = (key: Buffer): string => [4, 8].map((at) => key.readUInt32LE(at).toString(16).padStart(8, "0")).join("");
const incarnationOf = (pod: Pod): number => halves(digest(`${podKey(pod)} ${pod.netnsCookie}`))[0];

/** Many pods share a long list of peers, which is then hashed once. */
const digests = new WeakMap<readonly string[], string>();

function tableOf({ permits: all }: Restriction): Table {
  const parts = all.map(({ peers, ports }) => {
    if (!digests.has(peers)) digests.set(peers, digest(peers.join()));
    return [digests.get(peers), ports];
  });
  return { id: digest(JSON.stringify(parts)), grants: all.map(({ peers, ports }) => ({ peers, ports })) };
}

export function isolationResources(pod: Pod, isolation: Isolation): Resource[] {
  const [ingress, egress] = DIRECTIONS.map((direction) => isolation[direction]).map((side) => side && tableOf(side));
  const value = {
    ingress: ingress?.id ?? OPEN,
    egress: egress?.id ?? OPEN,
    incarnation: incarnationOf(pod),
    epoch: isolation.epoch,
  };
  return [
    ...[ingress, egress].flatMap((table) => (table ? permits(table) : [])),
    ...pod.addresses.map((key) => isolated({ key, value })),
    isolating({}),
  ];
}

function permitTables(maps: Maps): Handler {
  const [peerMap, portMap] = [maps.get("permitted_peers"), maps.get("permitted_ports")];
  /** The entries that each table is known to have. A trie cannot be asked for those of one table. */
  const written = new Map<string, Entry[]>();
  const entriesOf = ({ id, grants = [] }: Table): Entry[] => {
    const [table_high, table_low] = halves(id);
    const { peers, sets } = permitTable(grants);
    const ports = sets.flatMap((blocks, set) =>
      blocks.map(([start, length]) => {
        const number = { protocol: Number(start >> 16n), port: Number(start & 0xffffn) };
        const key = { length: BEFORE_PROTOCOL + length, table_high, table_low, set, unused: 0, ...number };
        return { map: portMap, key: pack("port_key", key), value: u32(1) };
      }),
    );
    const addresses = peers.map(([[start, length], set]) => {
      const key = { length: BEFORE_ADDRESS + length, table_high, table_low, address: fromNumber(start, 6) };
      return { map: peerMap, key: pack("peer_key", key), value: u32(set) };
    });
    return [...ports, ...addresses];
  };
  const textOf = ({ key, value }: Entry): string => key.toString("hex") + value.toString("hex");
  const put = async (table: Table): Promise<void> => {
    const [before = [], after] = [written.get(table.id), entriesOf(table)];
    const kept = new Set(before.length > 0 ? after.map(({ key }) => key.toString("hex")) : []);
    written.set(table.id, [...before, ...after]);
    await forEachInSlices(after, ({ map, key, value }) => map.write(key, value));
    await forEachInSlices(before, ({ map, key }) => kept.has(key.toString("hex")) || map.delete(key));
    written.set(table.id, after);
  };
  return handle(permits, {
    async list(wanted) {
      written.clear();
      for (const map of [portMap, peerMap]) {
        await forEachInSlices(map.entries(), ([key, value]) => {
          if (!written.has(idOf(key))) written.set(idOf(key), []);
          written.get(idOf(key))?.push({ map, key: Buffer.from(key), value: Buffer.from(value) });
        });
      }
      const found = new Map([...written.keys()].map((id): [string, Table] => [id, { id, grants: undefined }]));
      await forEachInSlices(wanted, (table) => {
        const [should, has] = [entriesOf(table), new Set(written.get(table.id)?.map(textOf))];
        if (should.length === has.size && should.every((entry) => has.has(textOf(entry)))) found.set(table.id, table);
      });
      return [...found.values()];
    },
    fingerprint: async () => `${await peerMap.fingerprint()} ${await portMap.fingerprint()}`,
    create: put,
    update: put,
    async remove({ id }) {
      await forEachInSlices(written.get(id) ?? [], ({ map, key }) => map.delete(key));
      written.delete(id);
    },
    showCommand: () => peerMap.showCommand,
  });
}

export function isolationHandlers(maps: Maps): Handler[] {
  const [flag, key] = [maps.get("isolating"), u32(0)];
  return [
    permitTables(maps),
    entryHandler(isolated, maps, {
      keys: byAddress,
      bytesOf({ ingress, egress, ...rest }) {
        const [[ingress_high, ingress_low], [egress_high, egress_low]] = [halves(ingress), halves(egress)];
        return pack("isolation", { ingress_high, ingress_low, egress_high, egress_low, ...rest });
      },
    }),
    handle(isolating, {
      list: () => [...flag.entries()].flatMap(([, value]) => (value.readUInt32LE() ? {} : [])),
      create: () => flag.write(key, u32(1)),
      remove: () => flag.write(key, u32(0)),
      showCommand: () => flag.showCommand,
    }),
  ];
}

export function denialsOf(maps: Maps, pod: Pod): Denials {
  const count = Buffer.alloc(8);
  const [ingress = 0, egress = 0] = DIRECTIONS.map((_, direction) => {
    const key = pack("denial_key", { incarnation: incarnationOf(pod), direction });
    return maps.get("denials").read(key, count) ? Number(count.readBigUInt64LE()) : 0;
  });
  return { ingress, egress };
}
