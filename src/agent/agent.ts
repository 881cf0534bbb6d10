import { isDeepStrictEqual } from "node:util";
import { type PodHost, Pods } from "../cni/pods.ts";
import { DesiredStateBuilder, NODE } from "../dataplane/desired-state-builder.ts";
import { hostProblems, hostWarnings } from "../dataplane/preflight.ts";
import { Supervisor } from "../dataplane/supervisor.ts";
import { Host } from "../linux/host.ts";
import { contains } from "../model/address.ts";
import { RunPaths } from "../model/paths.ts";
import { podKey } from "../model/pod.ts";
import type { Sample } from "../model/sample.ts";
import { type ClusterChange, type Config, ConfigProblems, Problems } from "../model/settings.ts";
import { Greeter } from "../peer/hello.ts";
import { isPodVeth } from "../pod/ebpf-veth.ts";
import { PodStore } from "../pod/store.ts";
import { describeFailure, type Failure, type Outcome, type PassOptions } from "../reconcile/reconciler.ts";
import { Writer } from "../reconcile/writer.ts";
import type { Log } from "./log.ts";
import { Metrics } from "./metrics.ts";
import { Sweeps } from "./resync-timer.ts";

const NEED_RESTART = [
  "runDir",
  "dataplane",
  "uplinks",
  "vpp",
  "maxPods",
  "logDir",
  "fragments",
  "kubernetes",
  "http",
  "calicoDir",
] as const;

const concernsNode = ({ owner, key }: Failure): boolean => owner === NODE || key === undefined;

/** The running node: turns every event into work for the one writer. */
export class Agent implements PodHost {
  config: Config;
  convergence: DesiredStateBuilder | undefined;
  readonly log: Log;
  readonly store: PodStore;
  readonly writer: Writer;
  readonly pods = new Pods(this);
  readonly metrics = new Metrics();
  /** Settles when the agent has stopped. Rejects if it could not go on. */
  readonly done: Promise<void>;
  readonly #host = new Host();
  readonly #supervisor: Supervisor;
  readonly #sweeps = new Sweeps(() => this.writer.mark(this.#sweep));
  readonly #stopping = new AbortController();
  #finish: (error?: Error) => void = () => {};
  #failures: Failure[] = [];
  #greeter = new Greeter();
  #hostChanged = false;

  constructor(config: Config, log: Log) {
    const paths = new RunPaths(config.runDir);
    this.config = config;
    this.log = log;
    this.store = new PodStore(paths);
    this.writer = new Writer((error) => log.error(error.message));
    this.#supervisor = new Supervisor(this.#host, {
      paths,
      log,
      signal: this.#stopping.signal,
      stale: () => this.writer.mark(this.#sweep),
      lost: (reason) => this.#lost(reason),
    });
    this.done = new Promise((resolve, reject) => {
      this.#finish = (error) => (error ? reject(error) : resolve());
    });
  }

  start(): void {
    for (const message of this.store.damaged) this.log.error(`${message}. That pod must be created again.`);
    this.#host.watch(() => this.writer.mark(this.#follow), isPodVeth);
    this.writer.mark(() => this.#bringUp());
  }

  stop(): void {
    if (this.#stopping.signal.aborted) return;
    this.#stopping.abort();
    this.writer.mark(() => this.#end());
  }

  /** Throws, and keeps the running config, if the one that `load` gives cannot replace it. */
  reload(load: () => Config): Promise<void> {
    return this.writer.run(async () => {
      const config = load();
      const fixed = NEED_RESTART.filter((key) => !isDeepStrictEqual(config[key], this.config[key]));
      const held = (ranges: readonly string[], address: string): boolean =>
        ranges.some((range) => contains(range, address));
      const orphans = [...this.store.pods.values()].filter(({ addresses }) =>
        addresses.some((address) => held(this.config.self.podCidrs, address) && !held(config.self.podCidrs, address)),
      );
      const known = new Set(hostProblems(this.config, this.#host));
      const problems = [
        ...fixed.map((key) => `${key} changes only with a restart`),
        ...orphans.map((pod) => `pod ${podKey(pod)} would be outside the node's podCidrs`),
        ...hostProblems(config, this.#host).filter((problem) => !known.has(problem)),
      ];
      if (problems.length > 0) throw new ConfigProblems(problems);
      this.config = config;
      this.log.level = config.logLevel;
      this.convergence?.redesign(config);
      await this.#follow();
      this.#greeter.greet(config, true);
    });
  }

  /** Returns what to call when the cluster has changed. `take` is asked for the changes once it is their turn. */
  followCluster(take: (config: Config) => [Config, ClusterChange]): () => void {
    const job = async (): Promise<void> => {
      const [config, change] = take(this.config);
      this.config = config;
      this.convergence?.clusterChanged(config, change);
      await this.#follow();
      this.#greeter.greet(config, change.peers.size > 0);
    };
    return () => this.writer.mark(job);
  }

  get ready(): boolean {
    return this.convergence !== undefined && !this.#stopping.signal.aborted && !this.#failures.some(concernsNode);
  }

  async samples(): Promise<Sample[]> {
    const gauge = (name: string, help: string, value: number): Sample => ({ name, help, labels: {}, value });
    return [
      gauge("ready", "1 if the node is ready", Number(this.ready)),
      gauge("problems", "Resources that are not as intended", this.#failures.length),
      gauge("pods", "Pods on this node", this.store.pods.size),
      gauge("peers", "Nodes that it has a tunnel to", this.config.tunnels.length),
      gauge("services", "Services that it translates", this.config.services.size),
      ...((await this.convergence?.dataplane.samples()) ?? []),
    ];
  }

  apply(): Promise<Outcome> {
    return this.#pass({ full: false });
  }

  status(): object {
    const { config, convergence } = this;
    const { warnings = [], ...details } = convergence?.dataplane.status(config, this.#host) ?? {};
    return {
      ready: this.ready,
      dataplane: convergence?.dataplane.name ?? null,
      reason: this.#supervisor.reason,
      node: config.self.name,
      pid: process.pid,
      ...details,
      pods: [...this.store.pods.values()].map(({ containerId, ifName, netns, addresses }) => ({
        containerId,
        ifName,
        netns,
        addresses,
      })),
      peers: config.tunnels.map(({ peer, remote }) => ({
        name: peer.name,
        address: remote,
        mac: peer.mac,
        podCidrs: peer.podCidrs,
      })),
      services: [...config.services.values()].map(({ name, clusterIPs, ports }) => ({
        name,
        clusterIPs,
        ports: ports.map(({ port, nodePort, backends }) => ({ port, nodePort, backends: backends.length })),
      })),
      tunnelMac: config.self.mac,
      problems: this.#failures.slice(0, 100).map(describeFailure),
      warnings: [...warnings, ...config.notices, ...hostWarnings(config, this.#host)],
    };
  }

  async #bringUp(lostBecause?: string): Promise<void> {
    if (this.#stopping.signal.aborted) return;
    try {
      this.pods.forgetVanished();
      this.convergence = await this.#supervisor.open(this.config, lostBecause, async (dataplane) => {
        this.#host.refresh(true);
        const convergence = new DesiredStateBuilder(dataplane, this.config, this.#host, this.store.pods);
        await dataplane.start(this.config, this.#host, async () => {
          const { failures } = await this.#pass({ full: true, fatal: concernsNode }, convergence);
          const first = failures.find(concernsNode);
          if (first) throw new Error(describeFailure(first), { cause: first.error });
        });
        return convergence;
      });
    } catch (error) {
      const asked = this.#stopping.signal.aborted && !(error instanceof Problems);
      this.#stopping.abort();
      return this.#end(asked ? undefined : (error as Error));
    }
    this.#sweeps.schedule();
    // The first design was made from the NIC. The tap may already differ.
    await this.#follow();
    this.#greeter = new Greeter();
    this.#greeter.greet(this.config, true);
    const { dataplane, reason, warnings } = this.status() as { dataplane: string; reason: string; warnings: string[] };
    if (!lostBecause) for (const warning of warnings) this.log.warn(warning);
    this.log.info(`ready on ${dataplane}: ${reason}`);
  }

  #lost(reason: string): void {
    const { convergence } = this;
    if (!convergence) return;
    this.convergence = undefined;
    this.log.error(reason);
    this.writer.mark(() => {
      convergence.dataplane.close();
      return this.#bringUp(reason);
    });
  }

  async #end(error?: Error): Promise<void> {
    this.#sweeps.stop();
    this.#host.close();
    const dataplane = this.convergence?.dataplane;
    this.convergence = undefined;
    await this.#supervisor.stop(this.config, dataplane).catch((failure: Error) => {
      if (error) this.log.error(failure.message);
      error ??= failure;
    });
    this.#finish(error);
  }

  /** The convergence to work on, unless there is none or it has just turned out broken. */
  #working(thorough: boolean): DesiredStateBuilder | undefined {
    const reason = this.convergence?.dataplane.broken(thorough);
    if (reason) this.#lost(reason);
    return this.#stopping.signal.aborted ? undefined : this.convergence;
  }

  /** Applies what the host's events have changed. */
  readonly #follow = async (): Promise<void> => {
    const convergence = this.#working(false);
    if (!convergence) return;
    const { all, node, prefixes } = this.#host.refresh();
    this.#hostChanged ||= all || node || prefixes.size > 0;
    this.#sweeps.noteRouteChanges(prefixes.size);
    if (all) convergence.redesign(this.config);
    else convergence.routesChanged(prefixes);
    if (node) convergence.nodeChanged();
    // A link that went down, or lost an address, took our routes along without a word.
    await this.#pass({ full: all });
  };

  readonly #sweep = (): Promise<void> =>
    this.#sweeps.pace(async () => {
      const convergence = this.#working(true);
      if (!convergence) return;
      this.pods.forgetVanished();
      const { node, prefixes, stale } = this.#host.refresh(true);
      this.#hostChanged ||= stale || node || prefixes.size > 0;
      convergence.redesign(this.config);
      await this.#pass({ full: true });
      if (this.#hostChanged) convergence.dataplane.hostChanged?.();
      this.#hostChanged = false;
    });

  async #pass(options: PassOptions, convergence = this.convergence): Promise<Outcome> {
    if (!convergence) throw new Error("the dataplane is not running");
    const onStep: PassOptions["onStep"] = ({ action, kind, key }) => void this.log.debug(`${action} ${kind} ${key}`);
    const start = performance.now();
    const outcome = await convergence.reconciler.pass(this.log.level === "debug" ? { ...options, onStep } : options);
    this.metrics.notePass(options.full, (performance.now() - start) / 1000, outcome);
    const repairs = outcome.steps.filter(({ repair }) => repair);
    for (const { action, kind, key } of repairs.slice(0, 20)) this.log.info(`repaired: ${action} ${kind} ${key}`);
    const known = new Set(this.#failures.map(describeFailure));
    const fresh = outcome.failures.map(describeFailure).filter((line) => !known.has(line));
    for (const line of fresh.slice(0, 20)) this.log.warn(line);
    // A kind that failed is read again by the next pass, so each outcome has all that still fails.
    this.#failures = outcome.failures;
    return outcome;
  }
}
