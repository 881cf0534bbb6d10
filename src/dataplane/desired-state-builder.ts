/** Keeps the desired state in step with the model and the host, at a cost that follows what has changed in them. */

import { isDeepStrictEqual } from "node:util";
import type { Host, HostChanges } from "../linux/host.ts";
import { addressOf, defaultPrefix, FAMILIES } from "../model/address.ts";
import { hostRouteMtu } from "../model/cluster.ts";
import { withResolutions } from "../model/network-policy.ts";
import { type NodeModel, type NodeView, unableToEncrypt } from "../model/node.ts";
import type { FrontendOwner, Owner } from "../model/owners.ts";
import { NODE_PARTS, OWNERS } from "../model/owners.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { type CompiledPolicy, PROTOCOLS } from "../model/policy.ts";
import type { Endpoint } from "../model/service.ts";
import { frontendKey } from "../model/service.ts";
import { tunnelPorts } from "../model/settings.ts";
import { forEachInSlices, mapInSlices } from "../model/slices.ts";
import { Table } from "../model/table.ts";
import type { NetworkSite } from "../network/resources.ts";
import { interfaceResources, networkPeerResources, networkResources } from "../network/resources.ts";
import { type PeerSite, refusedRanges } from "../peer/compile.ts";
import { PeerPaths, peerSite } from "../peer/paths.ts";
import { compilePod } from "../pod/compile.ts";
import { compilePolicy, isEnforced, peersOf } from "../policy/compile.ts";
import type { DesiredState } from "../reconcile/desired-state.ts";
import {
  type Compiled,
  claimsOf,
  compileHostPorts,
  compileService,
  type LocalAddresses,
  readyHere,
  servableAddresses,
  withoutServicesAsBackends,
} from "../service/compile.ts";
import { handoverResources } from "../service/handover.ts";
import { localAddresses } from "../service/local-addresses.ts";
import { frontendResources, frontendRow } from "../service/tables.ts";
import type { Dataplane } from "./contract/lifecycle.ts";
import type { ResourceBuilder } from "./contract/resources.ts";

/** A resource builder, and what it was made from. */
interface Inputs {
  /** The model's view, and the one that is carried out. They differ if the node cannot encrypt. */
  readonly wanted: NodeView;
  readonly node: NodeView;
  readonly policy: CompiledPolicy;
  /** All of the host's addresses. */
  readonly own: ReadonlySet<string>;
  readonly builder: ResourceBuilder;
  readonly podMtu: number;
  readonly local: LocalAddresses;
  readonly site: PeerSite;
}

/** Returns all that every pod, peer and service depends on. */
function commonBasis({ node, builder }: Inputs): unknown {
  return [node.settings, node.self, node.overhead, node.underlay, builder.basis];
}

/** Returns what the paths to peers depend on besides, apart from the host's routes. */
const pathBasis = ({ node, site, own }: Inputs): unknown => [
  node.self.addresses.filter((address) => own.has(address)),
  site.subnets,
  node.encryption?.duplicates,
  node.encryption?.voidClaims,
  node.encryption?.isImpossible,
];

/** Returns what NodePorts and host ports depend on besides. */
const portBasis = ({ local, builder }: Inputs): unknown => [local.addresses, local.caches, builder.uplinkIndexes];

/** Returns the keys that have changed or, if `all` must be built again, every key that is or was there. */
function keysOf<Row>(table: Omit<Table<Row>, "set">, all: boolean): ReadonlySet<string> {
  const changed = table.takeChanged();
  return all ? new Set([...changed, ...table.keys()]) : changed;
}

export class DesiredStateBuilder {
  /** This says why the resources cannot follow the host, as when an uplink is gone. The last ones then stay. */
  problem: string | undefined;
  /** This says why the node cannot encrypt, if it is asked to and cannot. */
  cannotEncrypt: string | undefined;
  /** The `healthCheckNodePort` of each service that has one. */
  readonly healthPorts = new Map<string, number>();
  /** The load balancer and external addresses of each service that this node can serve now. */
  readonly servable = new Table<readonly string[]>();
  /** What had to be left out of a service, by its name. */
  readonly serviceProblems = new Map<string, string>();
  readonly paths = new PeerPaths();
  readonly #dataplane: Dataplane;
  readonly #model: NodeModel;
  readonly #host: Host;
  readonly #desired: DesiredState;
  /** The addresses at which the outside is served, by owner. */
  readonly #exposed = new Map<Owner, string[]>();
  /** The ports that are taken on the node, by owner, and how that owner is named to people. */
  readonly #claims = new Map<Owner, { ports: string[]; holder: string }>();
  readonly #serviceNames = new Map<Owner, string>();
  #exposureChanged = false;
  /** The revision of the peers for which the config's policy was compiled. */
  #peersRevision = 0;
  #current: Inputs | undefined;

  constructor(dataplane: Dataplane, model: NodeModel, host: Host, desired: DesiredState) {
    this.#dataplane = dataplane;
    this.#model = model;
    this.#host = host;
    this.#desired = desired;
  }

  get podMtu(): number {
    return this.#inputs.podMtu;
  }

  get networkSite(): NetworkSite {
    const { node, builder } = this.#inputs;
    return { node, uplinkMtu: builder.uplinkMtu, ports: builder.networkPorts };
  }

  get policyProblem(): string | undefined {
    return this.#current?.policy.problem;
  }

  /** What the last update compiled everything against. */
  get site(): Pick<Inputs, "policy" | "own" | "local"> {
    return this.#inputs;
  }

  /**
   * Takes the model's changes and the host's. With `recheck` the node's own resources are built again in any case,
   * since some follow sysctls, which have no events. Returns the peers that were built.
   */
  async update(host: HostChanges, recheck: boolean): Promise<Iterable<string>> {
    const { pods, peers, services, isolations, resolutions } = this.#model;
    const before = this.#current;
    if (this.#nodeIsAffected(host) || recheck) this.#buildNode();
    const now = this.#inputs;
    const all = !before || (now !== before && !isDeepStrictEqual(commonBasis(before), commonBasis(now)));
    const moved =
      before && now !== before
        ? [...before.own, ...now.own].filter((address) => before.own.has(address) !== now.own.has(address))
        : [];
    this.#exposureChanged ||= all;
    const allPeers = all || (now !== before && !isDeepStrictEqual(pathBasis(before), pathBasis(now)));
    const rerouted = allPeers
      ? []
      : await this.paths.affectedBy(host.prefixes, this.#doubtedTunnels(host, recheck), now.site);
    const changedPeers = new Set([...keysOf(peers, allPeers), ...rerouted]);
    const allPorts = all || (now !== before && !isDeepStrictEqual(portBasis(before), portBasis(now)));
    await forEachInSlices(keysOf(services, allPorts), (name) => this.#buildService(name));
    await forEachInSlices(allPorts ? [] : await this.#servicesAt(moved), (name) => this.#buildService(name));
    await forEachInSlices(changedPeers, (name) => this.#buildPeer(name));
    if (now !== before || changedPeers.size > 0) this.#buildRefusals();
    const changedPods = new Set([...keysOf(pods, allPorts), ...isolations.takeChanged(), ...resolutions.takeChanged()]);
    await forEachInSlices(changedPods, (key) => this.#buildPod(key));
    await this.#buildNetworks(all, changedPeers.size > 0);
    await this.#dataplane.mirror.update(
      host.prefixes,
      () => Array.from(peers.values(), ({ remote }) => remote),
      (prefix, resources) => this.#desired.set(OWNERS.route(prefix), resources, true),
    );
    if (this.#exposureChanged)
      this.#desired.set(
        OWNERS.node("exposure"),
        now.builder.exposure([...new Set([...this.#exposed.values()].flat())]),
      );
    this.#exposureChanged = false;
    return changedPeers;
  }

  /** Says why a pod that is yet to be built cannot have its host ports, if it cannot. */
  hostPortProblem(pod: Pod): string | undefined {
    const { settings } = this.#model;
    if (!pod.hostPorts) return undefined;
    const tunnels = pod.hostPorts.find(
      ({ protocol, hostPort }) => protocol === PROTOCOLS.udp && tunnelPorts(settings).includes(hostPort),
    );
    if (tunnels) return `UDP port ${tunnels.hostPort} is the overlay's`;
    const wanted = new Set(claimsOf(compileHostPorts(pod, this.#inputs.local)));
    for (const [owner, { ports, holder }] of this.#claims) {
      const taken = ports.find((key) => wanted.has(key));
      if (taken && owner !== OWNERS.hostPorts(podKey(pod))) return `${taken} is already used by ${holder}`;
    }
    return undefined;
  }

  /** Returns the name of the service that has a frontend, if any does. */
  serviceAt(frontend: Endpoint & { protocol: number }): string | undefined {
    const { owner } = this.#desired.get(frontendRow.kind, frontendKey(frontend)) ?? {};
    return owner && this.#serviceNames.get(owner);
  }

  /** Returns the number of a service's ready backends on this node. */
  readyHere(name: string): number {
    const service = this.#model.services.get(name);
    return service && this.#current ? readyHere(service, this.#current.local) : 0;
  }

  get #inputs(): Inputs {
    if (!this.#current) throw new Error(this.problem ?? "the desired state has not been built");
    return this.#current;
  }

  /** A link that is no uplink matters only by an address at which the host can be reached. */
  #nodeIsAffected({ links, neighbours, policy, prefixes }: HostChanges): boolean {
    const policiesChanged = this.#model.policies.takeChanged().size > 0;
    const current = this.#current;
    if (!current || this.problem !== undefined || policiesChanged || neighbours || policy) return true;
    if (!isDeepStrictEqual(current.wanted, this.#model.view)) return true;
    if (isEnforced(current.policy) && this.#peersRevision !== this.#model.peers.revision) return true;
    if (FAMILIES.some((family) => prefixes.has(defaultPrefix(family)))) return true;
    if (links.some((link) => this.#dataplane.usesLink(link))) return true;
    return links.length > 0 && !isDeepStrictEqual(current.own, new Set(this.#host.localPrefixes().map(addressOf)));
  }

  /** Linux passes over the routes of a link that has no carrier, and has no event for them. */
  #doubtedTunnels({ links, policy }: HostChanges, recheck: boolean): "all" | "refused" | "none" {
    if (policy) return "all";
    if (!recheck && !links.some((link) => this.#dataplane.usesLink(link))) return "none";
    return this.#host.policy.rules.length > 0 ? "all" : "refused";
  }

  #buildNode(): void {
    const wanted = this.#model.view;
    this.cannotEncrypt = wanted.encryption && this.#dataplane.whyNot("wireguard");
    const node = this.cannotEncrypt ? unableToEncrypt(wanted) : wanted;
    const hostPrefixes = this.#host.localPrefixes();
    const policy = compilePolicy([...this.#model.policies.values()], node, hostPrefixes, peersOf(this.#model));
    this.#peersRevision = this.#model.peers.revision;
    let builder: ResourceBuilder;
    try {
      builder = this.#dataplane.observe(node, policy);
    } catch (error) {
      this.problem = (error as Error).message;
      return;
    }
    const own = new Set(hostPrefixes.map(addressOf));
    const local = localAddresses(node, this.#host, own, builder.addresses);
    this.problem = undefined;
    const site = peerSite(node, this.#host, builder.uplinkIndexes, builder.tunnelsNeedUplinks);
    this.#current = { wanted, node, policy, own, builder, local, site, podMtu: builder.uplinkMtu - node.overhead };
    const parts = builder.node();
    for (const part of NODE_PARTS) this.#desired.set(OWNERS.node(part), parts[part] ?? []);
    this.#desired.set("source check", builder.sourceCheck());
    this.#desired.set("extras", builder.extras());
  }

  /** Returns the services that have a backend at one of these addresses. */
  #servicesAt(addresses: readonly string[]): Promise<string[]> {
    const wanted = new Set(addresses);
    return mapInSlices(wanted.size > 0 ? this.#model.services.values() : [], ({ name, ports }) =>
      ports.some(({ backends }) => backends.some(({ address }) => wanted.has(address))) ? name : undefined,
    );
  }

  #buildService(name: string): void {
    const written = this.#model.services.get(name);
    const { service, problem } =
      (written && withoutServicesAsBackends(written, this.#model.settings.serviceCidrs)) ?? {};
    if (problem) this.serviceProblems.set(name, problem);
    else this.serviceProblems.delete(name);
    this.#setFrontends(
      OWNERS.service(name),
      `service ${name}`,
      service && compileService(service, this.#inputs.local),
      false,
    );
    if (service) this.#serviceNames.set(OWNERS.service(name), name);
    else this.#serviceNames.delete(OWNERS.service(name));
    this.servable.set(name, service && this.#model.settings.announce && servableAddresses(service, this.#inputs.local));
    if (service?.healthCheckNodePort) this.healthPorts.set(name, service.healthCheckNodePort);
    else this.healthPorts.delete(name);
  }

  #buildPeer(name: string): void {
    const { builder, site } = this.#inputs;
    const peer = this.paths.set(name, this.#model.peers.get(name), builder.uplinkMtu, site);
    this.#desired.set(OWNERS.peer(name), peer ? builder.peer(peer) : []);
  }

  #buildRefusals(): void {
    const { builder, node } = this.#inputs;
    const ranges = refusedRanges(node, [node.self, ...peersOf(this.#model)], this.paths.reachedByWiderRoutes);
    this.#desired.set(
      OWNERS.node("refusals"),
      ranges.flatMap((range) => builder.refusal(range)),
    );
  }

  async #buildNetworks(all: boolean, peersChanged: boolean): Promise<void> {
    const { interfaces, peers } = this.#model;
    const [site, changed] = [this.networkSite, keysOf(interfaces, all)];
    if (all || changed.size > 0) this.#desired.set("networks", networkResources(site, interfaces.values()));
    if (all || (peersChanged && site.node.settings.networks.length > 0)) {
      const compiled = [...peers.keys()].flatMap((name) => this.paths.get(name) ?? []);
      this.#desired.set("peers of networks", networkPeerResources(site, compiled));
    }
    await forEachInSlices(changed, (key) => {
      const each = interfaces.get(key);
      this.#desired.set(OWNERS.interface(key), each ? interfaceResources(site, each) : []);
    });
  }

  #buildPod(key: string): void {
    const { builder, podMtu, local, node } = this.#inputs;
    const pod = this.#model.pods.get(key);
    const isolation = withResolutions(this.#model.isolations.get(key), this.#model.resolutions.get(key));
    const compiled = pod && compilePod(pod, podMtu, isolation, node.settings.memif.namespaces);
    this.#desired.set(OWNERS.pod(key), compiled ? builder.pod(compiled) : []);
    // The claim is weak: a service that comes later and wants the same port gets it.
    this.#setFrontends(OWNERS.hostPorts(key), `pod ${key}`, pod && compileHostPorts(pod, local), true);
  }

  #setFrontends(owner: FrontendOwner, holder: string, compiled: Compiled | undefined, weak: boolean): void {
    const { builder, node } = this.#inputs;
    const site = { uplinks: builder.uplinkIndexes, mtu: hostRouteMtu(builder.uplinkMtu, node.overhead) };
    const { frontends = [], handovers = [] } = compiled ?? {};
    // These have an owner of their own, so that a kernel without nftables loses nothing else.
    this.#desired.set(OWNERS.handovers(owner), handoverResources(handovers, site), weak);
    this.#desired.set(owner, frontends.flatMap(frontendResources), weak);
    const claims = claimsOf({ frontends, handovers });
    if (claims.length > 0) this.#claims.set(owner, { ports: claims, holder });
    else this.#claims.delete(owner);
    // NodePorts and host ports are on addresses that the host has, and answers for by itself.
    const exposed = frontends.flatMap(({ address, external }) =>
      external && !this.#inputs.own.has(address) ? address : [],
    );
    this.#exposureChanged ||= !isDeepStrictEqual(exposed, this.#exposed.get(owner) ?? []);
    if (exposed.length > 0) this.#exposed.set(owner, exposed);
    else this.#exposed.delete(owner);
  }
}
