/** Brings one open dataplane in line with the model and the host, a pass at a time. */

import type { Host } from "../linux/host.ts";
import type { Finding } from "../model/findings.ts";
import { findings, subjectAt } from "../model/findings.ts";
import type { Log } from "../model/log.ts";
import type { NodeModel } from "../model/node.ts";
import { isNodeOwner, OWNERS } from "../model/owners.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { PeerHello } from "../peer/hello.ts";
import { describeFailure, type Failure, type Outcome, type Step } from "../reconcile/outcome.ts";
import type { PassOptions } from "../reconcile/pass.ts";
import { Reconciler } from "../reconcile/reconciler.ts";
import type { Dataplane } from "./contract/lifecycle.ts";
import { DesiredStateBuilder } from "./desired-state-builder.ts";

const MAX_LOGGED = 20;

/** Whether a failure is of the node's own resources, or leaves it unknown how things stand. */
export const concernsNode = ({ owner, key }: Failure): boolean => isNodeOwner(owner) || key === undefined;

/** Returns the failure that keeps a pod from having all that it asked for. */
export function failureOfPod({ stopped }: Outcome, pod: Pod, isolated = false): Failure | undefined {
  const owners = [
    OWNERS.pod(podKey(pod)),
    ...(pod.hostPorts ? [OWNERS.hostPorts(podKey(pod))] : []),
    ...(pod.hostPorts || isolated ? [OWNERS.node("exposure")] : []),
  ];
  return owners.map((owner) => stopped.get(owner)).find(Boolean);
}

export interface SyncParts {
  readonly model: NodeModel;
  readonly host: Host;
  readonly log: Log;
  /** This is called when a link that the dataplane uses has changed, and may have taken routes of ours along. */
  stale(): void;
}

export class DataplaneSync {
  readonly reconciler: Reconciler;
  readonly builder: DesiredStateBuilder;
  /** Everything that fails, as of the last pass. */
  failures: readonly Failure[] = [];
  readonly #dataplane: Dataplane;
  readonly #parts: SyncParts;
  readonly #hello = new PeerHello();
  /** The peers that were programmed while the dataplane was starting, and could not be sent anything yet. */
  #firstPeers: Iterable<string> = [];
  #hostChanged = false;

  constructor(dataplane: Dataplane, parts: SyncParts) {
    this.reconciler = new Reconciler(dataplane);
    this.builder = new DesiredStateBuilder(dataplane, parts.model, parts.host, this.reconciler.desired);
    this.#dataplane = dataplane;
    this.#parts = parts;
  }

  /** What fails of the pods, peers and services. */
  get problems(): Finding[] {
    const { policyProblem, paths, serviceProblems } = this.builder;
    return [
      ...findings("policy-too-large", policyProblem),
      ...findings("resource-failed", this.failures.filter((each) => !concernsNode(each)).map(describeFailure)),
      ...findings("peer-unreachable", paths.awaitingKeys, { expected: true }),
      ...findings("peer-unreachable", paths.problems),
      ...[...serviceProblems].flatMap(([name, message]) =>
        findings("service-unserved", message, { subject: subjectAt("Service", name) }),
      ),
    ];
  }

  /** What fails of the node's own resources. */
  get nodeProblems(): string[] {
    return [this.builder.problem ?? [], this.failures.filter(concernsNode).map(describeFailure)].flat();
  }

  /** Rejects with `StepFailed` at the first failure of the node's own resources. */
  async firstPass(signal: AbortSignal): Promise<Outcome> {
    const { host } = this.#parts;
    const changes = await host.refresh(!host.isWatched);
    this.#firstPeers = await this.builder.update(changes, true);
    const outcome = await this.#reconcile({ scope: "full", fatal: concernsNode, signal });
    if (!(await this.#dataplane.mirror.finishFirstPass())) return outcome;
    // The host is as it was before the first lot, or will be once the next pass has read its events.
    const nothing = { links: [], neighbours: false, policy: false, prefixes: new Set<string>(), renewed: false };
    this.#firstPeers = [...this.#firstPeers, ...(await this.builder.update(nothing, false))];
    return this.#reconcile({ scope: "changes", fatal: concernsNode, signal });
  }

  async pass(scope: PassOptions["scope"], signal: AbortSignal): Promise<Outcome> {
    const { host, model } = this.#parts;
    const thorough = scope === "resync" || scope === "full";
    const changes = await host.refresh(thorough);
    const linkChanged = changes.links.some((link) => this.#dataplane.usesLink(link));
    this.#hostChanged ||=
      linkChanged || changes.neighbours || changes.policy || changes.renewed || changes.prefixes.size > 0;
    if (linkChanged && scope !== "full") this.#parts.stale();
    const peers = await this.builder.update(changes, thorough);
    const outcome = await this.#reconcile({ scope, signal });
    this.#hello.update(model, [...this.#firstPeers, ...peers], signal);
    this.#firstPeers = [];
    if (thorough && this.#hostChanged) this.#hostChanged = !this.#dataplane.mirror.hostChanged();
    return outcome;
  }

  async #reconcile(options: PassOptions): Promise<Outcome> {
    const { log } = this.#parts;
    const onStep = ({ action, kind, key }: Step): void => void log.debug(`${action} ${kind} ${key}`);
    const outcome = await this.reconciler.pass(log.level === "debug" ? { ...options, onStep } : options);
    for (const { action, kind, key } of outcome.repairs.slice(0, MAX_LOGGED))
      log.info(`repaired: ${action} ${kind} ${key}`);
    const known = new Set(outcome.attempted.length > 0 ? this.failures.map(describeFailure) : []);
    const fresh = outcome.attempted.map(describeFailure).filter((line) => !known.has(line));
    for (const line of fresh.slice(0, MAX_LOGGED)) log.warn(line);
    this.failures = outcome.failures;
    return outcome;
  }
}
