/** What a peer means on this node. This module is pure, and both dataplanes only carry out its result. */
import { familyOf } from "../model/address.ts";
import { type Tunnel, tunnelAddress, tunnelOverhead } from "../model/cluster.ts";

export interface CompiledPeer {
  readonly name: string;
  /** All of the peer's own addresses. */
  readonly addresses: readonly string[];
  /** The two ends of the tunnel. */
  readonly local: string;
  readonly remote: string;
  /** The inner MAC of the peer's end. */
  readonly mac: string;
  /** The largest packet that fits the tunnel. */
  readonly mtu: number;
  /** Each of the peer's pod ranges is routed to the peer's own address in that range. */
  readonly routes: readonly { readonly prefix: string; readonly gateway: string }[];
}

export function compilePeer({ peer, local, remote }: Tunnel, uplinkMtu: number): CompiledPeer {
  const { name, addresses, mac, podCidrs } = peer;
  const routes = podCidrs.map((prefix) => ({ prefix, gateway: tunnelAddress(prefix) }));
  return { name, addresses, local, remote, mac, mtu: uplinkMtu - tunnelOverhead(familyOf(remote)), routes };
}
