/**
 * Permits may overlap, and a table of prefixes gives only its longest match. So each prefix gets a row that stands for the
 * rulings of all permits that cover it. When peers come and go or a rule changes, only their own rows are worked out again.
 */

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { familyOf, lengthOf, rangeOf } from "../model/address.ts";
import type { Grant, PortBlock } from "./port-rulings.ts";
import { portRulings } from "./port-rulings.ts";

/** A block of numbers: its start, and the length of its prefix. */
export type Block = readonly [start: bigint, length: number];

/** The id is a hash of the blocks. */
export interface PortSet {
  readonly id: number;
  readonly blocks: readonly PortBlock[];
}

/** `block` is of IPv6's addresses, with IPv4's at ::ffff:0:0/96. */
export interface PeerRow {
  readonly block: Block;
  readonly set: PortSet;
}

/** Made in this order, the changes never deny what both the old and the new permits allow, or allow what neither does. */
export interface PermitChanges {
  readonly newSets: readonly PortSet[];
  readonly written: readonly PeerRow[];
  readonly deleted: readonly Block[];
  readonly oldSets: readonly PortSet[];
}

interface Entry {
  readonly block: Block;
  /** The places of the grants that name this very prefix. */
  readonly grants: number[];
  set?: PortSet;
}

const ALL_IPV4: Block = [0xffff_0000_0000n, 96];

const keyOf = ([start, length]: Block): string => `${start.toString(32)}/${length}`;
const around = ([start]: Block, length: number): Block => [start & -(1n << BigInt(128 - length)), length];
const holds = (outer: Block, inner: Block): boolean => outer[1] <= inner[1] && around(inner, outer[1])[0] === outer[0];

/** Returns nothing for a prefix of IPv6 that lies where IPv4 is held. */
function blockOf(prefix: string): Block | undefined {
  const [start, length] = [rangeOf(prefix)[0], lengthOf(prefix)];
  if (familyOf(prefix) === 4) return [ALL_IPV4[0] + start, ALL_IPV4[1] + length];
  return holds(ALL_IPV4, [start, length]) ? undefined : [start, length];
}

type Difference = readonly [gone: readonly string[], come: readonly string[]];

/** Many pods share a long list of peers, which is then compared with its successor once. */
const differences = new WeakMap<readonly string[], WeakMap<readonly string[], Difference>>();
const NO_PEERS: readonly string[] = [];

function differenceOf(before: readonly string[], after: readonly string[]): Difference {
  if (before === after || before === NO_PEERS) return [[], before === after ? [] : after];
  const known = differences.get(after) ?? new WeakMap<readonly string[], Difference>();
  if (!known.has(before)) {
    const gone = new Set(before);
    const come = after.filter((prefix) => !gone.delete(prefix));
    differences.set(after, known.set(before, [[...gone], come]));
  }
  return known.get(before) as Difference;
}

export class PermitTable {
  #grants: readonly Grant[] = [];
  readonly #entries = new Map<string, Entry>();
  /** The lengths that its prefixes have had. */
  readonly #lengths = new Set<number>();
  /** These are by the places of the grants that they stand for. */
  readonly #sets = new Map<string, PortSet>();
  /** How many rows have each set, by its id. */
  readonly #uses = new Map<number, number>();

  get rows(): PeerRow[] {
    return Array.from(this.#entries.values(), ({ block, set }) => ({ block, set: set as PortSet }));
  }

  get sets(): PortSet[] {
    return [...new Map(this.rows.map(({ set }) => [set.id, set])).values()];
  }

  update(grants: readonly Grant[]): PermitChanges {
    const before = this.#grants;
    const touched = new Set<Entry>();
    this.#grants = grants;
    for (let place = 0; place < Math.max(before.length, grants.length); place++) {
      const [old, now] = [before[place], grants[place]];
      if (old === now) continue;
      const [oldPeers, peers] = [old?.peers ?? NO_PEERS, now?.peers ?? NO_PEERS];
      const isAlike = old?.action === now?.action && isDeepStrictEqual(old?.ports, now?.ports);
      const [gone, come] = isAlike ? differenceOf(oldPeers, peers) : [oldPeers, peers];
      if (!isAlike) this.#sets.clear();
      for (const { grants: own } of this.#touch(gone, touched)) own.splice(own.indexOf(place), 1);
      for (const { grants: own } of this.#touch(come, touched)) own.push(place);
    }
    // A row that is longer than a changed one may lie within it. Most changes are of one address, or of a few neighbours.
    for (const { block } of before.length > 0 ? [...touched] : [])
      for (const entry of this.#within(block)) touched.add(entry);
    return this.#settle([...touched].sort((one, other) => other.block[1] - one.block[1]));
  }

  #entryAt(block: Block): Entry {
    const entry = this.#entries.get(keyOf(block)) ?? { block, grants: [] };
    this.#entries.set(keyOf(block), entry);
    this.#lengths.add(block[1]);
    return entry;
  }

  /** Returns the entries of these prefixes. */
  #touch(prefixes: readonly string[], touched: Set<Entry>): Entry[] {
    return prefixes.flatMap((prefix) => {
      const block = blockOf(prefix);
      if (!block) return [];
      if (holds(block, ALL_IPV4)) touched.add(this.#entryAt(ALL_IPV4));
      const entry = this.#entryAt(block);
      touched.add(entry);
      return entry;
    });
  }

  #within(block: Block): Entry[] {
    const [start, length] = block;
    if (2 ** (128 - length) > this.#entries.size)
      return [...this.#entries.values()].filter((each) => holds(block, each.block));
    return [...this.#lengths].flatMap((inner) =>
      Array.from({ length: inner > length ? 2 ** (inner - length) : 0 }, (_, step) => {
        return this.#entries.get(keyOf([start + (BigInt(step) << BigInt(128 - inner)), inner])) ?? [];
      }).flat(),
    );
  }

  /** Returns the places of the grants that name a prefix around this block, of a length that `counts`. */
  #grantsAround(block: Block, counts: (length: number) => boolean): number[] {
    const lengths = [...this.#lengths].filter((length) => length <= block[1] && counts(length));
    return lengths.flatMap((length) => this.#entries.get(keyOf(around(block, length)))?.grants ?? []);
  }

  /** A prefix of IPv6 may take in the place where IPv4 is held. That place then has a row which shuts it out. */
  #setFor({ block, grants }: Entry): PortSet | undefined {
    const isIpv4 = holds(ALL_IPV4, block);
    const shutsOut =
      isIpv4 && block[1] === ALL_IPV4[1] && this.#grantsAround(block, (length) => length < block[1]).length > 0;
    if (grants.length === 0 && !shutsOut) return undefined;
    const places = [...new Set(this.#grantsAround(block, (length) => !isIpv4 || length >= ALL_IPV4[1]))].sort(
      (a, b) => a - b,
    );
    const known = this.#sets.get(places.join());
    if (known) return known;
    const blocks = portRulings(places.map((place) => this.#grants[place] as Grant));
    const set = { id: createHash("sha256").update(blocks.join(" ")).digest().readUInt32BE(), blocks };
    this.#sets.set(places.join(), set);
    return set;
  }

  /** `entries` have the longest first. */
  #settle(entries: readonly Entry[]): PermitChanges {
    const [written, deleted] = [[] as PeerRow[], [] as Block[]];
    const involved = new Map<number, { set: PortSet; wasUsed: boolean }>();
    const count = (set: PortSet, change: number): void => {
      const uses = this.#uses.get(set.id) ?? 0;
      if (!involved.has(set.id)) involved.set(set.id, { set, wasUsed: uses > 0 });
      this.#uses.set(set.id, uses + change);
    };
    for (const entry of entries) {
      const set = this.#setFor(entry);
      if (!set) this.#entries.delete(keyOf(entry.block));
      if (set?.id === entry.set?.id) continue;
      if (entry.set) count(entry.set, -1);
      if (set) {
        count(set, 1);
        entry.set = set;
        written.push({ block: entry.block, set });
      } else deleted.push(entry.block);
    }
    const changed = (isUsed: boolean): PortSet[] =>
      [...involved.values()].flatMap(({ set, wasUsed }) =>
        wasUsed !== isUsed && Boolean(this.#uses.get(set.id)) === isUsed ? set : [],
      );
    return { newSets: changed(true), written, deleted: deleted.reverse(), oldSets: changed(false) };
  }
}
