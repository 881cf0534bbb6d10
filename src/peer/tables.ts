/** Peers in the flow core's tables: where packets for them go, and whose each source address is. */
import { type Fields, LAYOUTS } from "../flow/layouts.ts";
import { byAddress, byPrefix, rowHandler, rowKind } from "../flow/row-kind.ts";
import type { Tables } from "../flow/table.ts";
import { ignoring } from "../linux/libc.ts";
import { u32 } from "../linux/netlink/attributes.ts";
import { hostPrefix } from "../model/address.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";
import type { CompiledPeer, PeerRoute } from "./compile.ts";

/** These are as in `enum peer_path` and `enum holder`. */
const PATH = { none: 0, vxlan: 1, direct: 2, wireguard: 3, wireguardToHost: 4 } as const;
const HOLDER = { host: 1, ownPods: 2, otherPods: 3 } as const;
const NO_ADDRESS = "::";

/** A link that is named here gets its number when the row is written. */
type Peer = Omit<Fields<"peer">, "link"> & { readonly link: string | number };

/** A peer has a row for each of its pod ranges, and one for each of its own addresses. */
const peerRow = rowKind<Peer>("peers");
const nodeRow = rowKind<Peer>("nodes");
const sourceRow = rowKind<Fields<"source">>("sources");

const source = (key: string, holder: number, node = NO_ADDRESS): Resource =>
  sourceRow({ key, value: { holder, node } });

export const ownSources = (podCidrs: readonly string[], hostPrefixes: readonly string[]): Resource[] => [
  ...podCidrs.map((range) => source(range, HOLDER.ownPods)),
  ...[...new Set(hostPrefixes)].map((prefix) => source(prefix, HOLDER.host)),
];

/** This is for a range of the cluster that no node has. */
export const unownedSource = (range: string): Resource => source(range, HOLDER.otherPods);

/** What a dataplane must be told of the way by which a path leaves: a link on eBPF, and a table of routes on VPP. */
export interface PeerLinks {
  readonly wireguard: string | number;
  readonly tunnel: number;
  direct(route: PeerRoute): number;
}

export function peerRows(peer: CompiledPeer, links: PeerLinks): Resource[] {
  const { wireguard } = links;
  const { local, remote, mac, addresses, hostAddresses = [], routes } = peer;
  const tunnel = { path: PATH[peer.path], local, remote, link: links.tunnel, mtu: peer.mtu, mac };
  const valueOf = (route: PeerRoute): Peer => ({
    ...tunnel,
    path: PATH[route.path],
    mtu: route.mtu,
    ...(route.path === "direct" && { remote: route.nextHop ?? NO_ADDRESS, link: links.direct(route) }),
    ...(route.path === "wireguard" && { link: wireguard }),
  });
  return [
    ...addresses.map((key) => nodeRow({ key, value: tunnel })),
    ...routes.flatMap((route) => [
      source(route.prefix, HOLDER.otherPods, remote),
      peerRow({ key: route.prefix, value: valueOf(route) }),
    ]),
    ...hostAddresses.map((address) =>
      peerRow({ key: hostPrefix(address), value: { ...tunnel, path: PATH.wireguardToHost, link: wireguard } }),
    ),
  ];
}

export function peerHandlers(tables: Tables): Handler[] {
  // A row for a WireGuard device that is missing names no link, so that its packets are dropped.
  const numberOf = (link: string): number => ignoring(["ENODEV"], () => tables.numberOf(link)) ?? 0;
  const bytesOf = ({ link, ...rest }: Peer): Buffer =>
    LAYOUTS.peer.pack({ ...rest, link: typeof link === "string" ? numberOf(link) : link });
  const { size } = LAYOUTS.peer;
  return [
    // A node's last field is the dataplane's to write.
    rowHandler(nodeRow, tables, {
      keys: byAddress,
      bytesOf,
      size,
      write: (value, put) => put(Buffer.concat([bytesOf(value), u32(0)])),
    }),
    rowHandler(peerRow, tables, { keys: byPrefix, bytesOf, size }),
    rowHandler(sourceRow, tables, {
      keys: byPrefix,
      bytesOf: (value) => LAYOUTS.source.pack(value),
      size: LAYOUTS.source.size,
    }),
  ];
}

/** Returns the addresses of the peers that have shown that they take forwarded flows. */
export async function forwardingPeers(tables: Tables): Promise<Set<string>> {
  const found = new Set<string>();
  await tables.get("nodes").forEach((key, value) => {
    if (LAYOUTS.node.read(value).forwards) found.add(byAddress.read(key));
  });
  return found;
}
