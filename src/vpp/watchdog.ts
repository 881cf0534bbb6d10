import { readFileSync } from "node:fs";
import { ignoring } from "../linux/libc.ts";
import type { Vpp } from "./session.ts";

const PING_MS = 1000;
/** Silent and using no CPU: stopped, or blocked. */
const IDLE_LIMIT_MS = 8000;
/** Silent but working, as in a long command of someone else's. Past this it is taken to be in a loop. */
const BUSY_LIMIT_MS = 60_000;

/** User and system time of the main thread, which serves the API. */
function cpuTicks(pid: number): string {
  const stat = ignoring(["ENOENT", "ESRCH"], () => readFileSync(`/proc/${pid}/task/${pid}/stat`, "utf8")) ?? "";
  return stat.slice(stat.lastIndexOf(")")).split(" ").slice(12, 14).join();
}

/** Calls `lost` once, when VPP dies or hangs. Returns what stops watching. */
export function watchVpp(vpp: Vpp, pid: number, lost: (reason: string) => void): () => void {
  // Counted in timer rounds, so that a stall of the agent itself is not held against VPP.
  let silentMs = 0;
  let idleMs = 0;
  let ticks = "";
  let waiting = false;
  const stop = (): void => {
    clearInterval(timer);
    vpp.client.off("disconnect", died);
  };
  const report = (reason: string): void => {
    stop();
    // Fails the calls that wait on it, so that the writer is free to restart it.
    vpp.client.close();
    lost(reason);
  };
  const died = (): void => report("VPP died");
  const timer = setInterval(() => {
    if (!waiting) {
      waiting = true;
      silentMs = idleMs = 0;
      const answered = (): void => {
        waiting = false;
      };
      vpp.api.control_ping({}, { timeoutMs: BUSY_LIMIT_MS * 2 }).then(answered, answered);
      return;
    }
    const before = ticks;
    ticks = cpuTicks(pid);
    silentMs += PING_MS;
    idleMs = ticks === before ? idleMs + PING_MS : 0;
    if (idleMs >= IDLE_LIMIT_MS || silentMs >= BUSY_LIMIT_MS) report(`VPP has not answered for ${silentMs / 1000} s`);
  }, PING_MS);
  vpp.client.on("disconnect", died);
  return stop;
}
