/** The Admin and Baseline tiers. A policy's rules are worked out once, however many pods it selects. */

import type { ClusterNode } from "../model/cluster.ts";
import type {
  ClusterPod,
  ClusterPolicy,
  ClusterRule,
  Direction,
  LabelledNode,
  Permit,
  Selector,
} from "../model/network-policy.ts";
import { pairsOf, selects } from "../model/network-policy.ts";
import { covering, merged } from "../model/prefixes.ts";
import { TunnelAddresses } from "../model/tunnel-addresses.ts";
import { Directory, Group } from "./directory.ts";
import type { Resolver } from "./rule.ts";
import { isNamed, partsOf } from "./rule.ts";

export interface Tiers {
  readonly admin: readonly Permit[];
  readonly baseline: readonly Permit[];
  readonly pairs: number;
  readonly ownPorts: string | undefined;
}

interface Entry {
  readonly name: string;
  readonly policy: ClusterPolicy;
  readonly groups: Set<Group>;
  /** By direction and, where a rule names a port of its subject, by that pod's ports. */
  readonly permits: Map<string, readonly Permit[]>;
}

/** In the directory's groups a policy goes by a name that no pod's key can be. */
export const userName = (policy: string): string => ` ${policy}`;

const byPrecedence = (a: Entry, b: Entry): number =>
  a.policy.priority - b.policy.priority || (a.name < b.name ? -1 : 1);

const denials = new WeakMap<readonly Permit[], readonly Permit[]>();

/** Behind NetworkPolicies in audit mode, a tier still denies, and what it accepts is logged as their denial. */
export function denialsOf(tier: readonly Permit[]): readonly Permit[] {
  const found =
    denials.get(tier) ?? tier.map((rule): Permit => (rule.action === "Accept" ? { ...rule, action: "Pass" } : rule));
  denials.set(tier, found);
  return found;
}

export class ClusterTiers {
  readonly #directory: Directory;
  readonly #entries = new Map<string, Entry>();
  readonly #nodes = new Map<string, LabelledNode>();
  /** By the direction and the policies that they are made of, so that pods share them. */
  readonly #shared = new Map<string, Tiers>();
  #tunnels = new TunnelAddresses([]);

  constructor(directory: Directory) {
    this.#directory = directory;
  }

  get policies(): ClusterPolicy[] {
    return Array.from(this.#entries.values(), ({ policy }) => policy);
  }

  /** Returns the policy that goes by this name among a group's users, if one does. */
  policyOf(user: string): ClusterPolicy | undefined {
    return this.#entries.get(user)?.policy;
  }

  set(name: string, policy: ClusterPolicy | undefined): void {
    this.invalidate(userName(name));
    if (policy) this.#entries.set(userName(name), { name, policy, groups: new Set(), permits: new Map() });
    else this.#entries.delete(userName(name));
  }

  /** Has a policy's rules worked out again when they are next needed. */
  invalidate(user: string): void {
    const entry = this.#entries.get(user);
    for (const group of entry?.groups ?? []) group.users.delete(user);
    entry?.groups.clear();
    entry?.permits.clear();
    this.#shared.clear();
  }

  setLabelledNode(name: string, node: LabelledNode | undefined): void {
    if (node) this.#nodes.set(name, node);
    else this.#nodes.delete(name);
  }

  setNodes(nodes: readonly ClusterNode[]): void {
    this.#tunnels = new TunnelAddresses(nodes);
  }

  /** Returns the policies whose peers may follow the nodes, by their names as users. */
  get followingNodes(): string[] {
    const follows = ({ peers = [] }: ClusterRule): boolean => peers.some((peer) => "nodes" in peer || "cidr" in peer);
    return [...this.#entries].flatMap(([user, { policy }]) => (policy.egress.some(follows) ? user : []));
  }

  /** Gives `undefined` if no policy has rules for this direction of the pod. */
  tiersFor(
    direction: Direction,
    isSubject: (policy: ClusterPolicy) => boolean,
    ownPorts: ClusterPod["ports"],
  ): Tiers | undefined {
    const entries = [...this.#entries.values()].filter(
      ({ policy }) => policy[direction].length > 0 && isSubject(policy),
    );
    if (entries.length === 0) return undefined;
    const namesOwnPort =
      direction === "ingress" && entries.some(({ policy }) => policy.ingress.some(({ ports }) => ports?.some(isNamed)));
    const variant = JSON.stringify([direction, namesOwnPort && ownPorts]);
    const key = `${variant} ${entries
      .sort(byPrecedence)
      .map(({ name }) => name)
      .join()}`;
    const known = this.#shared.get(key);
    if (known) return known;
    const rulesOf = (tier: ClusterPolicy["tier"]): Permit[] =>
      entries.flatMap((entry) =>
        entry.policy.tier === tier ? this.#permitsOf(entry, direction, variant, ownPorts) : [],
      );
    const [admin, baseline] = [rulesOf("Admin"), rulesOf("Baseline")];
    const tiers = {
      admin,
      baseline,
      pairs: pairsOf(admin) + pairsOf(baseline),
      ownPorts: namesOwnPort ? JSON.stringify(ownPorts) : undefined,
    };
    this.#shared.set(key, tiers);
    return tiers;
  }

  #permitsOf(entry: Entry, direction: Direction, variant: string, ownPorts: ClusterPod["ports"]): readonly Permit[] {
    const resolver: Resolver = {
      namespace: "",
      ownPorts,
      group: (query) => {
        const group = this.#directory.group(query);
        group.users.add(userName(entry.name));
        entry.groups.add(group);
        return group;
      },
      prefixes: (peer) => ("nodes" in peer ? this.#addressesOf(peer.nodes) : this.#withTunnels(peer.cidr)),
    };
    const permits =
      entry.permits.get(variant) ??
      entry.policy[direction].flatMap(({ action, name, ...written }, rule) =>
        partsOf(written, direction, resolver).map((part) => ({ policy: entry.name, rule, action, name, ...part })),
      );
    entry.permits.set(variant, permits);
    return permits;
  }

  #addressesOf(selector: Selector): string[] {
    return covering(
      [...this.#nodes.values()].flatMap(({ labels, addresses }) => (selects(selector, labels) ? addresses : [])),
    );
  }

  /** A pod could otherwise reach a node that it is denied at that node's tunnel address. */
  #withTunnels(cidr: string): string[] {
    const tunnels = this.#tunnels.of([cidr]);
    return tunnels.length > 0 ? merged([cidr, ...tunnels]) : [cidr];
  }
}
