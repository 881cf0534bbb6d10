/** What is known of the cluster, and the config that follows from it. */
import { isDeepStrictEqual } from "node:util";
import { within } from "../model/address.ts";
import { largestOverhead } from "../model/cluster.ts";
import { Peers } from "../model/peers.ts";
import type { Service } from "../model/service.ts";
import type { ClusterChange, Config } from "../model/settings.ts";
import { joinService, type KubeNode, type KubeService, type KubeSlice } from "./objects.ts";

interface Objects {
  nodes: KubeNode;
  services: KubeService;
  slices: KubeSlice;
}

export type Collection = keyof Objects;
export type Slim<Name extends Collection> = Objects[Name];
export type Stored = { readonly [Name in Collection]: readonly (readonly [string, Objects[Name]])[] };

const MAX_NOTICES = 20;
const POLICY_NOTICE = "Kubernetes NetworkPolicy objects are not enforced. Only the config's own policy is.";

export class ClusterState {
  readonly #self: string;
  readonly #objects: { readonly [Name in Collection]: Map<string, Objects[Name]> };
  readonly #slicesOf = new Map<string, Set<string>>();
  /** Changed in place: a copy for each change would cost what the cluster holds. */
  readonly #services = new Map<string, Service>();
  readonly #peers = new Peers();
  readonly #faults = new Map<string, string>();
  #changed = { peers: new Set<string>(), services: new Set<string>() };
  #ownNotices: readonly string[] = [];

  constructor(self: string, stored?: Stored) {
    this.#self = self;
    this.#objects = { nodes: new Map(), services: new Map(), slices: new Map() };
    for (const name of ["nodes", "services", "slices"] as const)
      for (const [key, value] of stored?.[name] ?? []) this.put(name, key, value);
  }

  get stored(): Stored {
    const { nodes, services, slices } = this.#objects;
    return { nodes: [...nodes], services: [...services], slices: [...slices] };
  }

  get annotations(): Readonly<Record<string, string>> {
    return this.#objects.nodes.get(this.#self)?.annotations ?? {};
  }

  /** Says whether anything changed. This node's own object is never forgotten: its pods still run. */
  put<Name extends Collection>(collection: Name, key: string, value: Objects[Name] | undefined): boolean {
    const objects = this.#objects[collection];
    const before = objects.get(key);
    if (isDeepStrictEqual(before, value) || (!value && collection === "nodes" && key === this.#self)) return false;
    if (value) objects.set(key, value);
    else objects.delete(key);
    if (collection !== "slices") this.#changed[collection === "nodes" ? "peers" : "services"].add(key);
    else this.#moveSlice(key, before as KubeSlice | undefined, value as KubeSlice | undefined);
    return true;
  }

  /** For a complete list only. */
  replace<Name extends Collection>(collection: Name, all: ReadonlyMap<string, Objects[Name]>): void {
    for (const key of this.#objects[collection].keys()) if (!all.has(key)) this.put(collection, key, undefined);
    for (const [key, value] of all) this.put(collection, key, value);
  }

  /** Lays the whole cluster over a config that was just read from the file. */
  over(config: Config): Config {
    this.#ownNotices = config.notices;
    for (const name of this.#objects.services.keys()) this.#changed.services.add(name);
    this.#changed.peers.add(this.#self);
    const { peers, services } = this.#changed;
    const [whole] = this.advance(config);
    // The caller may yet refuse that config, and go on with the one before.
    this.#changed = { peers, services };
    return whole;
  }

  /** Brings `config` up to date, and says what that changed. */
  advance(config: Config): [Config, ClusterChange] {
    const change = this.#changed;
    this.#changed = { peers: new Set(), services: new Set() };
    const inRange = within(config.serviceCidrs);
    for (const name of change.services) this.#join(name, inRange);
    const cluster = change.peers.size > 0 ? this.#nodes(config, change.peers) : {};
    const missing = this.#objects.nodes.has(this.#self) ? [] : [`Kubernetes has no Node named ${this.#self}.`];
    const notices = [...this.#ownNotices, POLICY_NOTICE, ...missing];
    for (const fault of this.#faults.values()) if (notices.push(fault) > MAX_NOTICES) break;
    return [{ ...config, ...cluster, services: this.#services, notices }, change];
  }

  #moveSlice(key: string, before: KubeSlice | undefined, after: KubeSlice | undefined): void {
    if (before && this.#slicesOf.get(before.service)?.delete(key) && this.#slicesOf.get(before.service)?.size === 0)
      this.#slicesOf.delete(before.service);
    if (after) this.#slicesOf.set(after.service, (this.#slicesOf.get(after.service) ?? new Set<string>()).add(key));
    for (const slice of [before, after]) if (slice) this.#changed.services.add(slice.service);
  }

  #join(name: string, inRange: (address: string) => boolean): void {
    const service = this.#objects.services.get(name);
    const outside = service?.clusterIPs.find((address) => !inRange(address));
    this.#faults.delete(name);
    if (outside) this.#faults.set(name, `service ${name} is not served: ${outside} is outside cluster.serviceCidrs.`);
    else if (service?.ports.some(({ protocol }) => protocol === 0))
      this.#faults.set(name, `service ${name}: SCTP is not served.`);
    if (!service || outside) return void this.#services.delete(name);
    const slices = [...(this.#slicesOf.get(name) ?? [])].flatMap((key) => this.#objects.slices.get(key) ?? []);
    this.#services.set(name, joinService(service, slices));
  }

  /** Adds to `changed` the peers that lose or gain an address to another. */
  #nodes(config: Config, changed: Set<string>): Partial<Config> {
    const { nodes } = this.#objects;
    const { name, addresses, podCidrs: own, mac } = nodes.get(this.#self) ?? config.self;
    const self = { name, addresses, podCidrs: own, mac };
    if (changed.has(name)) for (const each of nodes.keys()) changed.add(each);
    for (const rival of [...changed].flatMap((each) => this.#peers.set(self, each, nodes.get(each))))
      changed.add(rival);
    const { tunnels } = this.#peers;
    const podCidrs = config.kubernetes?.podCidrs ?? [...new Set([...nodes.values()].flatMap((node) => node.podCidrs))];
    return { self, tunnels, podCidrs, overhead: largestOverhead(self, tunnels) };
  }
}
