/** The entries of the maps that the agent fills. The maps are ours alone, so any other entry is pruned. */
import { closeSync } from "node:fs";
import { u32 } from "../linux/attributes.ts";
import { ignoring } from "../linux/libc.ts";
import { findLink, type Link, listLinks } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { addressOf, bitsOf, familyOf, fromNumber, lengthOf } from "../model/address.ts";
import { ACTIONS, type FlatRule, MAX_RULES } from "../model/policy.ts";
import { defineKind, type Handler, handle, type Kind } from "../reconcile/kind.ts";
import { addressBytes, addressText, type Fields, pack, sizeOf, unpack } from "./layouts.ts";
import { checked, infoOf, libbpf } from "./libbpf.ts";
import { TAIL_CALLS } from "./object.ts";
import { mapPin, type Pins, programPin } from "./pins.ts";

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

const entryKind = <Value>(map: string): Kind<Entry<Value>> => defineKind(`bpf-${map}`, ({ key }) => key);

export const settingsEntry = entryKind<Fields<"settings">>("settings");
export const podEntry = entryKind<{ link: string }>("pods");
export const peerEntry = entryKind<Fields<"peer">>("peers");
export const nodeEntry = entryKind<true>("nodes");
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
  readonly #open = new Map<string, number>();

  constructor(pins: Pins | undefined) {
    this.#pins = pins;
  }

  close(): void {
    for (const fd of this.#open.values()) closeSync(fd);
    this.#open.clear();
  }

  /** By reason, summed over the CPUs. */
  drops(reasons: readonly string[]): Record<string, number> {
    const fd = this.#fd("drops");
    const counts = Buffer.alloc(8 * libbpf().libbpf_num_possible_cpus());
    const total = (reason: number): number => {
      if (fd === undefined || libbpf().bpf_map_lookup_elem(fd, u32(reason), counts) < 0) return 0;
      return Array.from({ length: counts.length / 8 }, (_, cpu) => Number(counts.readBigUInt64LE(cpu * 8))).reduce(
        (a, b) => a + b,
      );
    };
    return Object.fromEntries(reasons.map((name, reason) => [name, total(reason)] as const).slice(1));
  }

  /** In the order of creation. They are all filled before a program is attached. */
  handlers(): Handler[] {
    return [
      this.#handler(settingsEntry, byNumber, (value, link) =>
        pack("settings", { ...value, tunnel_link: link(String(value.tunnel_link)).index }),
      ),
      this.#handler(policyEntry, byNumber, packPolicy),
      this.#handler(uplinkEntry, byNumber, (value) => pack("uplink", value)),
      this.#handler(nodeEntry, byAddress, () => u32(1)),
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

  #fd(map: string): number | undefined {
    const fd = this.#open.get(map) ?? this.#pins?.open(mapPin(map));
    if (fd !== undefined) this.#open.set(map, fd);
    return fd;
  }

  *#entries(map: string): Iterable<[Buffer, Buffer]> {
    const fd = this.#fd(map);
    if (fd === undefined) return;
    const [, , keySize = 0, valueSize = 0] = infoOf(fd, 4);
    const [key, value] = [Buffer.alloc(keySize), Buffer.alloc(valueSize)];
    for (let first = true; libbpf().bpf_map_get_next_key(fd, first ? null : key, key) === 0; first = false) {
      if (libbpf().bpf_map_lookup_elem(fd, key, value) === 0) yield [key, value];
    }
  }

  #handler<Value>(
    kind: Kind<Entry<Value>>,
    keys: KeyCodec,
    expected: (value: Value, link: LinkFinder) => Buffer,
    written?: (value: Value, write: (bytes: Buffer) => void) => void,
  ): Handler {
    const map = kind.kind.slice("bpf-".length);
    const { netlink } = Namespace.own;
    const absent = (name: string): never => {
      throw Object.assign(new Error(`link ${name} is gone`), { code: "ENODEV" });
    };
    const put = ({ key, value }: Entry<Value>): void => {
      const write = (bytes: Buffer): void =>
        void checked(
          `write to the map ${map}`,
          libbpf().bpf_map_update_elem(this.#fd(map) ?? -1, keys.write(key), bytes, 0),
        );
      if (written) written(value as Value, write);
      else write(expected(value as Value, (name) => findLink(netlink, name) ?? absent(name)));
    };
    return handle(kind, {
      list: (wanted) => {
        const intended = new Map([...wanted].map((entry) => [entry.key, entry]));
        let links: Map<string, Link> | undefined;
        const link: LinkFinder = (name) =>
          (links ??= new Map(listLinks(netlink).map((each) => [each.name, each]))).get(name) ?? absent(name);
        return Array.from(this.#entries(map), ([keyBytes, bytes]) => {
          const key = keys.read(keyBytes);
          const entry = intended.get(key);
          const same = entry && ignoring(["ENODEV"], () => expected(entry.value as Value, link).equals(bytes));
          return same ? entry : { key, value: bytes.toString("hex", 0, 256) };
        });
      },
      create: put,
      update: put,
      remove: ({ key }) =>
        ignoring(["ENOENT"], () =>
          checked(`delete from the map ${map}`, libbpf().bpf_map_delete_elem(this.#fd(map) ?? -1, keys.write(key))),
        ),
      witness: () => `bpftool map dump pinned RUNDIR/bpf/${mapPin(map)}`,
    });
  }
}
