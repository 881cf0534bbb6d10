import { isDeepStrictEqual } from "node:util";
import type { Host } from "../linux/host.ts";
import { addressOf, within } from "../model/address.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { type Frontend, frontendKey, frontendsOf, hostPortFrontends, type LocalAddresses } from "../model/service.ts";
import { type ClusterChange, type Config, translates } from "../model/settings.ts";
import { Reconciler } from "../reconcile/reconciler.ts";
import type { Dataplane, ResourceBuilder } from "./contract.ts";

export const NODE = "node";
export const podOwner = (pod: Pod): string => `pod ${podKey(pod)}`;

/** Keeps a dataplane's intent in step with the config, the host and the pods. */
export class DesiredStateBuilder {
  readonly dataplane: Dataplane;
  readonly reconciler: Reconciler;
  readonly #host: Host;
  readonly #pods: ReadonlyMap<string, Pod>;
  /** What the node's own resources depend on, by owner. */
  readonly #exposed = new Map<string, Frontend[]>();
  #config: Config;
  #design: ResourceBuilder;
  /** All of the host that peers and services depend on. They are many, and are worked out again only if it changes. */
  #basis: unknown;
  #whereabouts: LocalAddresses = { addresses: [], locate: () => undefined };

  /** `host` must have been read. */
  constructor(dataplane: Dataplane, config: Config, host: Host, pods: ReadonlyMap<string, Pod>) {
    this.dataplane = dataplane;
    this.reconciler = new Reconciler(dataplane.handlers);
    this.#host = host;
    this.#pods = pods;
    this.#config = config;
    this.#design = this.redesign(config);
  }

  get podMtu(): number {
    return this.#design.podMtu;
  }

  redesign(config: Config): ResourceBuilder {
    const { intent } = this.reconciler;
    const design = this.dataplane.design(config, this.#host);
    const own = this.#host.localPrefixes().map(addressOf);
    const basis = [design.podMtu, design.addresses, own];
    const settled = config === this.#config && isDeepStrictEqual(basis, this.#basis);
    this.#config = config;
    this.#design = design;
    this.#basis = basis;
    if (!settled) this.#setCluster(new Set(own));
    intent.retain("pod ", (key) => this.#pods.has(key));
    intent.retain("ports ", (key) => this.#pods.has(key));
    intent.retain("route ", (prefix) => this.#host.routes.has(prefix));
    for (const owner of this.#exposed.keys()) if (!intent.has(owner)) this.#exposed.delete(owner);
    for (const pod of this.#pods.values()) this.#setHostPorts(pod, pod);
    this.nodeChanged();
    for (const pod of this.#pods.values()) intent.set(podOwner(pod), design.pod(pod));
    this.routesChanged(this.#host.routes.keys());
    return design;
  }

  /** Costs what the change does, where `redesign` costs what the node holds. */
  clusterChanged(config: Config, { peers, services }: ClusterChange): void {
    const shape = ({ tunnels, overhead, self, podCidrs }: Config): unknown => [
      tunnels.length > 0,
      overhead,
      self,
      podCidrs,
    ];
    if (!isDeepStrictEqual(shape(config), shape(this.#config))) return void this.redesign(config);
    this.#config = config;
    const tunnels = peers.size > 0 ? config.tunnels.filter(({ peer }) => peers.has(peer.name)) : [];
    const byName = new Map(tunnels.map((tunnel) => [tunnel.peer.name, this.#design.peer(tunnel)]));
    for (const name of peers) this.reconciler.intent.set(`peer ${name}`, byName.get(name) ?? []);
    if ([...services].filter((name) => this.#setService(name)).length > 0) this.nodeChanged();
  }

  nodeChanged(): void {
    this.reconciler.intent.set(NODE, this.#design.node([...this.#exposed.values()].flat()));
    this.reconciler.intent.set("extras", this.#design.extras?.() ?? []);
  }

  routesChanged(prefixes: Iterable<string>): void {
    const design = this.#design;
    if (design.mirror)
      for (const prefix of prefixes) this.reconciler.intent.set(`route ${prefix}`, design.mirror(prefix), true);
  }

  /** Why a pod that is yet to be added cannot have its host ports. */
  hostPortProblem(pod: Pod): string | undefined {
    if (!pod.hostPorts) return undefined;
    if (!translates(this.#config)) return "host ports need masquerade or cluster.serviceCidrs in the config";
    const wanted = new Set(hostPortFrontends(pod, this.#whereabouts).map(frontendKey));
    if (pod.hostPorts.some(({ protocol, hostPort }) => protocol === 17 && hostPort === this.#config.overlay.port))
      return `UDP port ${this.#config.overlay.port} is the overlay's`;
    for (const [owner, frontends] of this.#exposed) {
      const taken = frontends.map(frontendKey).find((key) => wanted.has(key));
      if (taken) return `${taken} is already used by ${owner.replace(/^ports/, "pod")}`;
    }
    return undefined;
  }

  podAdded(pod: Pod): void {
    this.reconciler.intent.set(podOwner(pod), this.#design.pod(pod));
    if (this.#setHostPorts(pod, pod)) this.nodeChanged();
  }

  podRemoved(pod: Pod): void {
    this.reconciler.intent.set(podOwner(pod), []);
    if (this.#setHostPorts(pod, undefined)) this.nodeChanged();
  }

  #setCluster(own: ReadonlySet<string>): void {
    const { intent } = this.reconciler;
    const { self, tunnels, services } = this.#config;
    const isPod = within(self.podCidrs);
    const peers = new Set(tunnels.map(({ peer }) => peer.name));
    this.#whereabouts = {
      addresses: this.#design.addresses,
      locate: (address) => (own.has(address) ? "host" : isPod(address) ? "pod" : undefined),
    };
    intent.retain("peer ", (name) => peers.has(name));
    intent.retain("service ", (name) => services.has(name));
    for (const name of services.keys()) this.#setService(name);
    for (const tunnel of tunnels) intent.set(`peer ${tunnel.peer.name}`, this.#design.peer(tunnel));
  }

  #setService(name: string): boolean {
    const service = this.#config.services.get(name);
    return this.#setFrontends(`service ${name}`, service ? frontendsOf(service, this.#whereabouts) : [], false);
  }

  /** A service that comes later and wants the same port gets it. */
  #setHostPorts(pod: Pod, wanted: Pod | undefined): boolean {
    return this.#setFrontends(`ports ${podKey(pod)}`, wanted ? hostPortFrontends(wanted, this.#whereabouts) : [], true);
  }

  /** Says whether the node's own resources may have changed. */
  #setFrontends(owner: string, frontends: readonly Frontend[], weak: boolean): boolean {
    const resources = frontends.flatMap((frontend) => this.#design.frontend(frontend));
    this.reconciler.intent.set(owner, resources, weak);
    const exposed = frontends
      .filter(({ external, backends }) => external || backends.some(({ here }) => here))
      .map((frontend) => ({ ...frontend, backends: frontend.backends.filter(({ here }) => here) }));
    const changed = !isDeepStrictEqual(exposed, this.#exposed.get(owner) ?? []);
    if (exposed.length > 0) this.#exposed.set(owner, exposed);
    else this.#exposed.delete(owner);
    return changed;
  }
}
