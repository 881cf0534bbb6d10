/** What a peer means on this node. This module is pure, and both dataplanes only carry out its result. */

import { isDeepStrictEqual } from "node:util";
import { contains, familyOf, lengthOf } from "../model/address.ts";
import {
  type ClusterNode,
  isKey,
  type Tunnel,
  tunnelAddress,
  tunnelOverhead,
  wireguardOverhead,
} from "../model/cluster.ts";
import { encryptedAddressesOf } from "../model/encryption.ts";
import type { NodeView } from "../model/node.ts";
import { excluding } from "../model/prefixes.ts";

/** How packets reach a peer's pods. With "none" they are dropped here, and the peer has a problem that says why. */
export type PathName = "vxlan" | "direct" | "wireguard" | "none";

/** Where the host's routes and rules send a packet. */
export interface Exit {
  /** Whether a rule has decided, and not the main table. */
  readonly isRuled: boolean;
  /** Where that rule leads. */
  readonly hop?: { readonly link: number; readonly gateway?: string | undefined };
  /** This is set for WireGuard if the host's other packets to that address do not leave by the main table either. */
  readonly sparesMain?: true;
  /** This says why the packet cannot leave, if it cannot. */
  readonly obstacle?: string;
}

export interface PeerRoute {
  /** This is one of the peer's pod ranges, and `gateway` is the peer's own address in it. */
  readonly prefix: string;
  readonly gateway: string;
  readonly path: PathName;
  /** The largest packet that fits the path. */
  readonly mtu: number;
  /** A direct path leaves by the host's link with this index. */
  readonly link?: number | undefined;
  /** This is the peer's address on that link. Without it, the host's route to `hostRoute` leads the way. */
  readonly nextHop?: string | undefined;
  readonly hostRoute?: string | undefined;
  /** A rule may take a direct path away from that route, to another gateway on the link. */
  readonly exit?: Exit | undefined;
}

export interface CompiledPeer {
  readonly name: string;
  /** All of the peer's own addresses. */
  readonly addresses: readonly string[];
  /** The two ends of the tunnel. */
  readonly local: string;
  readonly remote: string;
  /** Where the tunnel's packets leave. */
  readonly exit?: Exit | undefined;
  /** The inner MAC of the peer's end. */
  readonly mac: string;
  /** The largest packet that fits the tunnel. */
  readonly mtu: number;
  /** The tunnel that this node uses with the peer. Even with "direct" it accepts VXLAN, for a peer in another mode. */
  readonly path: PathName;
  /** These are given if the path is WireGuard. Pods reach the peer's `hostAddresses` through it too. */
  readonly publicKey?: string | undefined;
  readonly hostAddresses?: readonly string[];
  /** This is set if the peer is cut off only because it has no key, as it has not while it starts. */
  readonly awaitsKey?: true;
  readonly routes: readonly PeerRoute[];
  readonly problems: readonly string[];
  readonly warnings: readonly string[];
}

/** A prefix, and the index of the host's link that leads there. */
export interface Reach {
  readonly prefix: string;
  readonly link: number;
}

/** What the choice of a path depends on. */
export interface PeerSite {
  readonly node: NodeView;
  /** The subnets of the uplinks. */
  readonly subnets: readonly Reach[];
  /** Returns the most specific of the host's routes that covers a whole range. */
  routeTo(range: string): Reach | undefined;
  exitFor(packet: { destination: string; source?: string; port?: number; sourcePort?: number; link?: number }): Exit;
}

/** Says why nothing may be sent to a peer while WireGuard is on, if that is so. */
function refusalOf({ peer }: Tunnel, { settings, encryption }: NodeView): string | undefined {
  if (!encryption) return undefined;
  if (peer.publicKey === undefined)
    return settings.wireguard.strict
      ? "it has no WireGuard key. Turn WireGuard on there, or set wireguard.strict to false until all nodes have keys"
      : undefined;
  if (!isKey(peer.publicKey)) return "its WireGuard key is malformed";
  const holder = encryption.duplicates.find(([name]) => name === peer.name)?.[1];
  return holder && `its WireGuard key is that of ${holder}`;
}

/** Returns `undefined` for a range that needs a tunnel. */
function directWay(prefix: string, { peer }: Tunnel, site: PeerSite): Partial<PeerRoute> | undefined {
  const { mode } = site.node.settings.overlay;
  if (mode === "vxlan") return undefined;
  const [neighbour] = peer.addresses
    .filter((address) => familyOf(address) === familyOf(prefix))
    .flatMap((nextHop) =>
      site.subnets.filter((subnet) => contains(subnet.prefix, nextHop)).map(({ link }) => ({ link, nextHop })),
    );
  if (!neighbour && mode === "crossSubnet") return undefined;
  const known = site.routeTo(prefix);
  // A route to this very range is a routing daemon's or the operator's, and knows better.
  if (neighbour && known?.prefix !== prefix) return { path: "direct", ...neighbour };
  if (!known) return { path: "none" };
  return { path: "direct", link: known.link, hostRoute: known.prefix, exit: directExit(prefix, known.link, site) };
}

function directExit(range: string, link: number, site: PeerSite): Exit | undefined {
  const exit = site.exitFor({ destination: tunnelAddress(range), link });
  return exit.hop && exit;
}

function tunnelExit({ path, local, remote }: CompiledPeer, site: PeerSite): Exit {
  const { wireguard, overlay } = site.node.settings;
  const ends = { source: local, destination: remote };
  if (path !== "wireguard") return site.exitFor({ ...ends, port: overlay.port });
  const exit = site.exitFor({ ...ends, port: wireguard.port, sourcePort: wireguard.port });
  const others = exit.hop && site.exitFor({ destination: remote });
  return others && (others.isRuled || others.obstacle) ? { ...exit, sparesMain: true } : exit;
}

/** Whether the host's routes and rules now lead a peer's packets elsewhere than when it was compiled. */
export const hasOtherExits = (peer: CompiledPeer, site: PeerSite): boolean =>
  !isDeepStrictEqual(peer.exit, tunnelExit(peer, site)) ||
  peer.routes.some(
    ({ prefix, link = 0, hostRoute, exit }) => hostRoute && !isDeepStrictEqual(exit, directExit(prefix, link, site)),
  );

export function compilePeer(tunnel: Tunnel, uplinkMtu: number, site: PeerSite): CompiledPeer {
  const peer = withPaths(tunnel, uplinkMtu, site);
  const [{ name, path, problems }, exit] = [peer, tunnelExit(peer, site)];
  const isCutOff = exit.obstacle && (path === "vxlan" || path === "wireguard");
  return { ...peer, exit, problems: isCutOff ? [...problems, `peer ${name} is cut off: ${exit.obstacle}.`] : problems };
}

function withPaths(tunnel: Tunnel, uplinkMtu: number, site: PeerSite): CompiledPeer {
  const { peer, local, remote } = tunnel;
  const { name, addresses, mac, podCidrs, publicKey } = peer;
  const ends = { name, addresses, local, remote, mac, problems: [], warnings: [] };
  const all = (path: PathName, mtu: number): CompiledPeer => ({
    ...ends,
    path,
    mtu,
    routes: podCidrs.map((prefix) => ({ prefix, gateway: tunnelAddress(prefix), path, mtu })),
  });
  const overVxlan = all("vxlan", uplinkMtu - tunnelOverhead(familyOf(remote)));
  const { encryption, settings } = site.node;
  const refusal = refusalOf(tunnel, site.node);
  // That this node cannot encrypt is one problem, and not one for each peer.
  if (encryption?.isImpossible) return all("none", overVxlan.mtu);
  if (refusal) {
    const problems = [`peer ${name} is cut off: ${refusal}.`];
    return { ...all("none", overVxlan.mtu), problems, ...(publicKey === undefined && { awaitsKey: true }) };
  }
  if (encryption && publicKey)
    return {
      ...all("wireguard", uplinkMtu - wireguardOverhead(familyOf(remote))),
      publicKey,
      hostAddresses: encryptedAddressesOf(peer, encryption),
    };
  const routes = overVxlan.routes.map((route) => {
    const way = directWay(route.prefix, tunnel, site);
    return way ? { ...route, mtu: uplinkMtu, ...way } : route;
  });
  const hasNoTunnel =
    routes.length > 0 ? routes.every(({ path }) => path !== "vxlan") : settings.overlay.mode !== "vxlan";
  const unrouted = routes.filter(({ path }) => path === "none");
  const byDefault = routes.filter(({ hostRoute }) => hostRoute !== undefined && lengthOf(hostRoute) === 0);
  return {
    ...overVxlan,
    path: hasNoTunnel ? "direct" : "vxlan",
    routes,
    problems: unrouted.map(
      ({ prefix }) =>
        `peer ${name} is on no subnet of an uplink, and the host has no route to its range ${prefix}. Add one, run a routing daemon, or set overlay.mode: crossSubnet.`,
    ),
    warnings: [
      ...(encryption ? [`peer ${name} has no WireGuard key, so pods' traffic with it is not encrypted.`] : []),
      ...byDefault.map(
        ({ prefix }) =>
          `peer ${name}: the host has no route to its range ${prefix} but the default one, so the routers must know that range.`,
      ),
    ],
  };
}

/**
 * Returns the prefixes for which the node refuses packets, so that none for a pod takes the default route. A node's own
 * range has a more specific route, unless it is all of a cluster's range, or is one of those `reachedByWiderRoutes`.
 */
export function refusedRanges(
  { podCidrs }: NodeView,
  nodes: Iterable<ClusterNode>,
  reachedByWiderRoutes: readonly string[],
): string[] {
  const held = new Set([...nodes].flatMap((node) => node.podCidrs));
  return podCidrs.filter((range) => !held.has(range)).flatMap((range) => excluding(range, reachedByWiderRoutes));
}
