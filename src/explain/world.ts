/** All that an explanation rests on, and the places that a flow can start or end at. The folder is pure. */

import type { Knowledge } from "../control/knowledge.ts";
import { within } from "../model/address.ts";
import type { ClusterNode } from "../model/cluster.ts";
import { hostAddressesOf } from "../model/cluster.ts";
import type { NodeModel } from "../model/node.ts";
import type { Owner } from "../model/owners.ts";
import { type Pod, podName } from "../model/pod.ts";
import type { CompiledPolicy } from "../model/policy.ts";
import type { DataplaneName } from "../model/settings.ts";
import type { CompiledPeer } from "../peer/compile.ts";
import type { LocalAddresses } from "../service/compile.ts";

export interface HostRoute {
  readonly prefix: string;
  readonly link: string;
  readonly mtu: number;
}

export interface World {
  readonly model: NodeModel;
  /** This is absent without Kubernetes, and while no agent can tell it. */
  readonly knowledge: Knowledge | undefined;
  readonly policy: CompiledPolicy;
  readonly local: LocalAddresses;
  /** All of the host's addresses. */
  readonly own: ReadonlySet<string>;
  readonly podMtu: number;
  /** Whether a stranger's flow keeps its source when it is sent on between this node and that one. */
  forwardsWith(name: string): boolean;
  readonly dataplane: DataplaneName;
  peer(name: string): CompiledPeer | undefined;
  routeTo(address: string): HostRoute | undefined;
  /** Whether the host's policy routing may overrule that route, which is the main table's. */
  mayDivert(address: string): boolean;
}

/** Who has an address. */
export interface Place {
  readonly address: string;
  readonly kind: "pod" | "host" | "outside";
  /** The node that it is on or, for a host, that it is. */
  readonly node?: ClusterNode | undefined;
  readonly isHere: boolean;
  /** A pod's name, if that is known. */
  readonly name?: string | undefined;
  /** This is present for a pod of this node. */
  readonly pod?: Pod | undefined;
}

/** One line of an explanation. */
export interface Step {
  readonly what: string;
  readonly says: string;
  /** This says that the flow ends here. */
  readonly stops?: boolean;
  /** This says that it ends because its service has no backend anywhere. */
  readonly lacksBackends?: true;
  /** The owners in the desired state whose resources carry the step out. */
  readonly owners?: readonly Owner[];
}

export function placeOf({ model, knowledge, own }: World, address: string): Place {
  const { self } = model.view;
  const nodes = [...model.nodes.values()];
  const host = own.has(address) ? self : nodes.find((node) => hostAddressesOf(node).includes(address));
  if (host) return { address, kind: "host", node: host, isHere: host.name === self.name };
  const node = nodes.find(({ podCidrs }) => within(podCidrs)(address));
  if (!node && !within(model.view.podCidrs)(address)) return { address, kind: "outside", isHere: false };
  const isHere = node?.name === self.name;
  const pod = [...model.pods.values()].find(({ addresses }) => addresses.includes(address));
  const remote = isHere ? undefined : knowledge?.pods.find(([, { addresses }]) => addresses.includes(address));
  return { address, kind: "pod", node, isHere, pod, name: pod ? podName(pod) : remote?.[0] };
}

export function describePlace({ address, kind, node, isHere, name }: Place): string {
  const where = isHere ? "this node" : node ? `node ${node.name}` : "no node";
  if (kind === "outside") return `${address}, outside the cluster`;
  if (kind === "host") return `${address}, the host of ${where}`;
  return name ? `${address}, the pod ${name} on ${where}` : `${address}, in the pod range of ${where}`;
}
