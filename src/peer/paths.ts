/** Keeps each peer as it was last compiled, and knows which of them a change to the host's routes bears on. */
import type { Host } from "../linux/host.ts";
import { ROUTE_TYPE } from "../linux/netlink/route.ts";
import {
  addressOf,
  contains,
  type Family,
  familyOf,
  isLinkLocal6,
  lengthOf,
  networkOf,
  toNumber,
} from "../model/address.ts";
import type { Tunnel } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import { holding } from "../model/prefixes.ts";
import { mapInSlices } from "../model/slices.ts";
import { type CompiledPeer, compilePeer, hasOtherExits, type PeerSite, type Reach } from "./compile.ts";
import { exitFor } from "./exit.ts";

/** Past so many changed routes it is cheaper to compile the peers again than to compare each route with each. */
const MANY_ROUTES = 64;
/** Past so many it is cheaper to ask Linux about every tunnel than to find those that the routes cover. */
const MANY_PREFIXES = 2000;

/** Returns the most specific of the host's routes that covers a whole prefix, unless that route leads nowhere. */
export function hostRouteTo(host: Host, prefix: string): Reach | undefined {
  for (let length = lengthOf(prefix); length >= 0; length--) {
    const [best] =
      host.routes.get(networkOf(`${addressOf(prefix)}/${length}`))?.toSorted((a, b) => a.metric - b.metric) ?? [];
    if (best)
      return best.type === ROUTE_TYPE.UNICAST && best.hops[0]
        ? { prefix: best.prefix, link: best.hops[0].link }
        : undefined;
  }
  return undefined;
}

/** `uplinks` are the indexes of the host's links. */
export function peerSite(node: NodeView, host: Host, uplinks: readonly number[], onlyByUplinks: boolean): PeerSite {
  const own = new Set(host.addresses.map(({ prefix }) => addressOf(prefix)));
  const addresses = node.settings.overlay.mode === "vxlan" ? [] : uplinks.flatMap((link) => host.addressesOf(link));
  return {
    node,
    subnets: addresses.flatMap(({ prefix, link }) => (isLinkLocal6(prefix) ? [] : { prefix: networkOf(prefix), link })),
    routeTo: (range) => hostRouteTo(host, range),
    // Linux refuses to look up a packet from an address that the host lacks.
    exitFor: ({ source = "", ...packet }) =>
      exitFor(host, { ...packet, source: own.has(source) ? source : undefined }, onlyByUplinks ? uplinks : undefined),
  };
}

export class PeerPaths {
  readonly #peers = new Map<string, CompiledPeer>();
  /** The peer of each range that is not tunnelled. */
  readonly #direct = new Map<string, string>();
  /** Those of these ranges that depend on a wider route, or lack one. */
  readonly #covered = new Set<string>();
  /** The far end of each peer's tunnel, parsed once. */
  readonly #remotes = new Map<CompiledPeer, readonly [Family, bigint]>();
  readonly #troubled = new Set<CompiledPeer>();

  get problems(): string[] {
    return [...this.#troubled].flatMap(({ problems }) => problems);
  }

  get warnings(): string[] {
    return [...this.#troubled].flatMap(({ warnings }) => warnings);
  }

  /** Those of the problems that end by themselves once a peer has started. */
  get awaitingKeys(): string[] {
    return [...this.#troubled].flatMap(({ problems, awaitsKey }) => (awaitsKey ? problems : []));
  }

  /** The ranges that are reached by a route of the host's to a wider prefix. */
  get reachedByWiderRoutes(): string[] {
    const isReached = (range: string): boolean =>
      this.#peers
        .get(this.#direct.get(range) ?? "")
        ?.routes.some(({ prefix, path }) => prefix === range && path === "direct") ?? false;
    return [...this.#covered].filter(isReached);
  }

  get(name: string): CompiledPeer | undefined {
    return this.#peers.get(name);
  }

  /** Compiles a peer or, given no tunnel, forgets it. */
  set(name: string, tunnel: Tunnel | undefined, uplinkMtu: number, site: PeerSite): CompiledPeer | undefined {
    this.#forget(name);
    if (!tunnel) return undefined;
    const peer = compilePeer(tunnel, uplinkMtu, site);
    this.#peers.set(name, peer);
    this.#remotes.set(peer, [familyOf(peer.remote), toNumber(peer.remote)]);
    if (peer.problems.length + peer.warnings.length > 0) this.#troubled.add(peer);
    for (const { prefix, path, nextHop, hostRoute } of peer.routes) {
      if (path === "vxlan" || path === "wireguard") continue;
      this.#direct.set(prefix, name);
      if (nextHop === undefined && hostRoute !== prefix) this.#covered.add(prefix);
    }
    return peer;
  }

  /**
   * Returns the peers whose paths may have changed with the host's routes to these prefixes. Besides, Linux is asked again
   * about the tunnels that are `doubted`: all, or those that it has refused.
   */
  async affectedBy(
    prefixes: ReadonlySet<string>,
    doubted: "all" | "refused" | "none",
    site: PeerSite,
  ): Promise<string[]> {
    const peers = doubted === "all" || prefixes.size > MANY_PREFIXES ? this.#peers.values() : this.#behind(prefixes);
    const candidates = new Set([...peers, ...(doubted === "none" ? [] : this.#troubled)]);
    const rerouted = await mapInSlices(candidates, (peer) => (hasOtherExits(peer, site) ? peer.name : undefined));
    return [...rerouted, ...this.#directlyAffectedBy(prefixes)];
  }

  #behind(prefixes: ReadonlySet<string>): CompiledPeer[] {
    if (prefixes.size === 0) return [];
    const isHeld = holding([...prefixes]);
    return [...this.#remotes].filter(([, remote]) => isHeld(...remote)).map(([peer]) => peer);
  }

  #directlyAffectedBy(prefixes: ReadonlySet<string>): string[] {
    if (this.#direct.size === 0 || prefixes.size === 0) return [];
    if (prefixes.size > MANY_ROUTES) return [...this.#direct.values()];
    const changed = [...prefixes];
    const covered = [...this.#covered].filter((range) => changed.some((prefix) => contains(prefix, range)));
    return [...changed, ...covered].flatMap((range) => this.#direct.get(range) ?? []);
  }

  #forget(name: string): void {
    const peer = this.#peers.get(name);
    if (!peer) return;
    this.#peers.delete(name);
    this.#remotes.delete(peer);
    this.#troubled.delete(peer);
    for (const { prefix } of peer.routes) {
      if (this.#direct.get(prefix) !== name) continue;
      this.#direct.delete(prefix);
      this.#covered.delete(prefix);
    }
  }
}
