import type { Host } from "../linux/host.ts";
import type { Config } from "../model/config.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { Reconciler } from "../reconcile/reconciler.ts";
import type { Dataplane, Design } from "./dataplane.ts";

export const NODE = "node";
export const podOwner = (pod: Pod): string => `pod ${podKey(pod)}`;

/** Keeps a dataplane's intent in step with the config, the host and the pods. */
export class Convergence {
  readonly dataplane: Dataplane;
  readonly reconciler: Reconciler;
  readonly #host: Host;
  readonly #pods: ReadonlyMap<string, Pod>;
  #design: Design;

  /** `host` must have been read. */
  constructor(dataplane: Dataplane, config: Config, host: Host, pods: ReadonlyMap<string, Pod>) {
    this.dataplane = dataplane;
    this.reconciler = new Reconciler(dataplane.handlers);
    this.#host = host;
    this.#pods = pods;
    this.#design = this.redesign(config);
  }

  get podMtu(): number {
    return this.#design.podMtu;
  }

  redesign(config: Config): Design {
    const { intent } = this.reconciler;
    const design = this.dataplane.design(config, this.#host);
    this.#design = design;
    this.nodeChanged();
    const peers = new Set(config.tunnels.map(({ peer }) => peer.name));
    intent.retain("peer ", (name) => peers.has(name));
    intent.retain("pod ", (key) => this.#pods.has(key));
    intent.retain("route ", (prefix) => this.#host.routes.has(prefix));
    for (const tunnel of config.tunnels) intent.set(`peer ${tunnel.peer.name}`, design.peer(tunnel));
    for (const pod of this.#pods.values()) this.podAdded(pod);
    this.routesChanged(this.#host.routes.keys());
    return design;
  }

  nodeChanged(): void {
    this.reconciler.intent.set(NODE, this.#design.node());
    this.reconciler.intent.set("extras", this.#design.extras?.() ?? []);
  }

  routesChanged(prefixes: Iterable<string>): void {
    const design = this.#design;
    if (design.mirror)
      for (const prefix of prefixes) this.reconciler.intent.set(`route ${prefix}`, design.mirror(prefix), true);
  }

  podAdded(pod: Pod): void {
    this.reconciler.intent.set(podOwner(pod), this.#design.pod(pod));
  }

  podRemoved(pod: Pod): void {
    this.reconciler.intent.set(podOwner(pod), []);
  }
}
