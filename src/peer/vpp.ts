/** A VPP node's paths to its peers. The plugin does VXLAN itself, so only the other paths need routes. */
import { hostPrefix } from "../model/address.ts";
import type { NodeView } from "../model/node.ts";
import type { Resource } from "../reconcile/kind.ts";
import { path } from "../vpp/paths.ts";
import { vppRoute } from "../vpp/route-kinds.ts";
import { ENCRYPTED } from "../vpp/shared-tables.ts";
import type { CompiledPeer, Exit } from "./compile.ts";
import { peerRows } from "./tables.ts";
import { encryptedPeer } from "./vpp-wireguard.ts";

export interface VppPeerSite {
  /** Returns VPP's interface for one of the host's links, if that is an uplink. */
  wireOf(link: number): string | undefined;
  /** Returns the id of the table of routes that leads to this exit. */
  tableOf(exit: Exit | undefined): number;
  /** This names the WireGuard interface, if there is one. */
  readonly wireguard?: string | undefined;
}

/**
 * WireGuard sends by the main table, and the plugin can put its packets on another way only once they reach an uplink.
 * Where the host has no use for that table's way, it may lead nowhere.
 */
function routeForWireguard({ remote, exit }: CompiledPeer, site: VppPeerSite): Resource[] {
  if (!exit?.hop || !exit.sparesMain) return [];
  const { link, gateway } = exit.hop;
  return [vppRoute({ table: 0, prefix: hostPrefix(remote), paths: [path({ link: site.wireOf(link), gateway })] })];
}

/** A direct path without a next hop follows the copy of the host's routes. */
export const peerResources = ({ settings }: NodeView, peer: CompiledPeer, site: VppPeerSite): Resource[] => [
  ...peerRows(peer, {
    wireguard: ENCRYPTED,
    tunnel: site.tableOf(peer.exit),
    direct: ({ exit }) => site.tableOf(exit),
  }),
  ...routeForWireguard(peer, site),
  ...peer.routes.flatMap(({ prefix, link = 0, nextHop: gateway }) =>
    gateway ? vppRoute({ table: 0, prefix, paths: [path({ link: site.wireOf(link), gateway })] }) : [],
  ),
  ...(site.wireguard ? encryptedPeer(peer, site.wireguard, settings.wireguard.port) : []),
];
