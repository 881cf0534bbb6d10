/** Lets a pod reach the addresses that DNS gives it for the names in its rules, before the pod hears of them. */

import type { Dataplane } from "../dataplane/contract/lifecycle.ts";
import type { AnswerGate } from "../flow/answers.ts";
import { Host } from "../linux/host.ts";
import { hostPrefix } from "../model/address.ts";
import type { Flow } from "../model/flow.ts";
import { domainsOf, matchesDomain } from "../model/network-policy.ts";
import { NodeModel } from "../model/node.ts";
import { flowOf } from "../model/packet.ts";
import type { Pod } from "../model/pod.ts";
import { podKey } from "../model/pod.ts";
import { forEachInSlices } from "../model/slices.ts";
import { answerIn, MessageReader } from "../policy/names/messages.ts";
import { Resolutions } from "../policy/names/resolutions.ts";
import { RecordStore } from "../store/records.ts";

const RENEW_MS = 500;
/** The record is written this much later, so that no answer waits for it. */
const SAVE_MS = 200;
/** Missed answers, expiry, and the record of prolonged addresses are seen to at every so many renewals. */
const RENEWALS_A_SWEEP = 10;
/** So many of a pod's answers may wait for their rules. It asks again for those beyond. */
const MAX_WAITING = 256;
/** The Service of the cluster's DNS, as Kubernetes, its Helm chart and RKE2 name it. */
const DNS_SERVICES = ["kube-dns", "coredns", "rke2-coredns-rke2-coredns"].map((name) => `kube-system/${name}`);

export interface NameRulesParts {
  readonly model: NodeModel;
  readonly host: Host;
  readonly records: RecordStore;
  /** Runs `write` in the writer, and resolves once what it has changed is in force. */
  change(write: () => Promise<void>): Promise<void>;
}

interface Asker {
  readonly pod: Pod;
  readonly reader: MessageReader;
  domains: readonly string[];
  /** The answers that wait keep their order. */
  waiting: number;
  last: Promise<void>;
}

export class NameRules {
  /** This says why answers cannot be held, while they should be. */
  problem: string | undefined;
  readonly #parts: NameRulesParts;
  readonly #resolutions: Resolutions;
  /** The pods that have rules by name, by each of their addresses. */
  #askers = new Map<string, Asker>();
  #revision = -1;
  #open: { dataplane: Dataplane; gate: AnswerGate; timer: NodeJS.Timeout } | undefined;
  /** This is set while a change waits for its turn, so that further answers can join it. */
  #nextChange: Promise<void> | undefined;
  #saveTimer: NodeJS.Timeout | undefined;

  constructor(parts: NameRulesParts) {
    this.#parts = parts;
    this.#resolutions = new Resolutions(parts.model, parts.records);
    this.#resolutions.publish();
  }

  /** Call this before each pass. It takes answers from the dataplane while any pod has a rule by name. */
  async follow(dataplane: Dataplane): Promise<void> {
    this.#findAskers();
    if (this.#askers.size === 0 && this.#resolutions.expire()) {
      this.#resolutions.publish();
      this.#save();
    }
    if (this.#askers.size === 0 || this.#open?.dataplane !== dataplane) this.close();
    if (this.#askers.size === 0 || this.#open) return;
    try {
      const gate = await dataplane.holdAnswers((packet) => this.#take(packet));
      let renewals = 0;
      const timer = setInterval(() => {
        gate.renew();
        // The first sweep comes soon, for what the pods have been told while no agent ran.
        if (renewals++ % RENEWALS_A_SWEEP === 0) this.#sweep(gate).catch(() => {});
      }, RENEW_MS).unref();
      this.#open = { dataplane, gate, timer };
      gate.renew();
    } catch (error) {
      this.problem = `rules by DNS name allow nothing, since the pods' answers cannot be read: ${(error as Error).message}`;
    }
  }

  close(): void {
    if (this.#saveTimer) this.#save();
    clearInterval(this.#open?.timer);
    this.#open?.gate.close();
    this.#open = this.problem = undefined;
  }

  async #sweep(gate: AnswerGate): Promise<void> {
    let isChanged = this.#resolutions.expire();
    await forEachInSlices(await gate.missed().catch(() => []), (packet) => {
      const flow = flowOf(packet);
      const asker = flow && this.#askers.get(flow.destination);
      if (asker && this.#learn(asker, packet, flow)) isChanged = true;
    });
    if (isChanged) await this.#putInForce();
  }

  #findAskers(): void {
    const { isolations, pods } = this.#parts.model;
    if (isolations.revision === this.#revision) return;
    const before = this.#askers;
    this.#revision = isolations.revision;
    this.#askers = new Map();
    for (const pod of pods.values()) {
      const domains = domainsOf(isolations.get(podKey(pod)));
      const known = before.get(pod.addresses[0] ?? "");
      const asker =
        known?.pod === pod ? known : { pod, reader: new MessageReader(), domains, waiting: 0, last: Promise.resolve() };
      asker.domains = domains;
      for (const address of domains.length > 0 ? pod.addresses : []) this.#askers.set(address, asker);
    }
  }

  /** A node-local cache has a link-local address on the host. */
  #isBelieved(server: string): boolean {
    const { model, host } = this.#parts;
    const services = DNS_SERVICES.flatMap((name) => model.services.get(name) ?? []);
    return (
      services.some(({ clusterIPs }) => clusterIPs.includes(server)) ||
      services.some(({ ports }) => ports.some(({ backends }) => backends.some(({ address }) => address === server))) ||
      model.settings.kubernetes?.dnsServers?.includes(server) === true ||
      (server.startsWith("169.254.") && host.localPrefixes().includes(hostPrefix(server)))
    );
  }

  #take(packet: Buffer): void {
    const flow = flowOf(packet);
    // A pod whose rules have just gone may still have an answer on its way.
    const asker = flow && this.#askers.get(flow.destination);
    const pod =
      asker?.pod ??
      [...this.#parts.model.pods.values()].find(({ addresses }) => addresses.includes(flow?.destination ?? ""));
    if (!flow || !pod || (asker && asker.waiting >= MAX_WAITING)) return;
    const release = (): void => this.#open?.gate.release(packet, pod);
    const isNews = asker !== undefined && this.#learn(asker, packet, flow);
    if (!asker || (!isNews && asker.waiting === 0)) return release();
    asker.waiting++;
    asker.last = Promise.all([asker.last, isNews && this.#putInForce()])
      .then(release, () => {})
      .finally(() => asker.waiting--);
  }

  /** Says whether the packet gives the pod an address that it may not reach yet. */
  #learn({ pod, reader, domains }: Asker, packet: Buffer, flow: Flow): boolean {
    if (!this.#isBelieved(flow.source)) return false;
    const answers = reader.read(packet, flow).flatMap((message) => answerIn(message) ?? []);
    const allowed = answers.filter(({ name }) => domains.some((pattern) => matchesDomain(pattern, name)));
    return allowed.map((answer) => this.#resolutions.note(podKey(pod), answer)).includes(true);
  }

  #putInForce(): Promise<void> {
    this.#nextChange ??= this.#parts.change(async () => {
      this.#nextChange = undefined;
      this.#resolutions.publish();
      this.#saveTimer ??= setTimeout(() => this.#save(), SAVE_MS).unref();
    });
    return this.#nextChange;
  }

  #save(): void {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = undefined;
    this.#resolutions.save();
  }
}
