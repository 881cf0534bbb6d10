/** Tells a VPP that has hung from one that is busy. */
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { ignoring } from "../linux/libc.ts";
import { progressOf } from "../linux/processes.ts";
import type { Vpp } from "./session.ts";

const ROUND_MS = 1000;
/** A VPP that is silent and uses no CPU for this long is stopped or blocked. */
const IDLE_LIMIT_MS = 8000;
/** One that is silent but working may be in a long command of someone else's. Past this it is taken to be in a loop. */
const BUSY_LIMIT_MS = 60_000;
/** One that is found frozen may have been so for long, and the host is waiting. */
const FROZEN_MS = 2000;
const FROZEN_ROUND_MS = 10;

/** Returns the user and system time of the main thread, which serves the API. */
function cpuTicks(pid: number): string {
  const stat = ignoring(["ENOENT", "ESRCH"], () => readFileSync(`/proc/${pid}/task/${pid}/stat`, "utf8")) ?? "";
  return stat.slice(stat.lastIndexOf(")")).split(" ").slice(12, 14).join();
}

/** One spell of silence. It is counted in rounds of a timer, so that a stall of the agent is not held against VPP. */
class Silence {
  #silentMs = 0;
  #idleMs = 0;
  #ticks = "";

  /** Counts a round, and returns the complaint once there is one. */
  lengthen(pids: readonly number[]): string | undefined {
    const before = this.#ticks;
    this.#ticks = pids.map(cpuTicks).join();
    this.#silentMs += ROUND_MS;
    this.#idleMs = this.#ticks === before ? this.#idleMs + ROUND_MS : 0;
    const hung = this.#idleMs >= IDLE_LIMIT_MS || this.#silentMs >= BUSY_LIMIT_MS;
    return hung ? `VPP has not answered for ${this.#silentMs / 1000} s` : undefined;
  }
}

/** Runs `wait` with a signal that aborts if VPP hangs meanwhile. This covers the time before there is a connection. */
export async function unlessHung<T>(pids: () => number[], wait: (hung: AbortSignal) => Promise<T>): Promise<T> {
  const hung = new AbortController();
  const silence = new Silence();
  const timer = setInterval(() => {
    const complaint = silence.lengthen(pids());
    if (complaint) hung.abort(new Error(complaint));
  }, ROUND_MS);
  try {
    return await wait(hung.signal);
  } finally {
    clearInterval(timer);
  }
}

/** Whether these processes never get to run, as when they are suspended. An idle VPP wakes many times a second. */
export async function isFrozen(pids: readonly number[], signal: AbortSignal): Promise<boolean> {
  const before = pids.map(progressOf).join();
  for (let waited = 0; waited < FROZEN_MS; waited += FROZEN_ROUND_MS) {
    await sleep(FROZEN_ROUND_MS, undefined, { signal });
    if (pids.map(progressOf).join() !== before) return false;
  }
  return true;
}

/** Calls `lost` once, when VPP dies or hangs. Returns what stops watching. */
export function watchVpp(vpp: Vpp, pids: readonly number[], lost: (reason: string) => void): () => void {
  /** This is set while a ping is unanswered. */
  let silence: Silence | undefined;
  const stop = (): void => {
    clearInterval(timer);
    vpp.client.off("disconnect", died);
  };
  const report = (reason: string): void => {
    stop();
    lost(reason);
    // This fails the calls that wait on it, so that the writer is free to restart it.
    vpp.client.close();
  };
  const died = (): void => report("VPP died");
  const answered = (): void => {
    silence = undefined;
  };
  const timer = setInterval(() => {
    const complaint = silence?.lengthen(pids);
    if (complaint) report(complaint);
    if (silence) return;
    silence = new Silence();
    vpp.api.control_ping({}, { timeoutMs: BUSY_LIMIT_MS * 2 }).then(answered, answered);
  }, ROUND_MS);
  vpp.client.on("disconnect", died);
  return stop;
}
