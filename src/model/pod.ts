import { createHash } from "node:crypto";
import { FAMILIES, familyOf, fromNumber, ofFamily, rangeOf } from "./address.ts";
import type { HostPort } from "./service.ts";

/** What Kubernetes calls a pod. */
export interface Workload {
  readonly namespace: string;
  readonly name: string;
  readonly uid?: string | undefined;
}

/** One interface of one container. */
export interface Pod {
  /** This is absent if the runtime did not say whose the container is. */
  readonly workload?: Workload | undefined;
  readonly containerId: string;
  readonly ifName: string;
  /** The CNI network that it was added to. */
  readonly network: string;
  readonly netns: string;
  /** The cookie tells the pod's namespace from a later one at the same path. */
  readonly netnsCookie: string;
  /** This identifies the folder in which `netns` was seen. Only its absence from that folder shows that it has gone. */
  readonly netnsFolder?: string | undefined;
  /** The N of tunN. */
  readonly slot: number;
  readonly addresses: readonly string[];
  readonly hostPorts?: readonly HostPort[] | undefined;
  readonly bandwidth?: Bandwidth | undefined;
  readonly memif?: Memif | undefined;
}

/** A second port of a pod, in shared memory. It has the pod's addresses, and gets the packets for the listed ports. */
export interface Memif {
  readonly ports: readonly { readonly protocol: number; readonly first: number; readonly last: number }[];
  /** With 3 the packets have no Ethernet header. */
  readonly layer: 2 | 3;
  readonly rxMode: "polling" | "interrupt" | "adaptive";
}

/** A token bucket. Both figures are in bytes, and the rate is for one second. */
export interface RateLimit {
  readonly rate: number;
  readonly burst: number;
}

/** The directions are the pod's: ingress is what it receives. */
export interface Bandwidth {
  readonly ingress?: RateLimit | undefined;
  readonly egress?: RateLimit | undefined;
}

export const podKey = (pod: Pick<Pod, "containerId" | "ifName">): string => `${pod.containerId}/${pod.ifName}`;

/** How a pod is named to people. */
export const podName = (pod: Pick<Pod, "workload" | "containerId" | "ifName">): string =>
  pod.workload ? `${pod.workload.namespace}/${pod.workload.name}` : podKey(pod);

/** Whether a person means this pod by `name`. One that is not from Kubernetes goes by its container. */
export const isCalled = (pod: Pod, name: string): boolean =>
  [podName(pod), podKey(pod), pod.containerId].includes(name);

/** Names a memif that the pod was given, and may no longer have. The pod keeps its other port. */
export const memifProblems = (pod: Pod, namespaces: readonly string[]): string[] =>
  pod.memif && !mayHaveMemif(namespaces, pod)
    ? [`pod ${podName(pod)}: its memif is closed, since ${UNTRUSTED_MEMIF}`]
    : [];

/** Marks the device that serves this pod, and no later one in the same slot. Fits VPP's 63 bytes. */
export function podTag(pod: Pod): string {
  const digest = createHash("sha256")
    .update(`${podKey(pod)} ${pod.netnsCookie}`)
    .digest("hex");
  return `tapwright pod ${pod.containerId.slice(0, 24)} ${digest.slice(0, 16)}`;
}

/** Both ends of a pod's veth carry it, so that neither has to resolve the other. */
export const POD_MAC = "02:ca:11:c0:fe:01";

/**
 * Hands out pod addresses round robin, so that a freed one rests before another pod gets it: peers may
 * still hold connections to it. The first two of a range, and the last, are not for pods.
 */
export class AddressPool {
  readonly #cursors = new Map<string, bigint>();

  /** One address of each family that `ranges` has. */
  take(ranges: readonly string[], used: (address: string) => boolean): string[] {
    return FAMILIES.flatMap((family) => {
      const candidates = ofFamily(ranges, family);
      for (const range of candidates) {
        const address = this.#next(range, used);
        if (address) return address;
      }
      if (candidates.length > 0) throw new Error(`no address is free in ${candidates.join(", ")}`);
      return [];
    });
  }

  #next(range: string, used: (address: string) => boolean): string | undefined {
    const [first, last] = rangeOf(range);
    const size = last - first - 2n;
    const start = this.#cursors.get(range) ?? 0n;
    for (let step = 0n; step < size; step++) {
      const position = (start + step) % size;
      const address = fromNumber(first + 2n + position, familyOf(range));
      if (used(address)) continue;
      this.#cursors.set(range, position + 1n);
      return address;
    }
    return undefined;
  }
}

/** What a pod's object in Kubernetes asks of the network. */
export interface PodSpec {
  readonly annotations: Readonly<Record<string, string>> | undefined;
  /** These are its host ports, in the form of the CNI capability of that name. */
  readonly portMappings: readonly unknown[];
}

/** What came of asking Kubernetes for a pod's object. It is empty if there is none, and none is needed. */
export interface PodLookup {
  readonly spec?: PodSpec;
  /** This says why the object could not be read. */
  readonly failure?: string;
  /** Whether the pod may then have host ports that its runtime does not pass. */
  readonly hidesHostPorts?: boolean;
}

/** A memif lets its pod write to VPP's memory, so only the pods of these namespaces may have one. */
export const mayHaveMemif = (namespaces: readonly string[], { workload }: Pick<Pod, "workload">): boolean =>
  namespaces.includes("*") || (workload !== undefined && namespaces.includes(workload.namespace));

export const UNTRUSTED_MEMIF =
  "its namespace is not in memif.namespaces. A memif gives a pod control of VPP, so add only a namespace that you trust.";
