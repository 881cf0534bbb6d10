/** Finds who holds a lock, from /proc alone. It sees only the processes of this pid namespace. */
import { readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import type { RunPaths } from "../model/paths.ts";

/** An agent locks this file too, which stands for its network namespace. */
export const OWN_NAMESPACE = "/proc/self/ns/net";

/** A process may end, or close a file, at any moment of the search. */
function orNothing<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

const descriptorsOf = (pid: number): string[] =>
  (orNothing(() => readdirSync(`/proc/${pid}/fd`)) ?? []).map((fd) => `/proc/${pid}/fd/${fd}`);

export function holdersOf(path: string): number[] {
  const file = orNothing(() => statSync(path, { bigint: true }));
  if (!file) return [];
  const locks = readFileSync("/proc/locks", "utf8").matchAll(/^\d+: FLOCK +\w+ +\w+ +(\d+) \w+:\w+:(\d+) /gm);
  // The list names a device as some filesystems do not, so the process's open files have the last word.
  const isTheFile = (descriptor: string): boolean => {
    const open = orNothing(() => statSync(descriptor, { bigint: true }));
    return open?.dev === file.dev && open.ino === file.ino;
  };
  const candidates = [...locks].filter(([, , inode]) => inode === String(file.ino)).map(([, pid]) => Number(pid));
  return candidates.filter((pid) => descriptorsOf(pid).some(isTheFile));
}

/** Returns the agent that manages this network namespace, even if its runDir has been deleted. */
export function agentOfNamespace(): { pid: number; runDir: string } | undefined {
  for (const pid of holdersOf(OWN_NAMESPACE)) {
    // Any user can lock the namespace's file, but only root's processes can be agents.
    const status = orNothing(() => readFileSync(`/proc/${pid}/status`, "utf8")) ?? "";
    if (!/^Uid:\t0\t0\t/m.test(status)) continue;
    for (const descriptor of descriptorsOf(pid)) {
      const runDir = /^(.+)\/lock( \(deleted\))?$/.exec(orNothing(() => readlinkSync(descriptor)) ?? "")?.[1];
      if (runDir) return { pid, runDir };
    }
  }
  return undefined;
}

/** Returns the pid of the agent that runs for this runDir. */
export function agentOf(paths: RunPaths): number | undefined {
  const agent = agentOfNamespace();
  if (agent?.runDir === paths.root) return agent.pid;
  return orNothing(() => readFileSync(paths.lock, "utf8"))?.startsWith("tapwright release")
    ? undefined
    : holdersOf(paths.lock)[0];
}
