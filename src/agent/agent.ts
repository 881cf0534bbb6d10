/** The running node's event loop: it turns every event into a job for the one writer. */

import type { RunningNetworks } from "../cni/interfaces.ts";
import { Interfaces } from "../cni/interfaces.ts";
import type { CniKeeper } from "../cni/keeper.ts";
import { type PodNetwork, Pods } from "../cni/pods.ts";
import type { Dataplane, Providers } from "../dataplane/contract/lifecycle.ts";
import { DataplaneLost, Stopping } from "../dataplane/errors.ts";
import { runHook } from "../dataplane/hooks.ts";
import { type State, Supervisor } from "../dataplane/supervisor.ts";
import { DataplaneSync, failureOfPod } from "../dataplane/sync.ts";
import type { Host } from "../linux/host.ts";
import { messagesOf } from "../model/findings.ts";
import type { Log } from "../model/log.ts";
import type { NodeModel } from "../model/node.ts";
import { OWNERS } from "../model/owners.ts";
import { podKey } from "../model/pod.ts";
import { networkMtu } from "../network/resources.ts";
import type { NodeKey } from "../peer/key.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import type { PodStore } from "../pod/store.ts";
import type { IsolationKeeper } from "../policy/keeper.ts";
import { type Outcome, StepFailed } from "../reconcile/outcome.ts";
import type { Scope } from "../reconcile/pass.ts";
import { Writer } from "../reconcile/writer.ts";
import { HealthChecks } from "../service/health-checks.ts";
import { RecordStore } from "../store/records.ts";
import { Announcer } from "./announcer.ts";
import { FlowHistory } from "./flow-history.ts";
import { outagesOf } from "./health.ts";
import { Metrics } from "./metrics.ts";
import { NameRules } from "./name-rules.ts";
import { Naming } from "./naming.ts";
import { ResyncTimer } from "./resync-timer.ts";
import { Shortages } from "./shortages.ts";
import type { AgentView, ClusterStanding } from "./view.ts";
import { Watchers } from "./watchers.ts";

export interface AgentParts {
  readonly model: NodeModel;
  readonly store: PodStore;
  readonly interfaceStore: InterfaceStore;
  readonly records: RecordStore;
  /** This is called before each pass. */
  recordFormerRanges(): void;
  readonly isolation: IsolationKeeper;
  readonly host: Host;
  readonly key: NodeKey;
  readonly providers: Providers;
  readonly log: Log;
  /** Returns what neither dataplane could work with on this host. */
  preflight(): Promise<readonly string[]>;
  /** This is called each time that a dataplane has become ready. */
  onReady(): void;
  /** This is called when the host's own packets have begun to take another way. */
  onNewPath(): void;
  readonly cni: CniKeeper;
  /** This is absent outside Kubernetes. */
  readonly cluster: ClusterStanding | undefined;
}

/** A job that ends for one of these reasons has nothing to add to what the supervisor logs. */
const isInterruption = (error: unknown): boolean => error instanceof DataplaneLost || error instanceof Stopping;

export class Agent implements AgentView {
  readonly model: NodeModel;
  readonly host: Host;
  readonly key: NodeKey;
  readonly writer: Writer;
  readonly supervisor: Supervisor;
  readonly pods: Pods;
  readonly interfaces: Interfaces;
  readonly watchers: Watchers;
  readonly history: FlowHistory;
  readonly nameRules: NameRules;
  readonly isolation: IsolationKeeper;
  readonly cni: CniKeeper;
  readonly records: AgentParts["records"];
  readonly cluster: ClusterStanding | undefined;
  readonly metrics = new Metrics();
  readonly shortages = new Shortages();
  readonly healthChecks: HealthChecks = new HealthChecks((service) => ({
    backends: this.sync?.builder.readyHere(service) ?? 0,
    isReady: this.isServing && this.sync?.nodeProblems.length === 0,
  }));
  readonly announcer: Announcer = new Announcer(() => ({
    table: this.model.settings.announce?.table,
    // A node that has lost the API server still serves. Otherwise an outage of that would withdraw every address.
    servable: () => (this.isServing && outagesOf(this).length === 0 ? this.sync?.builder.servable : undefined),
  }));
  refusedReload: AgentView["refusedReload"];
  hasBeenReady = false;
  readonly #parts: AgentParts;
  readonly #resyncTimer = new ResyncTimer((scope) => this.writer.mark(this.#jobs[scope]));
  /** The writer runs a job once however often it is marked, so each scope has one. */
  readonly #jobs: Readonly<Record<Scope, () => Promise<unknown>>> = {
    changes: () => this.#pass("changes"),
    retries: () => this.#pass("retries"),
    resync: () => this.#resync("resync"),
    full: () => this.#resync("full"),
  };
  #sync: DataplaneSync | undefined;
  /** The sync whose dataplane has caught up with the host, and has had the operator's hook run for it. */
  #serving: DataplaneSync | undefined;
  #retryTimer: NodeJS.Timeout | undefined;

  constructor(parts: AgentParts) {
    const { model, store, host, providers, log } = parts;
    const writer = new Writer((error) => isInterruption(error) || log.error(error.message));
    this.model = model;
    this.host = host;
    this.writer = writer;
    this.#parts = parts;
    this.cni = parts.cni;
    this.records = parts.records;
    this.key = parts.key;
    this.isolation = parts.isolation;
    this.cluster = parts.cluster;
    const naming = new Naming(model, parts.isolation);
    this.history = new FlowHistory(naming);
    this.nameRules = new NameRules({ model, host, records: parts.records, change: (write) => this.change(write) });
    this.watchers = new Watchers(
      (drop) => naming.describe(drop, this.sync?.builder.site.policy),
      () => this.supervisor.dataplane,
    );
    this.pods = new Pods({
      model,
      store,
      writer,
      log,
      network: () => this.#podNetwork(),
      blockers: () => messagesOf(outagesOf(this), "outage"),
      lookUp: async (workload) => (await this.cluster?.lookUpPod(workload)) ?? {},
      chained: () => this.cni.chained,
      unknownPolicy: (workload) => this.isolation.unknownPolicy(workload, this.cluster?.contact.failure !== undefined),
    });
    this.interfaces = new Interfaces({
      model,
      store: parts.interfaceStore,
      writer,
      log,
      networks: () => this.#networks(),
      blockers: () => messagesOf(outagesOf(this), "outage"),
    });
    this.supervisor = new Supervisor({
      providers,
      writer,
      log,
      node: () => model.view,
      preflight: () => parts.preflight(),
      runHook: (name, signal) => runHook(name, model.settings, log, signal),
      firstPass: (dataplane, signal) => this.#firstPass(dataplane, signal),
      stale: () => this.#resyncTimer.requestFullPass(),
      changed: (state) => this.#stateChanged(state),
    });
  }

  get sync(): DataplaneSync | undefined {
    return this.supervisor.dataplane && this.#sync;
  }

  get isServing(): boolean {
    return this.sync !== undefined && this.sync === this.#serving;
  }

  /** Makes a full pass now. Rejects if no dataplane runs. */
  async resync(): Promise<void> {
    if (!this.sync) throw new Error(this.supervisor.waitsFor ?? "the dataplane is not running");
    await this.writer.run(this.#jobs.full);
  }

  /** Runs the node until it is asked to stop. Rejects if it could not go on. */
  async run(): Promise<void> {
    const { store, host, log } = this.#parts;
    for (const message of [...store.damaged, ...this.#parts.interfaceStore.damaged])
      log.error(`${message}. That pod must be created again.`);
    host.watch(() => this.writer.mark(this.#jobs.changes));
    this.supervisor.start();
    this.announcer.start();
    await this.supervisor.done.finally(() => {
      this.announcer.close();
      host.close();
      this.healthChecks.update(new Map());
    });
  }

  /** Lets `write` change the model when it is its turn, and applies what it changed if a dataplane runs. */
  change(write: () => Promise<void>): Promise<void> {
    return this.writer.run(() => this.#change(write));
  }

  /** Returns what to call whenever `write` has something for the model. Calls that pile up lead to one job. */
  follow(write: () => Promise<void>): () => void {
    const job = (): Promise<void> => this.#change(write);
    return () => this.writer.mark(job);
  }

  async #change(write: () => Promise<void>): Promise<void> {
    await write();
    // The model has the change now. What goes wrong in applying it is no refusal of it, and a later pass retries that.
    await this.#pass("changes").catch((error: Error) => isInterruption(error) || this.#parts.log.error(error.message));
  }

  #podNetwork(): PodNetwork | undefined {
    const { sync } = this;
    if (!sync) return undefined;
    return {
      podMtu: sync.builder.podMtu,
      noMemif: this.supervisor.dataplane?.whyNot("memif"),
      hostPortProblem: (pod) => sync.builder.hostPortProblem(pod),
      check: (pod) => this.supervisor.whileRunning(() => sync.reconciler.check(OWNERS.pod(podKey(pod)))),
      apply: async (added) => {
        const outcome = await this.#pass("changes");
        const failure = added && failureOfPod(outcome, added, this.model.isolations.get(podKey(added)) !== undefined);
        if (failure) throw new StepFailed(failure);
      },
    };
  }

  #networks(): RunningNetworks | undefined {
    const { sync } = this;
    if (!sync) return undefined;
    return {
      noMemif: this.supervisor.dataplane?.whyNot("memif"),
      mtuOf: (network) => networkMtu(sync.builder.networkSite, network),
      check: (each) => this.supervisor.whileRunning(() => sync.reconciler.check(OWNERS.interface(podKey(each)))),
      apply: async (added) => {
        const { stopped } = await this.#pass("changes");
        const failure = added && (stopped.get(OWNERS.interface(podKey(added))) ?? stopped.get("networks"));
        if (failure) throw new StepFailed(failure);
      },
    };
  }

  async #firstPass(dataplane: Dataplane, signal: AbortSignal): Promise<void> {
    const { model, host, log } = this.#parts;
    const sync = new DataplaneSync(dataplane, { model, host, log, stale: () => this.#resyncTimer.requestFullPass() });
    this.#sync = sync;
    await this.pods.forgetVanished();
    await this.interfaces.forgetVanished();
    await this.isolation.update();
    await this.#measure("full", () => sync.firstPass(signal));
  }

  #stateChanged(state: State): void {
    this.#resyncTimer.stop();
    clearTimeout(this.#retryTimer);
    this.shortages.watch(state === "running" ? this.supervisor.dataplane : undefined, () => this.model.pods.values());
    const [{ dataplane }, { sync }] = [this.supervisor, this];
    this.history.watch(dataplane && sync && { flows: dataplane.flows, builder: sync.builder });
    this.nameRules.close();
    if (state === "running") this.writer.mark(() => this.#catchUp());
    else this.#sync = this.#serving = undefined;
    if (state === "released" || this.supervisor.losses > 0) this.announcer.takeOver();
    if (state === "running" || state === "released") this.#parts.onNewPath();
  }

  /** The first pass was built from the NIC, and the tap may already differ. */
  async #catchUp(): Promise<void> {
    const { sync } = this;
    this.#resyncTimer.schedule(sync?.reconciler.desired.size ?? 0);
    await this.#change(async () => {});
    // The hook runs beside the writer, so that a slow one holds up nothing but readiness.
    void this.supervisor.runReadyHook().then(() => {
      if (!sync || sync !== this.sync) return;
      this.#serving = sync;
      this.hasBeenReady = true;
      this.announcer.takeOver();
      this.#parts.onReady();
    });
  }

  async #resync(scope: Scope): Promise<void> {
    const start = performance.now();
    if (!this.sync) return;
    try {
      await this.pods.forgetVanished();
      await this.interfaces.forgetVanished();
      await this.#pass(scope);
    } finally {
      if (scope === "full") this.#resyncTimer.noteFullPass(performance.now() - start);
      if (this.sync) this.#resyncTimer.schedule(this.sync.reconciler.desired.size);
    }
  }

  #pass(scope: Scope): Promise<Outcome> {
    return this.supervisor.whileRunning(async (signal) => {
      const sync = this.#sync as DataplaneSync;
      await this.isolation.update();
      this.#parts.recordFormerRanges();
      this.pods.reconsider();
      await this.nameRules.follow(this.supervisor.dataplane as Dataplane);
      const outcome = await this.#measure(scope, () => sync.pass(scope, signal));
      if (!signal.aborted) this.healthChecks.update(sync.builder.healthPorts, scope !== "changes");
      if (!signal.aborted) this.announcer.update(scope === "full" || scope === "resync");
      const { nextRetryAt } = sync.reconciler;
      clearTimeout(this.#retryTimer);
      // A timer may fire a millisecond early, and would then find no retry due.
      if (nextRetryAt !== undefined && !signal.aborted)
        this.#retryTimer = setTimeout(
          () => this.writer.mark(this.#jobs.retries),
          Math.max(0, nextRetryAt - performance.now()) + 2,
        );
      return outcome;
    });
  }

  async #measure(scope: Scope, pass: () => Promise<Outcome>): Promise<Outcome> {
    const start = performance.now();
    const outcome = await pass();
    this.metrics.notePass(scope === "resync" || scope === "full", (performance.now() - start) / 1000, outcome);
    return outcome;
  }
}
