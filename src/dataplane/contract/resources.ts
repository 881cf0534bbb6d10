import type { NodePart } from "../../model/owners.ts";
import type { NetworkPorts } from "../../network/resources.ts";
import type { CompiledPeer } from "../../peer/compile.ts";
import type { CompiledPod } from "../../pod/compile.ts";
import type { Resource } from "../../reconcile/kind.ts";
/** Turns what the compile steps decide into resources. It is made for one view of the node, and changes nothing. */
export interface ResourceBuilder {
  /** The smallest MTU of any uplink, or less if `overlay.mtu` says so. */
  readonly uplinkMtu: number;
  /** The uplinks' addresses, without the link-local ones. */
  readonly addresses: readonly string[];
  /** The indexes that the uplinks have on the host. */
  readonly uplinkIndexes: readonly number[];
  /** Whether the tunnels to peers can leave by no other link. */
  readonly tunnelsNeedUplinks: boolean;
  /** All of the host that `peer` and `pod` read. They are asked again only when it changes. */
  readonly basis: unknown;
  readonly networkPorts: NetworkPorts;
  node(): NodeResources;
  /** Returns what makes the wire send the packets for these services' addresses to the node. */
  exposure(addresses: readonly string[]): Resource[];
  /** Returns what the node is better off with, but can run without. */
  extras(): Resource[];
  /** Returns the source check for what Linux routes into the cluster. A kernel without nftables runs without it. */
  sourceCheck(): Resource[];
  peer(peer: CompiledPeer): Resource[];
  pod(pod: CompiledPod): Resource[];
  /** Returns what refuses the packets for a range of the cluster that no node has. */
  refusal(range: string): Resource[];
}

/** The node's own resources, by part. */
export type NodeResources = Readonly<Partial<Record<NodePart, Resource[]>>>;
