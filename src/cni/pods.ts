/** What the agent does for the CNI plugin. */

import type { Log } from "../agent/log.ts";
import { type DesiredStateBuilder, podOwner } from "../dataplane/desired-state-builder.ts";
import { findLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { inPod, openNamespace, readPodLink, removePodDevice } from "../linux/pod-link.ts";
import { type Pod, podKey } from "../model/pod.ts";
import type { Config } from "../model/settings.ts";
import type { PodStore } from "../pod/store.ts";
import { describeFailure, type Outcome } from "../reconcile/reconciler.ts";
import type { Writer } from "../reconcile/writer.ts";
import { type Attachment, CniError, CODE, type PodRequest, type PodService } from "./protocol.ts";

export interface PodHost {
  readonly config: Config;
  readonly store: PodStore;
  readonly writer: Writer;
  readonly log: Log;
  /** Absent while no dataplane runs. */
  readonly convergence: DesiredStateBuilder | undefined;
  /** Applies what intent has changed. */
  apply(): Promise<Outcome>;
}

/** Checks that the namespace can take the interface, and returns its cookie. */
function vet({ netns, ifName }: PodRequest): string {
  const namespace = openNamespace(netns);
  if (!namespace) throw new CniError(CODE.ENVIRONMENT, `CNI_NETNS: ${netns} is not a network namespace`);
  try {
    const { namespaceCookie } = namespace.netlink;
    if (namespaceCookie === Namespace.own.netlink.namespaceCookie) {
      throw new CniError(CODE.ENVIRONMENT, `CNI_NETNS: ${netns} is the host's own namespace`);
    }
    if (findLink(namespace.netlink, ifName))
      throw new CniError(CODE.ENVIRONMENT, `CNI_IFNAME: ${netns} already has ${ifName}`);
    return namespaceCookie;
  } finally {
    namespace.close();
  }
}

export class Pods implements PodService {
  readonly #host: PodHost;

  constructor(host: PodHost) {
    this.#host = host;
  }

  unavailable(): string | undefined {
    const { convergence, config } = this.#host;
    if (!convergence) return "the dataplane is not running";
    return config.self.podCidrs.length === 0 ? `node ${config.self.name} has no podCidrs in the config` : undefined;
  }

  add(request: PodRequest): Promise<{ pod: Pod; mtu: number; mac: string }> {
    return this.#host.writer.run(async () => {
      const convergence = this.#running();
      const known = this.#host.store.pods.get(podKey(request));
      // A runtime whose first call got no answer may ask again.
      if (known && (known.netns !== request.netns || !readPodLink(known)?.configured)) {
        if (known.netns !== request.netns && inPod(known, () => true)) {
          throw new CniError(CODE.ENVIRONMENT, `${podKey(request)} is already attached in ${known.netns}`);
        }
        await this.#remove([known]);
      }
      const pod = this.#host.store.pods.get(podKey(request)) ?? (await this.#attach(request, convergence));
      const mac = inPod(pod, ({ netlink }) => findLink(netlink, pod.ifName)?.mac) ?? "";
      return { pod, mtu: convergence.podMtu, mac };
    });
  }

  remove(attachment: Attachment): Promise<void> {
    return this.#removeWhere((pod) => podKey(pod) === podKey(attachment));
  }

  keepOnly(network: string, valid: Attachment[]): Promise<void> {
    const keys = new Set(valid.map(podKey));
    return this.#removeWhere((pod) => pod.network === network && !keys.has(podKey(pod)));
  }

  check(attachment: Attachment): Promise<Pod> {
    return this.#host.writer.run(async () => {
      const { reconciler } = this.#running();
      const pod = this.#host.store.pods.get(podKey(attachment));
      if (!pod) throw new CniError(CODE.UNKNOWN, `${podKey(attachment)} is not attached`);
      const wrong = (await reconciler.plan()).filter(({ owner }) => owner === podOwner(pod));
      if (wrong.length > 0)
        throw new Error(`missing or changed: ${wrong.map(({ kind, key }) => `${kind} ${key}`).join(", ")}`);
      return pod;
    });
  }

  /** For the writer to call. A pod whose namespace has gone may never get its DEL. */
  forgetVanished(): void {
    const { store, log } = this.#host;
    for (const pod of store.pods.values()) {
      if (inPod(pod, () => true)) continue;
      log.info(`pod ${podKey(pod)}: its namespace is gone`);
      store.remove(pod);
    }
  }

  #running(): DesiredStateBuilder {
    if (!this.#host.convergence) throw new CniError(CODE.LATER, "the dataplane is not running");
    return this.#host.convergence;
  }

  async #attach(request: PodRequest, convergence: DesiredStateBuilder): Promise<Pod> {
    const { config, store, log } = this.#host;
    const reason = this.unavailable();
    if (reason) throw new CniError(CODE.CONFIG, reason);
    if (store.pods.size >= config.maxPods)
      throw new CniError(CODE.LATER, `the node is full: maxPods is ${config.maxPods}`);
    const pod = store.add({ ...request, netnsCookie: vet(request) }, config.self.podCidrs);
    const clash = convergence.hostPortProblem(pod);
    if (clash) {
      store.remove(pod);
      throw new CniError(CODE.CONFIG, clash);
    }
    convergence.podAdded(pod);
    const { failures } = await this.#host.apply();
    // A kind that could not be read has not been changed either.
    const failure = failures.find(({ owner, key }) => owner === podOwner(pod) || key === undefined);
    if (failure) {
      await this.#remove([pod]);
      throw new Error(describeFailure(failure));
    }
    log.info(`pod ${podKey(pod)} added: ${pod.addresses.join(", ")}`);
    return pod;
  }

  #removeWhere(matches: (pod: Pod) => boolean): Promise<void> {
    return this.#host.writer.run(() => this.#remove([...this.#host.store.pods.values()].filter(matches)));
  }

  /** What the dataplane cannot remove now has no owner any more, and a later pass prunes it. */
  async #remove(pods: Pod[]): Promise<void> {
    const { convergence, store, log } = this.#host;
    for (const pod of pods) convergence?.podRemoved(pod);
    if (convergence && pods.length > 0) await this.#host.apply();
    for (const pod of pods) {
      removePodDevice(pod);
      store.remove(pod);
      log.info(`pod ${podKey(pod)} removed`);
    }
  }
}
