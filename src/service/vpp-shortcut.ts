/**
 * How the packets of pods and peers are sorted as they come in. A packet to a pod needs cnat only if it is a backend's
 * answer, and then it comes from a port that some backend has. So one classifier, which all pods' ports share, sends
 * the others to a table that has the pods' routes. That is the shortcut. The tunnels share another classifier.
 *
 *   from a backend's port ─┬─ in the middle of a TCP connection ───────────> the lane for segments
 *                          └─ the rest ────────────────────────────────────> a gate
 *   a SYN, a fragment, or neither TCP nor UDP ─────────────────────────────> a gate
 *   the rest ─> a table of the shortcut ─┬─ a pod or a peer's range ───────> its port or its tunnel
 *                                        ├─ a cluster IP ──────────────────> the lane for requests
 *                                        └─ anything else, isolated pods too ─> the lane for segments, or a gate
 *
 * vpp-express.ts has the two lanes. A SYN takes the loop so that cnat forgets what an earlier connection from the same
 * port left behind. A datagram from a peer's host takes it too. Otherwise the pod's answer would be masqueraded as a new
 * flow.
 */
import { defaultPrefix, FAMILIES, type Family, familyOf, hostPrefix, ofFamily, within } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Resource } from "../reconcile/kind.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Bits, type Stage, when } from "../vpp/classifier/match.ts";
import { into } from "../vpp/hop.ts";
import { type Path, POD_SOURCES, path } from "../vpp/paths.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { EXPRESS_TABLE, intoSegments, midConnection, withHopsLeft } from "./vpp-express.ts";
import { GATE, NARROW, TABLE } from "./vpp-loop.ts";

/** A pod's packet is looked up in one of these. The last is for those that must stay out of both lanes. */
const FROM_PODS = { DATAGRAMS: 7430, SEGMENTS: 7438, OTHERS: 7439 } as const;
const FROM_PEERS = 7431;
/** A peer's datagrams are looked up here, and so by their source. */
const PEERS_DATAGRAMS = 7436;

const SENDERS = ["pod", "peer"] as const;
export type Sender = (typeof SENDERS)[number];

export interface Place {
  readonly from: Sender;
  readonly family: Family;
}

export interface BackendPort {
  readonly protocol: number;
  readonly port: number;
}

export const PLACES: readonly Place[] = SENDERS.flatMap((from) => FAMILIES.map((family) => ({ from, family })));

export const shortcutChain = defineKind<Place>(
  "vpp-shortcut-chain",
  ({ from, family }) => `IPv${family} from a ${from}`,
);
/** Once made, this lasts as long as VPP, since a connection may outlive the last backend that had the port. */
export const backendPort = defineKind<BackendPort>("vpp-backend-port", ({ protocol, port }) => `${protocol}/${port}`);
/** This hangs the sender's classifier on a link. */
export const shortcut = defineKind<{ link: string; from: Sender }>("vpp-shortcut", ({ link }) => link);

const { tcp: TCP, udp: UDP } = PROTOCOLS;
const PAGES = Array.from({ length: 0x10000 / match.PORTS_IN_PAGE }, (_, page) => page * match.PORTS_IN_PAGE);
/** Linux sends with a TTL of 64. */
const USUAL_TTL = 0x40;

/** A pod is held to its MTU. A peer is not: it sends on whole what it has reassembled. */
const gateTable = (from: Sender): number => (from === "pod" ? TABLE.NARROW : TABLE.GATE);

/** Only in the loop does VPP cut up again an IPv6 datagram that a peer has sent on whole. */
function datagramTable({ from, family }: Place, forPods: number): number {
  if (from === "pod") return forPods;
  return family === 4 ? PEERS_DATAGRAMS : gateTable(from);
}

const only = (stages: readonly Stage[]): Stage => stages[0] as Stage;

/**
 * Each table of a classifier costs as much as a route lookup. So its first two list the pages of source ports in which
 * no backend has a port, and most packets end there.
 */
function pagesStage(place: Place, protocol: number, pages: readonly number[]): Stage {
  const { from, family } = place;
  const segments = from === "pod" ? FROM_PODS.SEGMENTS : FROM_PEERS;
  const packets = [
    ...(protocol === TCP ? midConnection(family) : match.wholeOf(family, UDP)),
    ...(from === "pod" ? [match.ttlBits(family, USUAL_TTL, USUAL_TTL)] : []),
  ];
  const table = protocol === TCP ? segments : datagramTable(place, FROM_PODS.DATAGRAMS);
  return only(
    when(
      table,
      pages.map((port) => [...packets, match.sourcePage(family, port)]),
    ),
  );
}

const segmentsStage = ({ family }: Place, port: number): Stage =>
  only(when(EXPRESS_TABLE.SEGMENTS, withHopsLeft(family, [...midConnection(family), match.sourcePort(family, port)])));

const portStage = ({ from, family }: Place, { protocol, port }: BackendPort): Stage =>
  only(when(gateTable(from), [[match.protocol(family, protocol), match.sourcePort(family, port)]]));

/** The backends' ports change so many tables at the start of a classifier. */
export const CHANGING_TABLES = 4;

/** Returns a classifier as it is before any backend has a port. */
export function stagesOf(place: Place): Stage[] {
  const { from, family } = place;
  const syn = (protocol: number, isSet: boolean): Bits[] => [
    ...match.wholeOf(family, protocol),
    match.synFlag(family, isSet),
  ];
  return [
    pagesStage(place, UDP, PAGES),
    pagesStage(place, TCP, PAGES),
    // A table needs one match to show its verdict.
    segmentsStage(place, 0),
    portStage(place, { protocol: TCP, port: 0 }),
    ...when(from === "pod" ? FROM_PODS.OTHERS : FROM_PEERS, [syn(TCP, false)]),
    ...when(datagramTable(place, FROM_PODS.OTHERS), [match.wholeOf(family, UDP)]),
    ...when(gateTable(from), [[]]),
  ];
}

export interface Change {
  /** This is the table's position in the classifier. */
  readonly position: number;
  readonly stage: Stage;
  readonly isAdded: boolean;
}

/** Returns what a backend's port changes in a classifier. */
export function changesFor(place: Place, spec: BackendPort): Change[] {
  const { protocol, port } = spec;
  return [
    { position: 3, stage: portStage(place, spec), isAdded: true },
    ...(protocol === TCP ? [{ position: 2, stage: segmentsStage(place, port), isAdded: true }] : []),
    { position: protocol === TCP ? 1 : 0, stage: pagesStage(place, protocol, [port]), isAdded: false },
  ];
}

/**
 * They exist even while nothing is translated, since a deleted port may still be noted as hanging on a chain. VPP keeps
 * the tables that a chain leads to.
 */
export const shortcutChains = (): Resource[] => [
  ...[...Object.values(FROM_PODS), FROM_PEERS].flatMap((id) => FAMILIES.map((family) => vppTable({ id, family }))),
  ...[PEERS_DATAGRAMS, POD_SOURCES].map((id) => vppTable({ id, family: 4 })),
  ...PLACES.map(shortcutChain),
];

const route = (table: number, prefix: string, way: Path): Resource => vppRoute({ table, prefix, paths: [way] });

/**
 * `podCidrs` has the pod ranges of the whole cluster. Table 0 has routes of its own to the uplinks' `addresses`, so one
 * that is in a service range must keep out of the lane for requests.
 */
export function shortcutDefaults(
  podCidrs: readonly string[],
  serviceCidrs: readonly string[],
  addresses: readonly string[],
): Resource[] {
  return [
    ...FAMILIES.flatMap((family) => {
      const everything = defaultPrefix(family);
      return [
        route(FROM_PODS.DATAGRAMS, everything, into(NARROW, family)),
        route(FROM_PODS.SEGMENTS, everything, intoSegments(family)),
        route(FROM_PODS.OTHERS, everything, path({ table: FROM_PODS.DATAGRAMS })),
        route(FROM_PEERS, everything, into(GATE, family)),
      ];
    }),
    ...serviceCidrs.flatMap((range) => [
      route(FROM_PODS.SEGMENTS, range, path({ table: 0 })),
      route(FROM_PODS.OTHERS, range, into(NARROW, familyOf(range))),
    ]),
    ...addresses
      .filter(within(serviceCidrs))
      .map((each) => route(FROM_PODS.SEGMENTS, hostPrefix(each), intoSegments(familyOf(each)))),
    route(PEERS_DATAGRAMS, defaultPrefix(4), path({ type: "source", table: POD_SOURCES })),
    route(POD_SOURCES, defaultPrefix(4), into(GATE, 4)),
    ...ofFamily(podCidrs, 4).map((prefix) => route(POD_SOURCES, prefix, path({ table: FROM_PEERS }))),
  ];
}

/** Lets packets from these senders reach a prefix without the loop. */
export const shortcutRoutes = (senders: readonly Sender[], prefix: string, way: Path): Resource[] =>
  senders
    .flatMap((from) => (from === "pod" ? [FROM_PODS.DATAGRAMS, FROM_PODS.SEGMENTS] : FROM_PEERS))
    .map((table) => route(table, prefix, way));

/** Lets the pods' datagrams for a cluster IP into the lane for requests. `servedRoute` says why each address needs one. */
export const datagramRoute = (address: string): Resource =>
  route(FROM_PODS.DATAGRAMS, hostPrefix(address), path({ table: 0 }));
