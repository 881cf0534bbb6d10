/** Folds the rules that cover one peer, of one tier, into one ruling for each protocol and port. */

import { RULING } from "../flow/generated/layouts.ts";
import type { Permit } from "../model/network-policy.ts";
import { blocksOf } from "../model/prefixes.ts";

export type Grant = Pick<Permit, "peers" | "ports" | "action">;

/** A block of 24-bit numbers, each a protocol followed by a port, and the core's ruling for them. */
export type PortBlock = readonly [start: number, length: number, ruling: number];

const PORT_BITS = 24;
const RULINGS = { Accept: RULING.RULING_ALLOW, Deny: RULING.RULING_DENY, Pass: RULING.RULING_NONE };

/** Each span has its start, and the number after its end. */
const spansOf = ({ ports }: Grant): (readonly [number, number])[] =>
  ports?.map(({ protocol, first, last }) => [(protocol << 16) + first, (protocol << 16) + last + 1]) ?? [
    [0, 2 ** PORT_BITS],
  ];

/** The first rule that matches counts. What it passes gets no block, and so is left to the next tier. */
export function portRulings(grants: readonly Grant[]): PortBlock[] {
  const edges = [...new Set(grants.flatMap(spansOf).flat())].sort((a, b) => a - b);
  const places = new Map(edges.map((edge, place) => [edge, place]));
  const rulings = new Uint8Array(edges.length);
  for (const grant of grants.toReversed())
    for (const [start, end] of spansOf(grant))
      rulings.fill(RULINGS[grant.action ?? "Accept"], places.get(start), places.get(end));
  const blocks: PortBlock[] = [];
  for (let from = 0, to = 1; to < edges.length; to++) {
    const ruling = rulings[from] as number;
    if (rulings[to] === ruling) continue;
    const span = [BigInt(edges[from] as number), BigInt((edges[to] as number) - 1)] as const;
    for (const [start, length] of ruling ? blocksOf(span, PORT_BITS) : []) blocks.push([Number(start), length, ruling]);
    from = to;
  }
  return blocks;
}
