/** An eBPF node's side of the overlay: one VXLAN device for all peers, and map entries that say where each packet goes. */
import { hook } from "../ebpf/hook-kind.ts";
import { type Fields, pack, sizeOf } from "../ebpf/layouts.ts";
import { byAddress, byPrefix, entryHandler, entryKind } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { linuxNeighbour, linuxRoute } from "../linux/kinds.ts";
import { MAX_MTU } from "../linux/link.ts";
import { familyOf, hostPrefix, ofFamily } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";
import type { CompiledPeer } from "./compile.ts";
import { TUNNEL, vxlanAddress, vxlanDevice, vxlanLink } from "./ebpf-device.ts";

/** A peer by each of its pod ranges, and by each of its own addresses. */
const peerEntry = entryKind<Fields<"peer">>("peers");
const nodeEntry = entryKind<Fields<"peer">>("nodes");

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

/** `sources` are this node's own addresses in its pod ranges. The host sends from those, so that answers come by the tunnel. */
export function peerResources(peer: CompiledPeer, sources: readonly string[]): Resource[] {
  const { local, remote, mtu, mac } = peer;
  const value = { local, remote, mtu, mac };
  return [
    ...peer.addresses.map((key) => nodeEntry({ key, value })),
    ...peer.routes.flatMap(({ prefix, gateway }) => [
      peerEntry({ key: prefix, value }),
      linuxNeighbour({ link: TUNNEL, address: gateway, mac }),
      linuxRoute({ prefix, link: TUNNEL, gateway, onlink: true, source: ofFamily(sources, familyOf(prefix))[0], mtu }),
    ]),
  ];
}

export function peerHandlers(maps: Maps): Handler[] {
  // In the map of nodes, what follows these bytes is the programs' to write.
  const format = { bytesOf: (value: Fields<"peer">): Buffer => pack("peer", value), size: sizeOf("peer") };
  return [
    entryHandler(nodeEntry, maps, { keys: byAddress, ...format }),
    entryHandler(peerEntry, maps, { keys: byPrefix, ...format }),
  ];
}
