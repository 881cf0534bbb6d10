/** What WireGuard asks of the node as a whole. */
import { type ClusterNode, isKey } from "./cluster.ts";

export interface Encryption {
  /** Nothing that comes in the clear may have a source in one of these pod ranges. */
  readonly ranges: readonly string[];
  /** These are the own addresses of the peers that have keys. What pods send there is encrypted too. */
  readonly addresses: readonly string[];
  /** Each pair names a peer, and the node that had its key first. */
  readonly duplicates: readonly (readonly [peer: string, holder: string])[];
}

const byAge = (a: ClusterNode, b: ClusterNode): number =>
  (a.created ?? 0) - (b.created ?? 0) || a.name.localeCompare(b.name);

export function encryptionAmong(self: ClusterNode, peers: readonly ClusterNode[], strict: boolean): Encryption {
  const keyed = peers.filter(({ publicKey }) => publicKey !== undefined).sort(byAge);
  const holders = new Map([[self.publicKey, self.name]]);
  const duplicates: [string, string][] = [];
  const addresses: string[] = [];
  for (const peer of keyed) {
    const holder = holders.get(peer.publicKey);
    if (holder === undefined) {
      holders.set(peer.publicKey, peer.name);
      if (isKey(peer.publicKey ?? "")) addresses.push(...peer.addresses);
    } else duplicates.push([peer.name, holder]);
  }
  return { ranges: (strict ? peers : keyed).flatMap(({ podCidrs }) => podCidrs), addresses, duplicates };
}
