import { spawn } from "node:child_process";
import { closeSync, existsSync, mkdirSync, openSync, readdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { VppClient } from "../../vpp-api/index.ts";
import { writeAtomically } from "../linux/files.ts";
import { ignoring } from "../linux/libc.ts";
import type { Namespace } from "../linux/namespace.ts";
import type { RunPaths } from "../model/paths.ts";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";
import { Vpp } from "./session.ts";
import { findProgram, startupConfig } from "./startup.ts";
import { unlessHung } from "./watchdog.ts";

const START_MS = 60_000;
/** A VPP that is already running gets this long to open its socket. */
const ADOPT_MS = 10_000;
const STOP_MS = 30_000;
const LOG_LINES = 8;
const UNREADABLE = ["ENOENT", "ENOTDIR", "EISDIR", "EIO"];

/** The VPP of one runDir. It runs in a session of its own and outlives the agent. */
export class VppProcess {
  readonly #paths: RunPaths;
  readonly #startup: string;
  readonly #log: string;

  constructor(paths: RunPaths) {
    this.#paths = paths;
    this.#startup = `${paths.vpp}/startup.conf`;
    this.#log = `${paths.vpp}/vpp.log`;
  }

  /** Found by its command line. A pid file could be missing after a kill, or name a reused pid. */
  pids(): number[] {
    const commandLine = (pid: string): string =>
      ignoring(["ENOENT", "ESRCH", "EACCES", "EPERM"], () => readFileSync(`/proc/${pid}/cmdline`, "utf8")) ?? "";
    const pids = readdirSync("/proc").filter((pid) => /^\d+$/.test(pid));
    return pids.filter((pid) => commandLine(pid).endsWith(`\0-c\0${this.#startup}\0`)).map(Number);
  }

  get lastWords(): string {
    const log = ignoring(UNREADABLE, () => readFileSync(this.#log, "utf8")) ?? "";
    return log
      .trim()
      .split("\n")
      .filter((line) => !line.includes("vat_plugin_register"))
      .slice(-LOG_LINES)
      .join("\n");
  }

  /** Whether the running VPP was started with other settings than `settings` gives. */
  isOutdated(settings: Settings): boolean {
    return ignoring(UNREADABLE, () => readFileSync(this.#startup, "utf8")) !== startupConfig(settings, this.#paths);
  }

  async connect(options: { waitMs?: number; timeoutMs?: number; signal?: AbortSignal } = {}): Promise<Vpp> {
    return new Vpp(await VppClient.connect({ path: `${this.#paths.vpp}/api.sock`, name: "tapwright", ...options }));
  }

  /** Connects to the VPP that is running, unless it has hung or cannot serve the agent. */
  async adopt(signal: AbortSignal): Promise<Vpp | undefined> {
    const vpp = await this.#awaitAnswer(ADOPT_MS, signal).catch(() => undefined);
    if (vpp?.problems().length === 0) return vpp;
    vpp?.client.close();
    signal.throwIfAborted();
    return undefined;
  }

  #awaitAnswer(waitMs: number, ...signals: AbortSignal[]): Promise<Vpp> {
    return unlessHung(
      () => this.pids(),
      (hung) => this.connect({ waitMs, signal: AbortSignal.any([hung, ...signals]) }),
    );
  }

  /** Starts VPP in `namespace` and checks that it has every message that we use. On failure nothing is left running. */
  async start(settings: Settings, namespace: Namespace, signal = new AbortController().signal): Promise<Vpp> {
    const startup = startupConfig(settings, this.#paths);
    return this.#launch(settings, namespace, startup, signal).catch((error: Error) => {
      // VPP knows that section only with its plugin. Without the section it gets far enough to show all that it lacks.
      if (!(error instanceof Problems && this.lastWords.includes("unknown input `cnat"))) throw error;
      return this.#launch(settings, namespace, startup.replace(/^cnat .*/m, ""), signal);
    });
  }

  async #launch(settings: Settings, namespace: Namespace, startup: string, signal: AbortSignal): Promise<Vpp> {
    const binary = findProgram(settings.vpp.binary);
    if (!binary) throw new Problems([missingBinary(settings)]);
    mkdirSync(this.#paths.vpp, { recursive: true, mode: 0o700 });
    this.#removeLeftovers();
    writeAtomically(this.#startup, startup);
    if (settings.vpp.exec) writeAtomically(`${this.#paths.vpp}/startup.exec`, `${settings.vpp.exec}\n`);
    if (existsSync(this.#log)) renameSync(this.#log, `${this.#log}.1`);
    const log = openSync(this.#log, "w", 0o600);
    const ended = new AbortController();
    const child = namespace.run(() =>
      spawn(binary, ["-c", this.#startup], { detached: true, stdio: ["ignore", log, log], cwd: "/" }),
    );
    closeSync(log);
    child.unref();
    child.once("error", (error) => ended.abort(error));
    child.once("exit", (code, by) => ended.abort(new Error(`it ended with ${by ?? `status ${code}`}`)));
    try {
      const vpp = await this.#awaitAnswer(START_MS, ended.signal, signal).catch((error: Error) => {
        signal.throwIfAborted();
        throw new Problems([`VPP did not start: ${error.message}. ${this.lastWords}`.trim()]);
      });
      const problems = vpp.problems();
      if (problems.length === 0) return vpp;
      vpp.client.close();
      throw new Problems(problems);
    } catch (error) {
      await this.stop();
      throw error;
    }
  }

  /** VPP holds nothing that needs saving, and a hung one heeds no other signal. */
  async stop(): Promise<void> {
    const pids = this.pids();
    for (const pid of pids) ignoring(["ESRCH"], () => process.kill(pid, "SIGKILL"));
    // Its devices are free only once it has closed its files, which is after its command line has gone.
    const running = (pid: number): boolean =>
      /^State:\s+[^ZX]/m.test(ignoring(["ENOENT", "ESRCH"], () => readFileSync(`/proc/${pid}/status`, "utf8")) ?? "");
    const deadline = performance.now() + STOP_MS;
    while (pids.some(running)) {
      if (performance.now() > deadline) throw new Error(`VPP (pid ${pids.join(", ")}) does not end`);
      await sleep(2);
    }
    this.#removeLeftovers();
  }

  #removeLeftovers(): void {
    for (const name of ["api", "cli", "stats"])
      ignoring(["EROFS", ...UNREADABLE], () => rmSync(`${this.#paths.vpp}/${name}.sock`, { force: true }));
    for (const name of ["global_vm", "vpe-api"]) rmSync(`/dev/shm/${this.#paths.instance}-${name}`, { force: true });
  }
}

export const missingBinary = ({ vpp }: Settings): string =>
  `no VPP: "${vpp.binary}" is not an executable${vpp.binary.includes("/") ? "" : " on PATH"}. Install VPP 26.06 from fd.io's packages, or set vpp.binary.`;
