/** Permits may overlap, and a trie gives only its longest match. This makes them a table that one match decides. */
import { familyOf, rangeOf } from "../model/address.ts";
import type { Permit, PortSpan } from "../model/network-policy.ts";
import { blocksOf, joinSpans, type Span } from "../model/prefixes.ts";

export type Grant = Pick<Permit, "peers" | "ports">;

/** A block of numbers: its start, and the length of its prefix. */
type Block = readonly [start: bigint, length: number];

export interface PermitTable {
  /** These are blocks of IPv6's addresses, with IPv4's at ::ffff:0:0/96. Each has its place in `sets`. */
  readonly peers: readonly (readonly [block: Block, set: number])[];
  /** These are blocks of 24-bit numbers, each a protocol followed by a port. */
  readonly sets: readonly (readonly Block[])[];
}

const MAPPED: Span = [0xffff_0000_0000n, 0xffff_ffff_ffffn];
const PORT_BITS = 24;
const EVERYTHING: Span = [0n, 0xff_ffffn];

/** A prefix of IPv6 must not take in the place where IPv4 is held. */
function spansOf(prefix: string): Span[] {
  const [first, last] = rangeOf(prefix);
  if (familyOf(prefix) === 4) return [[MAPPED[0] + first, MAPPED[0] + last]];
  const below: Span = [first, last < MAPPED[0] ? last : MAPPED[0] - 1n];
  const above: Span = [first > MAPPED[1] ? first : MAPPED[1] + 1n, last];
  return [below, above].filter(([start, end]) => start <= end);
}

const spanOf = ({ protocol, first, last }: PortSpan): Span => [
  BigInt((protocol << 16) + first),
  BigInt((protocol << 16) + last),
];

export function permitTable(grants: readonly Grant[]): PermitTable {
  // A sweep over the addresses notes where each grant starts and stops to hold.
  const edges = grants
    .flatMap(({ peers }, grant) =>
      joinSpans(peers.flatMap(spansOf)).flatMap(([first, last]) => [
        { at: first, grant },
        { at: last + 1n, grant },
      ]),
    )
    .sort((a, b) => (a.at < b.at ? -1 : Number(a.at > b.at)));
  const holding = new Set<number>();
  const places = new Map<string, number>();
  const [peers, sets]: [[Block, number][], Block[][]] = [[], []];
  for (const [position, { at, grant }] of edges.entries()) {
    if (!holding.delete(grant)) holding.add(grant);
    const next = edges[position + 1]?.at ?? at;
    if (next === at || holding.size === 0) continue;
    const key = [...holding].sort((a, b) => a - b).join();
    if (!places.has(key)) {
      const spans = [...holding].flatMap((each) => grants[each]?.ports?.map(spanOf) ?? [EVERYTHING]);
      places.set(key, sets.push(joinSpans(spans).flatMap((span) => [...blocksOf(span, PORT_BITS)])) - 1);
    }
    for (const block of blocksOf([at, next - 1n], 128)) peers.push([block, places.get(key) as number]);
  }
  return { peers, sets };
}
