/** An agent that is running would put back what `release` takes away, so it is stopped first, by force if need be. */
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { ask } from "../agent/socket.ts";
import { ignoring } from "../linux/libc.ts";
import type { Log } from "../model/log.ts";
import type { RunPaths } from "../model/paths.ts";
import { Locked, lock } from "../store/lock.ts";
import { agentOf, holdersOf } from "../store/lock-holder.ts";

const ANSWER_MS = 1000;
const POLL_MS = 50;
/** An agent that has not answered for this long is killed. */
const SILENT_MS = 10_000;
/** One that answers, or another `release`, gets this long to finish. An agent's last hook may take a minute. */
const STOP_MS = 90_000;
/** A process that is frozen by its cgroup keeps its lock even when killed, but it will never run again. */
const KILLED_MS = 2000;

const signal = (pid: number, name: NodeJS.Signals): void => void ignoring(["ESRCH"], () => process.kill(pid, name));

/** Returns what lets go of the lock, or `undefined` if someone else has it. */
function tryLock(paths: RunPaths): (() => void) | undefined {
  try {
    return existsSync(paths.root) ? lock(paths, "release") : () => {};
  } catch (error) {
    // A runDir in which no lock can be taken is one in which no agent can start, either.
    return error instanceof Locked ? undefined : () => {};
  }
}

/** Resolves with what lets go of the lock, once nothing else can change the node. */
export async function stopAgentAndLock(paths: RunPaths, log: Log): Promise<() => void> {
  const start = performance.now();
  let [heard, killed]: [number, number | undefined] = [start, undefined];
  for (; ; await sleep(POLL_MS)) {
    // The agent's lock may have been deleted with its runDir, so the agent is looked for as well.
    const agent = agentOf(paths);
    const unlock = agent === undefined ? tryLock(paths) : undefined;
    if (unlock) return unlock;
    if (killed !== undefined) {
      if (performance.now() - killed < KILLED_MS) continue;
      log.warn(`going on without the lock on ${paths.root}`);
      return () => {};
    }
    const holders = agent === undefined ? holdersOf(paths.lock) : [agent];
    const answered = await ask(paths.control, "stop", ANSWER_MS).catch(() => undefined);
    // Another `release` has no socket, and is left to finish unless it has been suspended.
    if (answered || (agent === undefined && holders.length > 0)) heard = performance.now();
    // An agent that was only suspended then stops in good order, and its service manager does not start another.
    if (!answered) for (const pid of holders) for (const name of ["SIGTERM", "SIGCONT"] as const) signal(pid, name);
    if (performance.now() - heard < SILENT_MS && performance.now() - start < STOP_MS) continue;
    for (const pid of holders) {
      log.warn(`pid ${pid} holds ${paths.root} and does not stop, so it is killed`);
      signal(pid, "SIGKILL");
    }
    killed = performance.now();
  }
}
