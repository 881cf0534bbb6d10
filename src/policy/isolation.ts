/**
 * Turns policies, pods and namespaces into what each pod of this node may send and receive. This module is pure, and
 * both dataplanes only carry out its result. A change costs what it touches: only the selectors that this node's pods
 * need are followed, and only the pods whose selectors or policies have changed are worked out again.
 */

import { isDeepStrictEqual } from "node:util";
import type { ClusterNode } from "../model/cluster.ts";
import type { ClusterPolicy, LabelledNode, Selector } from "../model/network-policy.ts";
import {
  type BlockPeer,
  type ClusterPod,
  DIRECTIONS,
  type Direction,
  type Isolation,
  type Labels,
  MAX_CLUSTER_PAIRS,
  MAX_PAIRS_OF_NODE,
  MAX_PAIRS_OF_POD,
  type NetworkPolicy,
  namespaceOf,
  pairsOf,
  type Restriction,
  selects,
} from "../model/network-policy.ts";
import { excluding, merged } from "../model/prefixes.ts";
import { TunnelAddresses } from "../model/tunnel-addresses.ts";
import { ClusterTiers, denialsOf, userName } from "./cluster-tiers.ts";
import type { Member } from "./directory.ts";
import { Directory, type Group } from "./directory.ts";
import type { Resolver } from "./rule.ts";
import { partsOf } from "./rule.ts";

/** A pod of this node. `object` is absent while Kubernetes has told nothing of it. */
export interface LocalPod {
  readonly namespace: string;
  readonly object: ClusterPod | undefined;
}

interface Local {
  pod: LocalPod;
  epoch: number;
  pairs: number;
  groups: Set<Group>;
  /** The `ipBlock` peers of its rules. */
  blocks: Set<BlockPeer>;
}

const UNKNOWN_LABELS = "Kubernetes has told nothing of the pod, so its labels are not known";

export class Isolations {
  readonly #policies = new Map<string, Map<string, NetworkPolicy>>();
  readonly #locals = new Map<string, Local>();
  #blocks = new WeakMap<BlockPeer, readonly string[]>();
  #tunnels = new TunnelAddresses([]);
  readonly #stale = new Set<string>();
  /** The pods that are closed because the node is full. They are tried again when there is room. */
  readonly #crowdedOut = new Set<string>();
  #pairs = 0;
  readonly #audited = new Set<string>();
  #nodesChanged = false;
  readonly #directory = new Directory({
    changed: (users) => this.#podsBehind(users).forEach((key) => this.#stale.add(key)),
    reused: (users) => {
      for (const key of new Set(this.#podsBehind(users))) {
        (this.#locals.get(key) as Local).epoch++;
        this.#stale.add(key);
      }
    },
  });
  readonly #tiers = new ClusterTiers(this.#directory);
  /** The ClusterNetworkPolicies whose peers have changed, by their names as users. */
  readonly #staleTiers = new Set<string>();

  /** Returns the pod that has an address, wherever it runs. */
  holderOf(address: string): Member | undefined {
    return this.#directory.holderOf(address);
  }

  setNamespace(name: string, labels: Labels | undefined, isAudited = false): void {
    this.#directory.setNamespace(name, labels);
    if (isAudited) this.#audited.add(name);
    else this.#audited.delete(name);
    for (const [key, { pod }] of this.#locals) if (pod.namespace === name) this.#stale.add(key);
  }

  setClusterPolicy(name: string, policy: ClusterPolicy | undefined): void {
    const versions = [this.#tiers.policyOf(userName(name)), policy].flatMap((each) => each ?? []);
    this.#tiers.set(name, policy);
    for (const key of versions.flatMap((each) => this.#subjectsOf(each))) this.#stale.add(key);
  }

  setLabelledNode(name: string, node: LabelledNode | undefined): void {
    this.#tiers.setLabelledNode(name, node);
    this.#nodesChanged = true;
  }

  /** Tells of the other nodes. Only the pods whose `ipBlock` peers change with them are worked out again. */
  setNodes(nodes: readonly ClusterNode[], self?: ClusterNode): void {
    this.#tiers.setNodes(self ? [self, ...nodes] : nodes);
    this.#nodesChanged = true;
    const before = this.#blocks;
    this.#tunnels = new TunnelAddresses(nodes);
    this.#blocks = new WeakMap();
    const hasChanged = (block: BlockPeer): boolean => !isDeepStrictEqual(before.get(block), this.#block(block));
    for (const [key, { blocks }] of this.#locals) if ([...blocks].some(hasChanged)) this.#stale.add(key);
  }

  /** Tells of a pod as the peer of others. `key` starts with its namespace and a slash. */
  setPeer(key: string, pod: ClusterPod | undefined): void {
    this.#directory.setPod(key, pod);
  }

  /** `key` is `namespace/name`. */
  setPolicy(key: string, policy: NetworkPolicy | undefined): void {
    const namespace = namespaceOf(key);
    const policies = this.#policies.get(namespace) ?? new Map<string, NetworkPolicy>();
    const versions = [policies.get(key), policy].flatMap((each) => each ?? []);
    if (policy) policies.set(key, policy);
    else policies.delete(key);
    if (policies.size > 0) this.#policies.set(namespace, policies);
    else this.#policies.delete(namespace);
    for (const [each, { pod }] of this.#locals) {
      const bears = ({ selector }: NetworkPolicy): boolean => !pod.object || selects(selector, pod.object.labels);
      if (pod.namespace === namespace && versions.some(bears)) this.#stale.add(each);
    }
  }

  /** Tells of a pod that is to be protected. `epoch` is where that of a new one starts. */
  setLocal(key: string, pod: LocalPod | undefined, epoch = 0): void {
    const local = this.#locals.get(key);
    this.#stale.add(key);
    if (pod)
      this.#locals.set(key, local ? { ...local, pod } : { pod, epoch, pairs: 0, groups: new Set(), blocks: new Set() });
    else if (local) {
      this.#release(key, local);
      this.#locals.delete(key);
    }
  }

  /** Whether a pod's labels can make a difference to it in this namespace. Gives `undefined` if there is no policy. */
  needsLabels(namespace: string): boolean | undefined {
    const selectors = [
      ...Array.from(this.#policies.get(namespace)?.values() ?? [], ({ selector }) => selector),
      ...this.#tiers.policies.flatMap((each) =>
        this.#isSubject(each, { namespace, object: undefined }) === false ? [] : [each.subject.pods],
      ),
    ];
    return selectors.length > 0 ? selectors.some((selector) => selector.length > 0) : undefined;
  }

  /** Whether a ClusterNetworkPolicy may select this namespace by labels that are not known. */
  lacksLabelsOf(namespace: string): boolean {
    return (
      !this.#directory.labelsOf(namespace) && this.#tiers.policies.some(({ subject }) => subject.namespaces.length > 0)
    );
  }

  /** Returns the pods that may have changed since the last call. One that no policy selects has no isolation. */
  takeChanges(): Map<string, Isolation | undefined> {
    const changes = new Map<string, Isolation | undefined>();
    for (const key of this.#podsBehind(this.#nodesChanged ? this.#tiers.followingNodes : [])) this.#stale.add(key);
    for (const user of this.#staleTiers) this.#tiers.invalidate(user);
    this.#staleTiers.clear();
    this.#nodesChanged = false;
    if (this.#stale.size === 0) return changes;
    // Those that were turned away come last, so that they take only the room that the others leave.
    const waiting = [...this.#crowdedOut];
    for (const key of [...[...this.#stale].filter((each) => !this.#crowdedOut.has(each)), ...waiting]) {
      const local = this.#locals.get(key);
      changes.set(key, local && this.#isolate(key, local));
    }
    this.#stale.clear();
    this.#directory.sweep();
    return changes;
  }

  /** Returns the local pods that these users of a group are or select. */
  #podsBehind(users: Iterable<string>): string[] {
    return [...users].flatMap((user) => {
      const policy = this.#tiers.policyOf(user);
      if (policy) this.#staleTiers.add(user);
      return policy ? this.#subjectsOf(policy) : user;
    });
  }

  #subjectsOf(policy: ClusterPolicy): string[] {
    return [...this.#locals].flatMap(([key, { pod }]) => (this.#isSubject(policy, pod) === false ? [] : key));
  }

  /** Gives `undefined` where that depends on labels which are not known. */
  #isSubject({ subject }: ClusterPolicy, { namespace, object }: LocalPod): boolean | undefined {
    const judge = (selector: Selector, labels: Labels | undefined): boolean | undefined =>
      selector.length === 0 || (labels && selects(selector, labels));
    const [inNamespace, asPod] = [
      judge(subject.namespaces, this.#directory.labelsOf(namespace)),
      judge(subject.pods, object?.labels),
    ];
    return inNamespace === false || asPod === false ? false : inNamespace && asPod;
  }

  #release(key: string, local: Local): void {
    for (const group of local.groups) group.users.delete(key);
    this.#pairs -= local.pairs;
    this.#crowdedOut.delete(key);
    local.groups = new Set();
    local.blocks = new Set();
    local.pairs = 0;
  }

  #isolate(key: string, local: Local): Isolation | undefined {
    this.#release(key, local);
    const sides = DIRECTIONS.flatMap((direction) => {
      const restriction = this.#restrict(key, local, direction);
      return restriction ? [[direction, restriction] as const] : [];
    });
    for (const group of local.groups) group.users.add(key);
    return sides.length > 0 ? { epoch: local.epoch, ...Object.fromEntries(sides) } : undefined;
  }

  /** Puts the NetworkPolicies between the two tiers of the cluster's. Any that is enforced leaves the Baseline tier out. */
  #restrict(key: string, local: Local, direction: Direction): Restriction | undefined {
    const { pod } = local;
    const own = this.#byNetworkPolicies(key, local, direction);
    const middle: Restriction | undefined = own && this.#audited.has(pod.namespace) ? { ...own, audited: true } : own;
    const closed = (why: string): Restriction => ({ policies: own?.policies ?? [], permits: [], closed: why });
    if (this.#tiers.policies.some((each) => each[direction].length > 0 && this.#isSubject(each, pod) === undefined))
      return closed(UNKNOWN_LABELS);
    const tiers = this.#tiers.tiersFor(
      direction,
      (each) => this.#isSubject(each, pod) === true,
      pod.object?.ports ?? [],
    );
    if (!tiers) return middle;
    const { admin, baseline, pairs, ownPorts } = tiers;
    if (pairs > MAX_CLUSTER_PAIRS)
      return closed(`its ClusterNetworkPolicies come to more than ${MAX_CLUSTER_PAIRS} pairs of a peer and a port`);
    const rest = middle ?? { policies: [], permits: [], baseline, open: true };
    return { ...rest, admin, ...(middle?.audited && { baseline: denialsOf(baseline) }), ...(ownPorts && { ownPorts }) };
  }

  #byNetworkPolicies(key: string, local: Local, direction: Direction): Restriction | undefined {
    const { namespace, object } = local.pod;
    const selecting = [...(this.#policies.get(namespace) ?? [])]
      .filter(([, policy]) => policy[direction] && (!object || selects(policy.selector, object.labels)))
      .sort(([a], [b]) => (a < b ? -1 : 1));
    if (selecting.length === 0) return undefined;
    const policies = selecting.map(([name]) => name);
    if (!object && selecting.every(([, { selector }]) => selector.length > 0))
      return { policies, permits: [], closed: UNKNOWN_LABELS };
    const resolver = this.#resolverFor(local);
    const permits = selecting
      .filter(([, { selector }]) => object || selector.length === 0)
      .flatMap(([policy, { [direction]: rules = [] }]) =>
        rules.flatMap((each, rule) => partsOf(each, direction, resolver).map((part) => ({ policy, rule, ...part }))),
      );
    const pairs = pairsOf(permits);
    const tooMany = (whose: string, limit: number): Restriction => ({
      policies,
      permits: [],
      closed: `${whose} policies come to more than ${limit} pairs of a peer and a port`,
    });
    if (pairs > MAX_PAIRS_OF_POD) return tooMany("its", MAX_PAIRS_OF_POD);
    if (this.#pairs + pairs > MAX_PAIRS_OF_NODE) {
      this.#crowdedOut.add(key);
      return tooMany("the node's", MAX_PAIRS_OF_NODE);
    }
    this.#pairs += pairs;
    local.pairs += pairs;
    return { policies, permits };
  }

  #resolverFor({ pod, groups, blocks }: Local): Resolver {
    return {
      namespace: pod.namespace,
      ownPorts: pod.object?.ports ?? [],
      group: (query) => {
        const group = this.#directory.group(query);
        groups.add(group);
        return group;
      },
      prefixes: (peer) => {
        blocks.add(peer as BlockPeer);
        return this.#block(peer as BlockPeer);
      },
    };
  }

  #block(peer: BlockPeer): readonly string[] {
    const prefixes = this.#blocks.get(peer) ?? this.#expand(peer);
    this.#blocks.set(peer, prefixes);
    return prefixes;
  }

  /** A node's tunnel address goes with its own addresses, both into a block and out of it. */
  #expand({ cidr, except }: BlockPeer): readonly string[] {
    const admitted = this.#tunnels.of(excluding(cidr, except));
    return merged([...excluding(cidr, [...except, ...this.#tunnels.of(except)]), ...admitted]);
  }
}
