/** Puts the agent together from its parts, and answers for the node from before there is one until it has stopped. */

import { CniKeeper } from "../cni/keeper.ts";
import { refusingPods } from "../cni/protocol.ts";
import { answerPlugin } from "../cni/request.ts";
import { loadConfig } from "../config/load.ts";
import type { Config } from "../config/resolve.ts";
import { reloadOnChange } from "../config/watch.ts";
import type { Handlers } from "../control/requests.ts";
import { answerRequest } from "../control/requests.ts";
import { assess } from "../dataplane/assess.ts";
import { EbpfProvider } from "../dataplane/ebpf/provider.ts";
import type { LocalNode } from "../dataplane/local-node.ts";
import { bufferProblems, hostProblems } from "../dataplane/preflight.ts";
import { VppProvider } from "../dataplane/vpp/provider.ts";
import { releaseVpp } from "../dataplane/vpp/release.ts";
import { modelOf } from "../diagnosis/initial-model.ts";
import { knowledgeOf } from "../explain/knowledge.ts";
import { noAgent, setCondition } from "../kube/condition.ts";
import { ClusterFollower, lastKnownCluster } from "../kube/follow.ts";
import { lookUpPod } from "../kube/pod-spec.ts";
import { NodeReporter } from "../kube/report.ts";
import { ClusterState } from "../kube/state.ts";
import { shieldFromSignals } from "../linux/process/signals.ts";
import { serve } from "../linux/process/unix-socket.ts";
import type { ClusterFacts } from "../model/cluster.ts";
import { type Health, problemsOf, starting } from "../model/health.ts";
import type { Log } from "../model/log.ts";
import type { NodeModel } from "../model/node.ts";
import { ConfigProblems, Problems } from "../model/problems.ts";
import { unlistedAddresses } from "../peer/unlisted.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import { PodStore } from "../pod/store.ts";
import { IsolationKeeper } from "../policy/keeper.ts";
import { formerRangesRecorder } from "../store/former-ranges.ts";
import { lastFailure, noteFailure } from "../store/last-failure.ts";
import { holdersOf } from "../store/lock-holder.ts";
import { noteRunningConfig } from "../store/running-config.ts";
import { Agent } from "./agent.ts";
import { awaitCluster } from "./await-cluster.ts";
import { healthOf, warningsOf } from "./health.ts";
import { serveHttp } from "./http.ts";
import { reloader } from "./reload.ts";
import { countedStatusOf } from "./status.ts";

const WAITING = "waiting for the API server";
/** A stop waits this long at most for Kubernetes to hear of it. */
const LAST_WORD_MS = 1500;

export class RunningNode {
  /** This is absent while the cluster's state is still awaited. */
  agent: Agent | undefined;
  readonly #file: string;
  readonly #local: LocalNode;
  readonly #log: Log;
  readonly #stopping = new AbortController();
  /** These are called at the end, last first. */
  readonly #closers: (() => unknown)[] = [];
  readonly #logError = (error: Error): void => void this.#log.error(error.message);
  #follower: ClusterFollower | undefined;
  #reporter: NodeReporter | undefined;
  /** The facts with which the config was last read. */
  #facts: ClusterFacts | undefined;

  constructor(file: string, local: LocalNode, log: Log) {
    this.#file = file;
    this.#local = local;
    this.#log = log;
  }

  health(): Health {
    return this.agent ? healthOf(this.agent) : starting(this.#awaited());
  }

  /** Returns the exit status. */
  async run(first: Config): Promise<number> {
    const { paths, records, vppProcess } = this.#local;
    records.warn = (message) => void this.#log.warn(message);
    shieldFromSignals();
    for (const signal of ["SIGTERM", "SIGINT", "SIGQUIT"]) process.on(signal, () => this.#stop());
    const handlers = this.#handlers();
    const noPods = refusingPods(() => this.#awaited());
    this.#closers.push(
      serve(paths.control, (request) => answerRequest(handlers, request.toString()), this.#logError),
      serve(paths.cni, (request) => answerPlugin(request, this.agent ?? { pods: noPods }), this.#logError),
      serveHttp(first.settings.http, this, this.#log),
    );
    try {
      const config = first.settings.kubernetes ? await this.#joinCluster(first) : first;
      const { signal } = this.#stopping;
      const model = signal.aborted ? undefined : await modelOf(config, this.#local, this.#follower?.state);
      if (model && !signal.aborted) await this.#runAgent(config, model);
      else if (!vppProcess.outlivesAgent) await releaseVpp(this.#local, this.#log);
      this.#log.info("stopped");
      return 0;
    } catch (error) {
      this.#logError(error as Error);
      if (this.#follower) noteFailure(records, (error as Error).message);
      return error instanceof ConfigProblems ? 2 : 1;
    } finally {
      for (const close of this.#closers.toReversed()) await close();
    }
  }

  #stop(): void {
    this.#stopping.abort();
    const { agent } = this;
    if (!agent?.announcer.count) agent?.supervisor.stop();
    else void agent.announcer.drainFor(() => agent.supervisor.stop());
  }

  #awaited(): string {
    const { failure } = this.#follower?.contact ?? {};
    if (!this.#follower) return "the agent is starting";
    return failure ? `${WAITING}: ${failure}` : WAITING;
  }

  #handlers(): Handlers {
    const done = async (work: unknown): Promise<object> => Promise.resolve(work).then(() => ({}));
    return {
      ping: () => ({}),
      status: () => {
        if (this.agent) return countedStatusOf(this.agent);
        const health = this.health();
        return { ...health, dataplane: null, reason: WAITING, problems: problemsOf(health) };
      },
      log: () => ({ lines: this.#log.recent ?? [] }),
      knowledge: () => ({ knowledge: this.agent && knowledgeOf(this.agent.model) }),
      watch: (request) =>
        this.agent?.watchers.answer(request) ?? { items: [], overflowed: false, paused: this.#awaited() },
      flows: (request) => {
        if (!this.agent) throw new Error(this.#awaited());
        return this.agent.history.list(this.agent.model.settings.node, request);
      },
      save: () => done(this.#follower?.saveIfChanged()),
      resync: async () => {
        const failure = this.agent ? await this.agent.resync().catch((error: Error) => error.message) : this.#awaited();
        return { ok: !failure, problems: failure ? [failure] : problemsOf(this.health()) };
      },
      stop: () => done(this.#stop()),
      // The manager asks until its VPP is gone. Within seconds there is an agent, or else the NICs have gone back.
      "manager-stopping": () => done(this.agent?.announcer.drainFor(() => this.agent?.supervisor.leaveManager())),
    };
  }

  /** Returns the config as it is for this node, by its labels and the cluster's ranges. */
  async #joinCluster(first: Config): Promise<Config> {
    const [file, local, log] = [this.#file, this.#local, this.#log];
    const { node, runDir } = first.settings;
    const known = await lastKnownCluster(local.records, node);
    const follower = new ClusterFollower(known ?? new ClusterState(node), local.records, log);
    const reporter = new NodeReporter(node, follower, () => this.health(), log);
    reporter.publicKey = () => this.agent?.sync && (local.key.publicKey ?? null);
    reporter.unlistedAddresses = () => this.agent?.sync && unlistedAddresses(this.agent.model.view, local.host);
    reporter.lastFailure = lastFailure(local.records);
    this.#follower = follower;
    this.#reporter = reporter;
    this.#closers.push(
      () => follower.stop(),
      () => this.#sayGoodbye(node),
      () => reporter.stop(),
    );
    const stopping = this.#stopping.signal;
    await awaitCluster({ file, config: first, follower, restored: known !== undefined, local, log, stopping });
    if (stopping.aborted) return first;
    this.#facts = follower.state.facts;
    const config = loadConfig(file, process.env, this.#facts);
    const { settings } = config;
    if (settings.node !== node || settings.runDir !== runDir || !settings.kubernetes)
      throw new Problems(["the config's node, runDir or kubernetes has changed, which takes a restart"]);
    log.level = settings.logLevel;
    return config;
  }

  /** After a plain stop a manager marks the node itself, and only if no successor comes. */
  async #sayGoodbye(node: string): Promise<void> {
    const { paths, records, vppProcess } = this.#local;
    const [client, failure] = [this.#follower?.client, lastFailure(records)];
    const isLeftToManager = holdersOf(paths.managerLock).length > 0 && (failure === undefined || vppProcess.isServing);
    if (!client || isLeftToManager) return;
    await setCondition(client, node, noAgent(failure), LAST_WORD_MS).catch(() => {});
  }

  async #runAgent({ digest }: Config, model: NodeModel): Promise<void> {
    const [file, local, log, follower] = [this.#file, this.#local, this.#log, this.#follower];
    const agent = this.#createAgent(model);
    this.agent = agent;
    noteRunningConfig(local.records, { digest });
    const done = agent.run();
    const watch = reloadOnChange(file, reloader({ file, digest, agent, local, follower, log }), this.#logError);
    this.#closers.push(
      () => noteRunningConfig(local.records, undefined),
      () => watch.stop(),
    );
    if (follower) {
      const write = agent.follow(() => follower.state.writeTo(model));
      follower.onChange = () => {
        // The node's labels and the cluster's ranges are part of the config.
        if (this.#facts !== follower.state.facts) watch.request();
        this.#facts = follower.state.facts;
        write();
      };
      // The cluster may have changed while the model was being written.
      follower.onChange();
    }
    await done;
  }

  #createAgent(model: NodeModel): Agent {
    const [local, log, follower, reporter] = [this.#local, this.#log, this.#follower, this.#reporter];
    const { host, paths, records } = local;
    const cni = new CniKeeper({ paths, records, log, wanted: () => model.settings.cni.chained });
    this.#closers.push(() => cni.stop());
    let warned = false;
    const agent: Agent = new Agent({
      model,
      host,
      log,
      cni,
      records,
      recordFormerRanges: formerRangesRecorder(records, model),
      key: local.key,
      store: new PodStore(records, model.pods),
      interfaceStore: new InterfaceStore(records, model.interfaces),
      isolation: new IsolationKeeper(model, records),
      providers: { vpp: new VppProvider(local, log), ebpf: new EbpfProvider(local, log) },
      cluster: follower && {
        get contact() {
          return follower.contact;
        },
        lookUpPod: (workload) => lookUpPod(follower, workload),
        get warnings() {
          return reporter?.warnings ?? [];
        },
      },
      async preflight() {
        await host.refresh(true);
        // A config that VPP could not start with is refused here, where that leaves a working VPP untouched.
        const unfit =
          local.vppProcess.outlivesAgent && model.settings.dataplane !== "ebpf" ? bufferProblems(model.settings) : [];
        // The operator gets every problem at once, and not only the first kind.
        return hostProblems(model.view, host).length > 0 ? (await assess(model, local)).problems : unfit;
      },
      onNewPath: () => follower?.reconnect(),
      onReady() {
        if (!warned) for (const { message } of warningsOf(agent)) log.warn(message);
        warned = true;
        log.info(`ready on ${agent.supervisor.dataplane?.name}: ${agent.supervisor.reason}`);
        noteFailure(records, undefined);
        if (reporter) reporter.lastFailure = undefined;
        reporter?.report();
      },
    });
    return agent;
  }
}
