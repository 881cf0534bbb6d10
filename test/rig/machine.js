import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const PROBE = `${ROOT}test/rig/probe.py`;

/** Where a test runs things. It sees the project's files, and none of this computer's network. */
export class Machine {
  #child;
  #pending = new Map();
  #next = 0;
  #noise = "";
  #closed;
  #detached;

  /** `slow` scales every wait. */
  constructor(argv, { slow = 1, env = {}, detached = false } = {}) {
    const environment = { ...process.env, PYTHONDONTWRITEBYTECODE: "1", ...env };
    this.slow = slow;
    this.#detached = detached;
    this.#child = spawn(argv[0], argv.slice(1), { env: environment, detached });
    this.#child.stdin.on("error", () => {});
    this.#child.stderr.on("data", (chunk) => (this.#noise += chunk));
    createInterface(this.#child.stdout).on("line", (line) => {
      // QEMU's device models complain on standard output.
      if (!line.startsWith("{")) return void (this.#noise += line);
      const { id, result, error } = JSON.parse(line);
      this.#pending.get(id)?.({ result, error });
      this.#pending.delete(id);
    });
    this.#closed = once(this.#child, "close").then(() => {
      for (const settle of this.#pending.values()) settle({ error: `the test machine ended: ${this.#noise}` });
    });
  }

  /**
   * New network, mount and pid namespaces. Whatever a test leaves in them ends with their first process.
   * A `keeper` is a command that runs the machine and cleans up after it. It is out of reach of Ctrl-C.
   */
  static namespaces({ cgroups = false, keeper = [] } = {}) {
    const sysfs = "mount -t sysfs sysfs /sys";
    const keepingCgroups = `mkdir /run/cgroup && mount --rbind /sys/fs/cgroup /run/cgroup && ${sysfs} && mount --move /run/cgroup /sys/fs/cgroup`;
    const prepare = `mount -t tmpfs lab /run && mount -t tmpfs lab /dev/shm && ${cgroups ? keepingCgroups : sysfs} && mkdir /run/netns`;
    const unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];
    const argv = [...keeper, ...unshare, "sh", "-c", `${prepare} && exec /usr/bin/python3 "$0"`, PROBE];
    return new Machine(argv, { detached: keeper.length > 0, slow: Number(process.env.TAPWRIGHT_SLOW ?? 1) });
  }

  async call(op, args) {
    if (this.#child.exitCode !== null) throw new Error(`the test machine has ended: ${this.#noise}`);
    const id = this.#next++;
    this.#child.stdin.write(`${JSON.stringify({ id, op, args })}\n`);
    const { result, error } = await new Promise((settle) => this.#pending.set(id, settle));
    if (error) throw new Error(error);
    return result;
  }

  run(argv, options = {}) {
    return this.call("run", { argv, timeout: 120 * this.slow, ...options });
  }

  /** Runs a script, in a named network namespace if one is given, and returns its output. Throws if it fails. */
  async sh(script, namespace) {
    const enter = namespace ? ["nsenter", `--net=/run/netns/${namespace}`] : [];
    const { code, stdout, stderr } = await this.run([...enter, "sh", "-ec", script]);
    if (code !== 0)
      throw new Error(`${script}\nfailed in ${namespace ?? "the machine"} with ${code}: ${stdout}${stderr}`);
    return stdout;
  }

  /** Repeats `attempt` until it gives something true without throwing. Giving `undefined` is a fault of the test. */
  async until(attempt, seconds = 15, pauseMs = 25) {
    const deadline = performance.now() + seconds * 1000 * this.slow;
    for (;;) {
      const last = performance.now() > deadline;
      try {
        const result = await attempt();
        if (result === undefined) throw Object.assign(new Error(`gives no verdict: ${attempt}`), { final: true });
        if (result !== false && result !== null && result !== "") return result;
      } catch (error) {
        if (last || error.final) throw error;
      }
      if (last) throw new Error(`never became true: ${attempt}`);
      await sleep(pauseMs * this.slow);
    }
  }

  /** Repeats `check`, which throws as `expect` does, until it passes. */
  async eventually(check, seconds, pauseMs) {
    const attempt = async () => {
      await check();
      return true;
    };
    await this.until(attempt, seconds, pauseMs);
  }

  async stop() {
    this.#child.stdin.end();
    // A keeper has to finish its cleaning up.
    const timer = setTimeout(() => this.#detached || this.#child.kill("SIGKILL"), this.slow > 1 ? 0 : 10_000);
    await this.#closed;
    clearTimeout(timer);
  }
}
