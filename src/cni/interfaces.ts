/** What the agent does for the CNI plugin about further networks. It writes the model's interfaces, and knows no dataplane. */

import { randomBytes } from "node:crypto";
import { removeInterfaceDevice } from "../linux/pod/interface-link.ts";
import { addressOf, macFromBytes } from "../model/address.ts";
import type { Log } from "../model/log.ts";
import type { Network, PodInterface } from "../model/network.ts";
import { interfaceName, MAX_INTERFACES_OF_NODE, MAX_INTERFACES_OF_POD, refusalOf } from "../model/network.ts";
import { NodeModel } from "../model/node.ts";
import { podKey } from "../model/pod.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import { Writer } from "../reconcile/writer.ts";
import { vetNamespace } from "./environment.ts";
import { CniError, CODE } from "./error.ts";

/** What is asked of the running dataplane. */
export interface RunningNetworks {
  readonly noMemif: string | undefined;
  mtuOf(network: Network): number;
  /** Applies what has changed in the model. Given an interface, it rejects unless that one works. */
  apply(added?: PodInterface): Promise<void>;
  /** Names those of the interface's objects that are missing or differ. */
  check(each: PodInterface): Promise<string[]>;
}

export interface InterfacesParts {
  readonly model: NodeModel;
  readonly store: InterfaceStore;
  readonly writer: Writer;
  readonly log: Log;
  /** Returns `undefined` while no dataplane runs. */
  networks(): RunningNetworks | undefined;
  blockers(): readonly string[];
}

export type InterfaceRequest = Omit<PodInterface, "slot" | "place" | "netnsCookie" | "mac" | "addresses" | "routes"> & {
  readonly mac: string | undefined;
};

export type Addressing = Pick<PodInterface, "addresses" | "routes">;

export interface Joined {
  readonly added: PodInterface;
  readonly mtu: number;
}

type Key = Pick<PodInterface, "containerId" | "ifName">;

export class Interfaces {
  readonly #parts: InterfacesParts;

  constructor(parts: InterfacesParts) {
    this.#parts = parts;
  }

  /** Without `addressing` this only checks the request, and gives `undefined` unless the interface is there already. */
  add(request: InterfaceRequest, addressing: Addressing | undefined): Promise<Joined | undefined> {
    const { model, store, writer, log } = this.#parts;
    return writer.run(async () => {
      const networks = this.#running();
      const refusal = refusalOf(request, model.settings);
      if (refusal) throw new CniError(CODE.CONFIG, refusal);
      const network = model.settings.networks.find(({ name }) => name === request.network) as Network;
      const mtu = networks.mtuOf(network);
      const known = model.interfaces.get(podKey(request));
      // A runtime whose first call got no answer may ask again.
      if (known?.netns === request.netns && known.network === request.network) {
        await networks.apply(known);
        return { added: known, mtu };
      }
      this.#requireRoom(request, networks);
      const netnsCookie = vetNamespace(request);
      if (!addressing) return undefined;
      if (!network.routers) this.#requireUnclaimed(network, addressing);
      const mac = request.mac ?? macFromBytes(Buffer.concat([Buffer.of(2), randomBytes(5)]));
      const added = store.add({ ...request, ...addressing, netnsCookie, mac });
      await networks.apply(added).catch(async (error: unknown) => {
        await this.#remove([added]);
        throw error;
      });
      log.info(`interface ${interfaceName(added)} added to the network ${added.network}`);
      return { added, mtu };
    });
  }

  /** Succeeds for an interface that is unknown. */
  remove(key: Key): Promise<void> {
    return this.#removeWhere((each) => podKey(each) === podKey(key));
  }

  /** Removes every other interface that was added by this CNI config. */
  keepOnly(config: string, valid: readonly Key[]): Promise<void> {
    const keys = new Set(valid.map(podKey));
    return this.#removeWhere((each) => each.config === config && !keys.has(podKey(each)));
  }

  /** Throws unless the interface is as `add` left it. */
  check(key: Key): Promise<PodInterface> {
    const { model, writer } = this.#parts;
    return writer.run(async () => {
      const [networks, each] = [this.#running(), model.interfaces.get(podKey(key))];
      if (!each) throw new CniError(CODE.UNKNOWN, `${podKey(key)} is not attached`);
      const wrong = [refusalOf(each, model.settings) ?? [], await networks.check(each)].flat();
      if (wrong.length > 0) throw new Error(`missing or changed: ${wrong.join(", ")}`);
      return each;
    });
  }

  /** Says why no interface could be added to a network now. */
  unavailable(network: string): string | undefined {
    const { networks } = this.#parts.model.settings;
    const lack = networks.some(({ name }) => name === network)
      ? undefined
      : `the config's networks have no ${JSON.stringify(network)}`;
    return this.#parts.blockers().join(" ") || lack;
  }

  /** A pod whose namespace has gone may never get its DEL. Call this from within the writer. */
  async forgetVanished(): Promise<void> {
    const { store } = this.#parts;
    for (const each of await store.vanished()) store.remove(each);
  }

  #running(): RunningNetworks {
    const networks = this.#parts.networks();
    if (!networks) throw new CniError(CODE.LATER, this.#parts.blockers().join(" "));
    return networks;
  }

  #requireRoom(request: InterfaceRequest, { noMemif }: RunningNetworks): void {
    const { interfaces, pods } = this.#parts.model;
    const others = [...interfaces.values()];
    const twin = others.find(({ network, mac }) => network === request.network && mac === request.mac);
    if (interfaces.get(podKey(request)) || pods.get(podKey(request)))
      throw new CniError(CODE.ENVIRONMENT, `CNI_IFNAME: ${podKey(request)} is already attached`);
    if (request.isMemif && noMemif) throw new CniError(CODE.CONFIG, `it asks for a memif, but ${noMemif}`);
    if (twin) throw new CniError(CODE.CONFIG, `the MAC ${twin.mac} is already used by ${interfaceName(twin)}`);
    if (others.filter(({ containerId }) => containerId === request.containerId).length >= MAX_INTERFACES_OF_POD)
      throw new CniError(CODE.CONFIG, `a pod has at most ${MAX_INTERFACES_OF_POD} interfaces on further networks`);
    if (others.length >= MAX_INTERFACES_OF_NODE)
      throw new CniError(CODE.LATER, `a node has at most ${MAX_INTERFACES_OF_NODE} interfaces on further networks`);
  }

  #requireUnclaimed({ name }: Network, { addresses }: Addressing): void {
    const wanted = new Set(addresses.map(({ prefix }) => addressOf(prefix)));
    for (const other of this.#parts.model.interfaces.values()) {
      const twin = other.network === name && other.addresses.find(({ prefix }) => wanted.has(addressOf(prefix)));
      if (twin) throw new CniError(CODE.CONFIG, `${addressOf(twin.prefix)} is already used by ${interfaceName(other)}`);
    }
  }

  #removeWhere(matches: (each: PodInterface) => boolean): Promise<void> {
    const { model, writer } = this.#parts;
    return writer.run(() => this.#remove([...model.interfaces.values()].filter(matches)));
  }

  /** The records go last, so that an agent that is killed meanwhile still knows them when the DEL is repeated. */
  async #remove(all: readonly PodInterface[]): Promise<void> {
    const { model, store, log } = this.#parts;
    if (all.length === 0) return;
    for (const each of all) model.interfaces.set(podKey(each), undefined);
    await this.#parts
      .networks()
      ?.apply()
      .catch((error: Error) => log.warn(error.message));
    for (const each of all) {
      removeInterfaceDevice(each);
      store.remove(each);
      log.info(`interface ${interfaceName(each)} removed`);
    }
  }
}
