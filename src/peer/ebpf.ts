/** An eBPF node's paths to its peers: one VXLAN device for all, and the host's routes into it. */

import { hook } from "../ebpf/hook-kind.ts";
import { linuxNeighbour, linuxRoute } from "../linux/kinds.ts";
import { MAX_MTU } from "../linux/netlink/link.ts";
import { familyOf, hostPrefix, ofFamily } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import type { Resource } from "../reconcile/kind.ts";
import type { CompiledPeer, PeerRoute } from "./compile.ts";
import { TUNNEL, vxlanAddress, vxlanDevice, vxlanLink } from "./ebpf-device.ts";
import { WIREGUARD, wireguardPeer } from "./ebpf-wireguard.ts";
import { fenceGate } from "./fence.ts";
import { peerRows } from "./tables.ts";

export function tunnelResources({ settings, self }: NodeView): Resource[] {
  const { port, offload } = settings.overlay;
  return [
    vxlanDevice({ name: TUNNEL, port, conforms: true }),
    hook({ link: TUNNEL, direction: "ingress", program: "from_tunnel" }),
    hook({ link: TUNNEL, direction: "egress", program: "to_tunnel" }),
    // One device serves both families, so the routes and the pods carry the real MTU.
    vxlanLink({ mac: self.mac, mtu: MAX_MTU, offload, up: true }),
    ...self.podCidrs.map((range) => vxlanAddress({ prefix: hostPrefix(tunnelAddress(range)) })),
  ];
}

export interface EbpfPeerSite {
  /** This node's own addresses in its pod ranges. The host sends from those, so that answers come by the same path. */
  readonly sources: readonly string[];
  readonly wireguardPort: number;
  /** Returns the name of one of the host's links. */
  nameOf(link: number): string | undefined;
}

function routeResources({ mac }: CompiledPeer, route: PeerRoute, site: EbpfPeerSite): Resource[] {
  const { prefix, gateway, path, mtu, link = 0, nextHop } = route;
  const [source] = ofFamily(site.sources, familyOf(prefix));
  if (path === "direct") {
    const onLink = { prefix, link: site.nameOf(link), gateway: nextHop, onlink: false, source, mtu: undefined };
    return nextHop ? [linuxRoute(onLink)] : [];
  }
  // Whatever the path, the host's packets meet the program on the VXLAN device, which sends them on or drops them.
  const intoTunnel = { prefix, link: TUNNEL, gateway, onlink: true, source, mtu };
  return [
    linuxNeighbour({ link: TUNNEL, address: gateway, mac }),
    linuxRoute(intoTunnel),
    ...(path === "wireguard" ? [fenceGate(intoTunnel)] : []),
  ];
}

export function peerResources(peer: CompiledPeer, site: EbpfPeerSite): Resource[] {
  const { remote, publicKey, hostAddresses = [], routes } = peer;
  const allowed = [...routes.map(({ prefix }) => prefix), ...hostAddresses.map(hostPrefix)].sort();
  return [
    ...peerRows(peer, { wireguard: WIREGUARD, tunnel: 0, direct: ({ link = 0 }) => link }),
    ...routes.flatMap((route) => routeResources(peer, route, site)),
    ...(publicKey ? [wireguardPeer({ publicKey, address: remote, port: site.wireguardPort, allowed })] : []),
  ];
}
