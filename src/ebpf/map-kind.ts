/** The entries of the maps that the agent fills. The maps are ours alone, so any other entry is pruned. */
import { u32 } from "../linux/attributes.ts";
import { ignoring } from "../linux/libc.ts";
import { findLink, type Link, listLinks } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { addressOf, bitsOf, familyOf, fromNumber, lengthOf } from "../model/address.ts";
import { ACTIONS, type FlatRule, MAX_RULES } from "../model/policy.ts";
import type { Sample } from "../model/sample.ts";
import { frontendKey } from "../model/service.ts";
import { defineKind, type Handler, handle, type Kind } from "../reconcile/kind.ts";
import { backendLists } from "../service/ebpf.ts";
import { addressBytes, addressText, type Fields, pack, sizeOf, unpack } from "./layouts.ts";
import { libbpf } from "./libbpf.ts";
import { BpfMap } from "./map.ts";
import { TAIL_CALLS } from "./object.ts";
import { type Pins, programPin } from "./pins.ts";

/** `value` is hex in an entry that is not as intended. Links are named, and get their indexes when written. */
interface Entry<Value> {
  readonly key: string;
  readonly value: Value | string;
}

interface KeyCodec {
  write(key: string): Buffer;
  read(bytes: Buffer): string;
}

type LinkFinder = (name: string) => Link;

const byNumber: KeyCodec = { write: (key) => u32(Number(key)), read: (bytes) => String(bytes.readUInt32LE()) };
const byAddress: KeyCodec = { write: addressBytes, read: addressText };
const mappedBits = (address: string): number => 128 - bitsOf(familyOf(address));
const byPrefix: KeyCodec = {
  write: (key) => pack("prefix", { length: lengthOf(key) + mappedBits(key), address: addressOf(key) }),
  read(bytes) {
    const { length, address } = unpack("prefix", bytes);
    return `${address}/${Number(length) - mappedBits(String(address))}`;
  },
};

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

const GROWING = [
  "pods",
  "peers",
  "nodes",
  "frontends",
  "backends",
  "connections",
  "translations",
  "affinities",
  "datagrams",
];

const entryKind = <Value>(map: string): Kind<Entry<Value>> => defineKind(`bpf-${map}`, ({ key }) => key);

export const settingsEntry = entryKind<Fields<"settings">>("settings");
export const podEntry = entryKind<{ link: string }>("pods");
export const peerEntry = entryKind<Fields<"peer">>("peers");
export const nodeEntry = entryKind<Fields<"peer">>("nodes");
export const unmasqueradedEntry = entryKind<true>("unmasqueraded");
/** Keyed as `frontendKey` writes. */
export const frontendEntry = entryKind<Fields<"frontend">>("frontends");
export const uplinkEntry = entryKind<Fields<"uplink">>("uplinks");
export const policyEntry = entryKind<readonly FlatRule[]>("policy");
export const tailCallEntry = entryKind<{ program: (typeof TAIL_CALLS)[number] }>("tail_calls");

function packPolicy(rules: readonly FlatRule[]): Buffer {
  const mask = (prefix: string): string =>
    fromNumber((1n << 128n) - (1n << BigInt(128 - lengthOf(prefix) - mappedBits(prefix))), 6);
  const packed = rules.map(({ action, protocol, ports, from, to }) =>
    pack("rule", {
      from: addressOf(from),
      from_mask: mask(from),
      to: addressOf(to),
      to_mask: mask(to),
      first_port: ports?.[0] ?? 0,
      last_port: ports?.[1] ?? 65535,
      version: familyOf(from),
      any_protocol: Number(protocol === undefined),
      protocol: protocol ?? 0,
      verdict: ACTIONS.indexOf(action),
    }),
  );
  return Buffer.concat([u32(rules.length), ...packed], 4 + MAX_RULES * sizeOf("rule"));
}

/** The pinned maps, opened on first use. Without pins they read as empty. */
export class Maps {
  readonly #pins: Pins | undefined;
  readonly #open = new Map<string, BpfMap>();

  constructor(pins: Pins | undefined) {
    this.#pins = pins;
  }

  close(): void {
    for (const map of this.#open.values()) map.close();
    this.#open.clear();
  }

  /** By reason, summed over the CPUs. */
  drops(reasons: readonly string[]): Record<string, number> {
    const counts = Buffer.alloc(8 * libbpf().libbpf_num_possible_cpus());
    const total = (reason: number): number => {
      if (!this.#map("drops").read(u32(reason), counts)) return 0;
      return Array.from({ length: counts.length / 8 }, (_, cpu) => Number(counts.readBigUInt64LE(cpu * 8))).reduce(
        (a, b) => a + b,
      );
    };
    return Object.fromEntries(reasons.map((name, reason) => [name, total(reason)] as const).slice(1));
  }

  fill(): Sample[] {
    return GROWING.flatMap((name) => {
      const [map, labels] = [this.#map(name), { map: name }];
      return [
        { name: "bpf_map_entries", help: "Entries in a BPF map", labels, value: map.count() },
        { name: "bpf_map_capacity", help: "Entries that a BPF map has room for", labels, value: map.capacity },
      ];
    });
  }

  /** In the order of creation. They are all filled before a program is attached. */
  handlers(): Handler[] {
    return [
      this.#handler(settingsEntry, byNumber, (value, link) =>
        pack("settings", { ...value, tunnel_link: link(String(value.tunnel_link)).index }),
      ),
      this.#handler(policyEntry, byNumber, packPolicy),
      this.#handler(uplinkEntry, byNumber, (value) => pack("uplink", value)),
      // What follows the tunnel is the programs' to write.
      this.#handler(nodeEntry, byAddress, (value) => pack("peer", value)),
      this.#handler(unmasqueradedEntry, byPrefix, () => u32(1)),
      backendLists(this.#map("backends")),
      this.#handler(frontendEntry, byFrontend, (value) => pack("frontend", value)),
      this.#handler(peerEntry, byPrefix, (value) => pack("peer", value)),
      this.#handler(podEntry, byAddress, (value, link) =>
        pack("pod", { link: link(value.link).index, netns: link(value.link).peerNamespace ?? 0 }),
      ),
      // A program array takes a descriptor, and gives back an id.
      this.#handler(
        tailCallEntry,
        byNumber,
        (value) => u32(this.#pins?.idOf(programPin(value.program)) ?? 0),
        (value, write) => this.#pins?.use(programPin(value.program), (fd) => write(u32(fd))),
      ),
    ];
  }

  #map(name: string): BpfMap {
    const map = this.#open.get(name) ?? new BpfMap(name, this.#pins);
    this.#open.set(name, map);
    return map;
  }

  #handler<Value>(
    kind: Kind<Entry<Value>>,
    keys: KeyCodec,
    expected: (value: Value, link: LinkFinder) => Buffer,
    written?: (value: Value, write: (bytes: Buffer) => void) => void,
  ): Handler {
    const map = this.#map(kind.kind.slice("bpf-".length));
    const { netlink } = Namespace.own;
    const absent = (name: string): never => {
      throw Object.assign(new Error(`link ${name} is gone`), { code: "ENODEV" });
    };
    const put = ({ key, value }: Entry<Value>): void => {
      const write = (bytes: Buffer): void => map.write(keys.write(key), bytes);
      if (written) written(value as Value, write);
      else write(expected(value as Value, (name) => findLink(netlink, name) ?? absent(name)));
    };
    return handle(kind, {
      list: (wanted) => {
        const intended = new Map([...wanted].map((entry) => [entry.key, entry]));
        let links: Map<string, Link> | undefined;
        const link: LinkFinder = (name) =>
          (links ??= new Map(listLinks(netlink).map((each) => [each.name, each]))).get(name) ?? absent(name);
        return Array.from(map.entries(), ([keyBytes, bytes]) => {
          const key = keys.read(keyBytes);
          const entry = intended.get(key);
          const should = entry && ignoring(["ENODEV"], () => expected(entry.value as Value, link));
          return entry && should?.equals(bytes.subarray(0, should.length))
            ? entry
            : { key, value: bytes.toString("hex", 0, 256) };
        });
      },
      create: put,
      update: put,
      remove: ({ key }) => map.delete(keys.write(key)),
      showCommand: () => map.showCommand,
    });
  }
}
