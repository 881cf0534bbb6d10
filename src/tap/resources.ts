/** The host's side of the swap: its tap in VPP, and its routes to pods and services. */
import type { Host } from "../linux/host.ts";
import { type LinuxNeighbour, type LinuxRoute, linuxNeighbour, linuxRoute } from "../linux/kinds.ts";
import { isPermanent } from "../linux/netlink/neighbour.ts";
import {
  addressOf,
  defaultPrefix,
  FAMILIES,
  type Family,
  familyOf,
  fromNumber,
  hostPrefix,
  isLinkLocal6,
  ofFamily,
  toNumber,
} from "../model/address.ts";
import { hostRouteMtu } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import type { Resource } from "../reconcile/kind.ts";
import { vppFeature, vppLink, vppUnnumbered } from "../vpp/link-kinds.ts";
import { path } from "../vpp/paths.ts";
import type { PortMode } from "../vpp/ports.ts";
import { vppNeighbour, vppRoute } from "../vpp/route-kinds.ts";
import { globalPrefixes, HOST_HOP, hostTable, tapMac, type UplinkView } from "../vpp/uplink-view.ts";
import { acceptedMac, hostPort, proxyArp } from "./kinds.ts";

/** `gateways` are static neighbours with MACs of our making, by which VPP tells them apart. */
export function tapResources(
  uplink: UplinkView,
  host: Host,
  ports: PortMode,
  gateways: readonly Omit<LinuxNeighbour, "link">[],
): Resource[] {
  const { position, index, tap: link, wire, mtu, mac, lower } = uplink;
  const neighbours = [...host.neighbours.values()].filter((each) => each.link === index);
  // The proxies do not answer for these, so the host holds their real MACs.
  const direct = neighbours.filter(
    (each) => each.mac !== tapMac(position) && (isPermanent(each) || isLinkLocal6(each.address)),
  );
  // The host does not hold the real MACs of these. So their frames cannot be bridged as other link-local ones are.
  const proxied = [...gateways, ...neighbours.filter((each) => each.mac === tapMac(position))].filter(({ address }) =>
    isLinkLocal6(address),
  );
  return [
    hostPort({ position, name: link }),
    vppLink({ name: link, mtu, mac: tapMac(position), up: true }),
    ...(lower
      ? [
          hostPort({ position: lower.position, name: lower.tap }),
          vppLink({ name: lower.tap, mtu: lower.mtu, mac: tapMac(lower.position), up: true }),
        ]
      : []),
    vppUnnumbered({ link, uses: wire }),
    ...FAMILIES.map((family) => vppNeighbour({ link, address: HOST_HOP[family], mac, routed: false })),
    vppFeature({ link, arc: "arp", node: "arp-proxy", on: true }),
    vppFeature({ link, arc: "ip6-multicast", node: "ip6-multicast-nd-proxy", on: true }),
    ...gateways.map((gateway) => linuxNeighbour({ link: uplink.name, ...gateway })),
    ...(ports === "veth" ? [...gateways, ...direct].map((each) => acceptedMac({ link, mac: each.mac ?? "" })) : []),
    ...proxied.map(({ address }) =>
      vppRoute({ table: hostTable(uplink), prefix: hostPrefix(address), paths: [path({ link: wire })] }),
    ),
  ];
}

/** All addresses but the host's own: an answer to its announcement of one would look like a conflict. */
export function proxyRanges(uplinks: readonly UplinkView[]): Resource[] {
  const own = uplinks.flatMap((uplink) => globalPrefixes(uplink, 4)).map((prefix) => toNumber(addressOf(prefix)));
  const edges = [-1n, ...own.sort((a, b) => Number(a - b)), 2n ** 32n];
  return edges.slice(1).flatMap((end, position) => {
    const first = (edges[position] ?? 0n) + 1n;
    return first < end ? proxyArp({ first: fromNumber(first, 4), last: fromNumber(end - 1n, 4) }) : [];
  });
}

export function gatewayOf(
  uplink: UplinkView,
  host: Host,
  family: Family,
): { gateway: string; onlink: boolean } | undefined {
  const routes = (host.routes.get(defaultPrefix(family)) ?? []).toSorted((a, b) => a.metric - b.metric);
  const hop = routes
    .flatMap(({ hops }) => hops)
    .find(({ link, gateway }) => link === uplink.index && gateway && familyOf(gateway) === family);
  return hop?.gateway ? { gateway: hop.gateway, onlink: hop.onlink } : undefined;
}

/**
 * Whatever the next hop, the frame ends in VPP. The real gateway is used since other programs expect to find it.
 * `fence` is given the routes to the ranges that the host must not reach in the clear.
 */
export function clusterRoutes(
  node: NodeView,
  uplink: UplinkView,
  host: Host,
  mtu: number,
  fence: (gates: LinuxRoute[]) => Resource[],
): Resource[] {
  const { name: link } = uplink;
  return FAMILIES.flatMap((family) => {
    const ranges = ofFamily([...node.podCidrs, ...node.settings.serviceCidrs], family);
    if (ranges.length === 0 || (family === 6 && !uplink.ipv6)) return [];
    const real = gatewayOf(uplink, host, family);
    const hop = real ?? { gateway: HOST_HOP[family], onlink: family === 4 };
    const route = { link, ...hop, source: undefined, mtu: hostRouteMtu(mtu, node.overhead) };
    const fenced = node.encryption ? ofFamily([...node.encryption.fenced, ...node.settings.serviceCidrs], family) : [];
    return [
      ...(real ? [] : [linuxNeighbour({ link, address: hop.gateway, mac: tapMac(uplink.position) })]),
      ...ranges.map((prefix) => linuxRoute({ prefix, ...route })),
      ...fence(fenced.map((prefix) => ({ prefix, ...route }))),
    ];
  });
}
