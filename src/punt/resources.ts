/**
 * The path between the wire and the host. Both directions go through VPP's punt redirect, which unlike routing
 * leaves the TTL alone.
 */

import {
  addressOf,
  defaultPrefix,
  FAMILIES,
  type Family,
  fromNumber,
  hostPrefix,
  lengthOf,
  ofFamily,
  rangeOf,
} from "../model/address.ts";
import type { Resource } from "../reconcile/kind.ts";
import { vppFilter } from "../vpp/classifier/filter-kind.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Bits, type Lookup, when } from "../vpp/classifier/match.ts";
import { corePort } from "../vpp/core-port-kind.ts";
import { noReinjection, vppFeature, vppLink } from "../vpp/link-kinds.ts";
import { LOOPBACK_MAC, vppLoopback } from "../vpp/loopback-kind.ts";
import { type Path, path } from "../vpp/paths.ts";
import { UNLIMITED_MTU } from "../vpp/ports.ts";
import { puntRedirect } from "../vpp/redirect-kind.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { SORTER } from "../vpp/shared-tables.ts";
import { globalPrefixes, hostTable, toHost, type UplinkView, uplinkNumber } from "../vpp/uplink-view.ts";
import { localStack } from "./local-stack.ts";
import { multicastRoute } from "./multicast.ts";

const ICMP6 = 58;
const SOLICITATION = 135;
const ADVERTISEMENT = 136;
/** An advertisement with a link-layer address in it. */
const ADVERTISEMENT_WITH_MAC = 32;
const LINK_LOCAL = "fe80::/64";

/**
 * VPP keeps the link-scope IPv6 groups for itself, in entries that outrank the API's. Longer prefixes win over
 * those, and the multicast table takes 129 as a length that is longer than 128 and still ignores the source.
 */
const GROUPS = [
  "224.0.0.0/4",
  "ff00::/8",
  "ff02::1/129",
  "ff02::2/129",
  "ff02::16/129",
  "ff02::1:ff00:0/105",
  "ff02::1:ff80:0/105",
];

const icmp6 = (type: number): Bits[] => [match.protocol6(ICMP6), match.icmp6Type(type)];
const NEIGHBOUR_DISCOVERY = [icmp6(SOLICITATION), icmp6(ADVERTISEMENT)];

/** Broadcast, multicast and link-local packets leave as the host framed them. The rest is routed. */
function fromHost(uplink: UplinkView, family: Family): [string, Path][] {
  const bridge = path({ type: "bridge", link: uplink.wire });
  const rest: [string, Path] = [defaultPrefix(family), path({ table: 0 })];
  if (family === 6) return [rest, ["ff00::/8", bridge], [LINK_LOCAL, bridge]];
  const subnets = globalPrefixes(uplink, 4).filter((prefix) => lengthOf(prefix) < 31);
  const broadcasts = new Set(subnets.map((prefix) => hostPrefix(fromNumber(rangeOf(prefix)[1], 4))));
  // In halves, to outrank the route with which VPP drops all of 224.0.0.0/4.
  return [
    rest,
    ...["224.0.0.0/5", "232.0.0.0/5", "255.255.255.255/32", ...broadcasts].map((prefix): [string, Path] => [
      prefix,
      bridge,
    ]),
  ];
}

/** The last filter of multicast. What is not meant for VPP itself is punted. */
const sorter = (family: Family, lookups: Lookup[]): Resource =>
  vppFilter({ place: "output", family, link: SORTER, lookups: [...lookups, ...when("punt", [[]])], otherwise: "drop" });

const sentByHost = (uplinks: readonly UplinkView[], ...more: Bits[]): Bits[][] =>
  uplinks.map(({ mac }) => [match.sourceMac(mac), ...more]);

/** `announced` has the addresses that a program on the host may answer neighbour discovery for, although the host lacks them. */
export function discoveryFilter(uplinks: readonly UplinkView[], announced: readonly string[]): Resource {
  const forHost = ofFamily(announced, 6).map((address) => [
    ...icmp6(SOLICITATION),
    match.discoveryTarget(hostPrefix(address)),
  ]);
  return sorter(6, [...when("punt", [...sentByHost(uplinks), ...forHost]), ...when("local", NEIGHBOUR_DISCOVERY)]);
}

function uplinkResources(uplink: UplinkView, family: Family): Resource[] {
  const table = hostTable(uplink);
  return [
    vppTable({ id: table, family }),
    ...fromHost(uplink, family).map(([prefix, only]) => vppRoute({ table, prefix, paths: [only] })),
    noReinjection(uplink.wire, family),
    vppFeature({ link: uplink.wire, arc: `ip${family}-output`, node: `tapwright-output${family}`, on: true }),
    // VPP drops a family on an interface that has no address of it. A host without one is waiting for DHCP.
    ...["unicast", "multicast"].map((arc) =>
      vppFeature({ link: uplink.wire, arc: `ip${family}-${arc}`, node: `ip${family}-not-enabled`, on: false }),
    ),
    puntRedirect({ from: uplink.position === 0 ? undefined : uplink.wire, family, path: toHost(uplink, family) }),
    puntRedirect({ from: uplink.tap, family, path: path({ table }) }),
  ];
}

function multicastResources(uplinks: readonly UplinkView[]): Resource[] {
  const links = uplinks.flatMap(({ wire, tap }) => [wire, tap]).sort();
  // VPP hands what arrives for these two groups to the host by itself, but would not let the host send to them.
  const sources = uplinks.flatMap((uplink) => globalPrefixes(uplink, 4).map(addressOf));
  const sent = ["224.0.0.1/32", "224.0.0.2/32"].flatMap((group) =>
    sources.map((source) => multicastRoute({ group, source, links })),
  );
  return [
    vppLoopback({ name: SORTER, number: 0 }),
    vppLink({ name: SORTER, mtu: UNLIMITED_MTU, mac: LOOPBACK_MAC, up: true }),
    ...GROUPS.map((group) => multicastRoute({ group, source: undefined, links })),
    ...sent,
    ...FAMILIES.map((family) => noReinjection(SORTER, family)),
    // This steps over a VLAN's tag for the filters.
    ...FAMILIES.map((family) =>
      vppFeature({ link: SORTER, arc: `ip${family}-output`, node: `tapwright-output${family}`, on: true }),
    ),
    sorter(4, []),
  ];
}

export function puntResources(uplinks: readonly UplinkView[]): Resource[] {
  // 2000::/3 and fc00::/7, in pieces of one length so that they share a table.
  const globalRanges = [
    ...Array.from({ length: 16 }, (_, step) => `${(0x2000 + step * 0x200).toString(16)}::/7`),
    "fc00::/7",
  ];
  const realMacs = globalRanges.map((range) => [
    ...icmp6(ADVERTISEMENT),
    match.payloadLength6(ADVERTISEMENT_WITH_MAC),
    match.discoveryTarget(range),
  ]);
  return [
    ...FAMILIES.flatMap((family) => [
      localStack({
        family,
        // The plugin has reassembled all that comes here, but for multicast.
        reassembles: false,
        // The ageing finds a neighbour whose MAC has changed.
        neighbourSeconds: 20,
      }),
      ...uplinks.flatMap((uplink) => uplinkResources(uplink, family)),
    ]),
    ...multicastResources(uplinks),
    ...uplinks.flatMap(({ wire, tap, position }) => [
      corePort({ link: wire, origin: "uplink", number: uplinkNumber(position) }),
      corePort({ link: tap, origin: "host", number: position }),
    ]),
    vppFilter({
      place: "punt",
      family: 6,
      link: undefined,
      lookups: [
        ...when("pass", sentByHost(uplinks, ...icmp6(ADVERTISEMENT))),
        // VPP's neighbours answer to VPP. Were the host to hear them, it would trade the proxy's MAC for theirs.
        ...when("drop", realMacs),
      ],
      otherwise: "pass",
    }),
  ];
}
