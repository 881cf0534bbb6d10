/** Adds to a drop what only the agent knows: whose its addresses are, and which kind of policy denied it. */
import type { Dataplane } from "../dataplane/contract.ts";
import { within } from "../model/address.ts";
import type { Drop } from "../model/flow.ts";
import { DIRECTIONS } from "../model/network-policy.ts";
import type { NodeModel } from "../model/node.ts";
import { type Pod, podKey, podName } from "../model/pod.ts";
import { permitFor } from "../policy/verdict.ts";

export interface DescribedDrop extends Drop {
  readonly sourcePod?: string | undefined;
  readonly destinationPod?: string | undefined;
}

/** The names of other nodes' pods may be this old, since listing them takes long in a large cluster. */
const NAMES_MS = 1000;

export function dropDescriber(model: NodeModel, { name }: Pick<Dataplane, "name">): (drop: Drop) => DescribedDrop {
  let remote = new Map<string, string>();
  let listedAt = Number.NEGATIVE_INFINITY;
  const localAt = (address: string): Pod | undefined =>
    [...model.pods.values()].find(({ addresses }) => addresses.includes(address));

  function nameAt(address: string): string | undefined {
    const { clusterPods } = model;
    if (performance.now() - listedAt > NAMES_MS) {
      const pairs = (key: string): [string, string][] =>
        clusterPods.get(key)?.addresses.map((each) => [each, key]) ?? [];
      remote = new Map([...clusterPods.keys()].flatMap(pairs));
      listedAt = performance.now();
    }
    const pod = localAt(address);
    return pod ? podName(pod) : remote.get(address);
  }

  /** VPP has one counter for all its lists, and does not say where a packet came from. */
  function completed(drop: Drop): Drop {
    const { source, destination, protocol, destinationPort: port } = drop;
    const ends = { egress: [source, destination], ingress: [destination, source] } as const;
    const denying = DIRECTIONS.toReversed().find((direction) => {
      const [own, peer] = ends[direction];
      const pod = localAt(own);
      const restriction = pod && model.isolations.get(podKey(pod))?.[direction];
      return restriction && !permitFor(restriction, { peer, protocol, port });
    });
    const fromPod = localAt(source) || drop.reason === "spoofed_source";
    const origin = fromPod ? "pod" : within(model.view.podCidrs)(source) ? "tunnel" : "uplink";
    return {
      ...drop,
      origin,
      ...(drop.reason === "policy_deny" && denying && { reason: `network_policy_${denying}` }),
    };
  }

  return (drop) => ({
    ...(name === "vpp" ? completed(drop) : drop),
    sourcePod: nameAt(drop.source),
    destinationPod: nameAt(drop.destination),
  });
}
