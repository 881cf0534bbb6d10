/**
 * The loop of loopbacks in which cnat translates. On a real interface cnat runs before reassembly and after
 * fragmentation, and would ruin the pieces. Here it sees whole packets, and never the host's own traffic.
 *
 *   the gates                 send pieces to reassembly; the hop to them takes the TTL down, and their punt keeps it
 *     └─> nat-destination     rewrites the destination; its filter then picks a table, and so a source address
 *           └─> nat-source    rewrites the source, and hands over to table 0
 *
 * Any packet can take this way. vpp-express.ts has shorter ones for the most common.
 */
import { defaultPrefix, FAMILIES, type Family, hostPrefix, ofFamily } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import type { Resource } from "../reconcile/kind.ts";
import { vppFilter } from "../vpp/classifier/filter-kind.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Bits, type Stage, when } from "../vpp/classifier/match.ts";
import { hopResources, into } from "../vpp/hop.ts";
import { LOOPBACK_MAC } from "../vpp/loopback-kind.ts";
import { type Path, path } from "../vpp/paths.ts";
import { GUARD_LINK } from "../vpp/reassembly/kinds.ts";
import { GUARD_TABLE, type Return } from "../vpp/reassembly/resources.ts";
import { puntRedirect } from "../vpp/redirect-kind.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { vppSpan } from "../vpp/span-kind.ts";
import { cnatNodes } from "./vpp-kinds.ts";

export const GATE = "nat-gate";
/** With the pods' MTU, so that "too big" is said of a packet as its sender knows it. */
export const NARROW = "nat-narrow";
/** What a gate has sent to reassembly comes back here. */
const WHOLE = "nat-whole";
export const DESTINATION = "nat-destination";
export const SOURCE = "nat-source";
/**
 * A FIN, an RST or IPv6's "packet too big" comes here from a gate. Its punt keeps the TTL on the way to COPIED, which
 * copies it for vpp-reminders.ts or vpp-too-big.ts.
 */
const TO_COPY = "nat-closing";
const COPIED = "nat-copied";
/** UDP for a cluster IP comes here from a gate if that address has a UDP service. */
const SERVED = "nat-served";
/** While any pod is isolated, packets come here from NetworkPolicy, and this link's filter picks their source address. */
export const JUDGED = "nat-judged";
/** These are the links, with the numbers of their loopbacks. */
const NUMBERS = {
  [GATE]: 1,
  [NARROW]: 2,
  [DESTINATION]: 4,
  [SOURCE]: 5,
  [WHOLE]: 6,
  [TO_COPY]: 7,
  [SERVED]: 8,
  [JUDGED]: 9,
  [COPIED]: 10,
};
export const LOOP = Object.keys(NUMBERS);

/**
 * Each has a default route. cnat chooses a source address by the table that a packet was last looked up in.
 * vpp-masquerade.ts has the routes of AS_NODE.
 */
export const TABLE = {
  AS_NODE: 7410,
  AS_TUNNEL: 7411,
  AS_IS: 7412,
  GATE: 7413,
  NARROW: 7414,
  WHOLE: 7416,
  // 7417 is the reassembly guard's.
  SERVED: 7418,
  COPY: 7419,
} as const;

/** Pieces of other IPv6 protocols go on as they are, since cnat would not translate the whole either. */
const TRANSLATED6 = [PROTOCOLS.tcp, PROTOCOLS.udp, PROTOCOLS.icmpv6];

const GATES = new Map<number, string>([
  [TABLE.GATE, GATE],
  [TABLE.NARROW, NARROW],
]);

/** Where a datagram goes on whose pieces came from a gate. */
export const FROM_GATES: Return = { mac: LOOPBACK_MAC, table: TABLE.WHOLE };

/**
 * cnat remembers a flow that matched no translation for as long as it sends, and would leave it so once its service
 * exists. So UDP for a cluster IP gets to cnat only by this route.
 */
export const servedRoute = (address: string): Resource =>
  vppRoute({ table: TABLE.SERVED, prefix: hostPrefix(address), paths: [path({ type: "receive", link: SERVED })] });

/** They exist even while nothing is translated: see `sourceAddresses`. */
export const loopTables = (): Resource[] =>
  Object.values(TABLE).flatMap((id) => FAMILIES.map((family) => vppTable({ id, family })));

const segments = (family: Family, flags: number, among: number): Bits[] => [
  ...match.wholeOf(family, PROTOCOLS.tcp),
  match.tcpFlags(family, flags, among),
];

/** This is for the link SOURCE. A reminder has done its work once cnat has seen it. */
export const dropReminders = (family: Family): Stage[] => when("drop", [segments(family, 0, 0xff)]);

/**
 * A punt takes a packet on into the loop. `screen` comes first, and must match whole packets only. `bypass` may take
 * packets another way. It is not for WHOLE, where a packet that passed would be looked up in that table again, for ever.
 */
export function gateFilters(
  family: Family,
  screen: readonly Stage[],
  serviceCidrs: readonly string[],
  bypass: readonly Stage[],
): Resource[] {
  const datagrams = ofFamily(serviceCidrs, family).map((range) => [
    match.destination(range),
    ...match.wholeOf(family, PROTOCOLS.udp),
  ]);
  const sorting =
    family === 4
      ? [...when("punt", [[match.unfragmented4]]), ...when(GUARD_TABLE, [[]])]
      : [...when(GUARD_TABLE, TRANSLATED6.map(match.pieceOf6)), ...when("punt", [[]])];
  const { FIN, SYN, RST } = match.TCP_FLAG;
  const closing = [FIN, RST, FIN | RST].map((flags) => segments(family, flags, FIN | SYN | RST));
  const filter = (link: string, first: readonly Stage[], stages: readonly Stage[]): Resource =>
    vppFilter({
      place: "input",
      family,
      link,
      stages: [...first, ...screen, ...when(TABLE.SERVED, datagrams), ...stages],
      otherwise: "punt",
    });
  return [
    ...[...GATES.values()].map((link) => filter(link, when(TABLE.COPY, closing), [...bypass, ...sorting])),
    filter(WHOLE, [], when("punt", [[]])),
  ];
}

function familyResources(family: Family): Resource[] {
  const onward = (table: number): Path => {
    if (table === TABLE.SERVED) return path({ type: "drop" });
    if (table === TABLE.COPY) return path({ type: "receive", link: TO_COPY });
    return table === TABLE.WHOLE ? path({ type: "receive", link: WHOLE }) : into(GATES.get(table) ?? SOURCE, family);
  };
  return [
    ...Object.values(TABLE)
      .filter((table) => table !== TABLE.AS_NODE)
      .map((table) => vppRoute({ table, prefix: defaultPrefix(family), paths: [onward(table)] })),
    puntRedirect({ from: TO_COPY, family, path: into(COPIED, family) }),
    ...[SERVED, TO_COPY, COPIED].map((link) =>
      vppFilter({ place: "input", family, link, stages: when("punt", [[]]), otherwise: "punt" }),
    ),
    ...[...GATES.values(), WHOLE, SERVED, COPIED].map((from) =>
      puntRedirect({ from, family, path: into(DESTINATION, family) }),
    ),
  ];
}

export function loopResources(wire: string, podMtu: number): Resource[] {
  return [
    ...Object.entries(NUMBERS).flatMap(([name, number]) =>
      hopResources({ name, number, wire, mtu: name === NARROW ? podMtu : undefined }),
    ),
    cnatNodes({ link: DESTINATION, nodes: ["lookup", "input"] }),
    cnatNodes({ link: SOURCE, nodes: ["output", "writeback"] }),
    ...FAMILIES.flatMap(familyResources),
    vppSpan({ link: COPIED, to: GUARD_LINK }),
  ];
}
