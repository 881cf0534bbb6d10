/** Gets a dataplane running and, when it cannot, leaves the host as it was. */
import { HostRecord } from "../ebpf/host-record.ts";
import type { Host } from "../linux/host.ts";
import { type Config, Problems } from "../model/settings.ts";
import type { Selected } from "../uplink/selection.ts";
import { Takeover } from "../uplink/takeover.ts";
import { VppProcess } from "../vpp/process.ts";
import { assess, type Choice, insteadOfVpp, settledChoice, VPP_CAN_RUN } from "./choice.ts";
import type { Dataplane, DataplaneContext } from "./contract.ts";
import { ebpfProblems, openEbpf, releaseEbpf, tryEbpf } from "./ebpf/dataplane.ts";
import { runHook } from "./hooks.ts";
import { hostProblems, takeoverWarnings } from "./preflight.ts";
import { driversFor, openVpp, releaseVpp, tryVpp, undoUnlessStanding } from "./vpp/provider.ts";

/** VPP "keeps dying" at this many losses within this time. */
const CRASH_LIMIT = 5;
const CRASH_WINDOW_MS = 60_000;

type Start<T> = (dataplane: Dataplane) => Promise<T>;

const problemsOf = (error: unknown): readonly string[] =>
  error instanceof Problems ? error.problems : [(error as Error).message];

export class Supervisor {
  reason = "starting";
  readonly #host: Host;
  readonly #surroundings: DataplaneContext;
  /** The drivers that `auto` has given up on, as "position driver". */
  readonly #failed = new Set<string>();
  #drivers: readonly Selected[] = [];
  #losses: number[] = [];
  #running: Dataplane["name"] | undefined;

  constructor(host: Host, surroundings: DataplaneContext) {
    this.#host = host;
    this.#surroundings = surroundings;
  }

  /** `start` makes the first pass. `lostBecause` is set when this replaces a dataplane that stopped working. */
  async open<T>(config: Config, lostBecause: string | undefined, start: Start<T>): Promise<T> {
    const { paths, log, signal } = this.#surroundings;
    await undoUnlessStanding(paths, log);
    if (!lostBecause && config.dataplane !== "ebpf") await runHook("beforeIfRead", config, log);
    this.#host.refresh(true);
    if (!lostBecause && hostProblems(config, this.#host).length > 0) await this.#refuse(config);
    let choice = settledChoice(config, paths);
    for (let loss = lostBecause; choice?.dataplane !== "ebpf"; loss = undefined) {
      try {
        if (loss) this.#countLoss(loss);
        await runHook("beforeVppRun", config, log);
        const started = await this.#openVpp(config, choice ?? VPP_CAN_RUN, start);
        await runHook("vppRunning", config, log);
        return started;
      } catch (error) {
        await this.#release();
        await runHook("vppErrored", config, log);
        if (!signal.aborted && this.#giveUpDriver(config, (error as Error).message)) continue;
        if (choice || signal.aborted) throw error;
        choice = insteadOfVpp(problemsOf(error));
        log.warn(choice.reason);
      }
    }
    return this.#openEbpf(config, choice, start);
  }

  /** A VPP node gives its NICs back. An eBPF node keeps forwarding. */
  async stop(config: Config, dataplane: Dataplane | undefined): Promise<void> {
    dataplane?.close();
    const { paths, log } = this.#surroundings;
    if (this.#running !== "vpp") return;
    await releaseVpp(paths, log);
    await runHook("vppDoneOk", config, log);
  }

  /** A bad config changes nothing, unless the NIC is parked with no VPP to serve it. */
  async #refuse(config: Config): Promise<never> {
    const { paths } = this.#surroundings;
    const { problems } = await assess(config, paths, this.#host);
    if (new VppProcess(paths).pids().length === 0) await this.#release();
    throw new Problems(problems);
  }

  /** The error that led here is the one to report, so this one is only logged. */
  async #release(): Promise<void> {
    const { paths, log } = this.#surroundings;
    await releaseVpp(paths, log).catch((error: Error) => log.error(error.message));
    this.#running = undefined;
  }

  /** Blames the uplinks that `failure` names or, if it names none, all. Says whether `auto` has another driver to try. */
  #giveUpDriver({ uplinks }: Config, failure: string): boolean {
    const named = uplinks.filter(({ name }) => failure.includes(`${name}:`));
    const before = this.#failed.size;
    for (const [position, { driver }] of this.#drivers.entries()) {
      const uplink = uplinks[position];
      if (uplink?.driver !== "auto" || driver === "af_packet" || (named.length > 0 && !named.includes(uplink)))
        continue;
      this.#failed.add(`${position} ${driver}`);
      this.#surroundings.log.warn(`${uplink.name}: ${driver} failed, so the next driver is tried: ${failure}`);
      this.#losses = [];
    }
    this.#drivers = [];
    return this.#failed.size > before;
  }

  #countLoss(reason: string): void {
    const now = performance.now();
    this.#losses = [...this.#losses.filter((time) => now - time < CRASH_WINDOW_MS), now];
    if (this.#losses.length < CRASH_LIMIT) return;
    const { lastWords } = new VppProcess(this.#surroundings.paths);
    throw new Error(
      `VPP was lost ${CRASH_LIMIT} times in ${CRASH_WINDOW_MS / 1000} s. The last time: ${reason}. ${lastWords}`.trim(),
    );
  }

  async #openVpp<T>(config: Config, { reason }: Choice, start: Start<T>): Promise<T> {
    const { paths, log } = this.#surroundings;
    if (new HostRecord(paths).reason !== undefined) {
      const problems = await tryVpp(config, paths);
      if (problems.length > 0) throw new Problems(problems);
      releaseEbpf(paths);
    }
    await undoUnlessStanding(paths, log, config);
    this.#host.refresh(true);
    const warnings = takeoverWarnings(config, this.#host);
    const drivers = driversFor(config, this.#host, new Takeover(paths), this.#failed);
    for (const why of drivers.reasons) log.info(why);
    this.#drivers = drivers.uplinks;
    // A VPP that this agent has lost may be hung, and is not worth waiting for.
    const dataplane = await openVpp(config, this.#host, this.#surroundings, this.#running !== "vpp", drivers).catch(
      (error: unknown) => {
        // Another driver would meet the same problems.
        if (error instanceof Problems && !this.#running) this.#drivers = [];
        throw error;
      },
    );
    if (!this.#running) for (const warning of warnings) log.warn(warning);
    this.#running = "vpp";
    this.reason = reason;
    try {
      const started = await start(dataplane);
      if (!dataplane.provisional) return started;
      dataplane.close();
    } catch (error) {
      const died = dataplane.died?.();
      dataplane.close();
      if (!died || this.#surroundings.signal.aborted) throw this.#withVppLog(error as Error);
      this.#countLoss(died);
    }
    return this.#openVpp(config, { dataplane: "vpp", reason }, start);
  }

  /** A driver answers with a bare number, and gives its reason only to the log. */
  #withVppLog(error: Error): Error {
    const { lastWords } = new VppProcess(this.#surroundings.paths);
    if (!error.message.startsWith("vpp-uplink") || !lastWords) return error;
    return new Error(`${error.message}. VPP's log ends: ${lastWords}`, { cause: error });
  }

  async #openEbpf<T>(config: Config, { reason }: Choice, start: Start<T>): Promise<T> {
    const { paths, log } = this.#surroundings;
    const installed = new HostRecord(paths).reason !== undefined;
    const afterVpp = new VppProcess(paths).pids().length > 0;
    const problems = [...ebpfProblems(config, this.#host), ...(afterVpp ? tryEbpf(config) : [])];
    if (problems.length > 0) throw new Problems(problems);
    await releaseVpp(paths, log);
    let dataplane: Dataplane | undefined;
    try {
      dataplane = openEbpf(config, paths, reason);
      this.#running = "ebpf";
      this.reason = reason;
      return await start(dataplane);
    } catch (error) {
      dataplane?.close();
      // One that was forwarding before is left to go on.
      if (!installed) releaseEbpf(paths);
      throw error;
    }
  }
}
