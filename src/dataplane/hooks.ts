import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { ignoring } from "../linux/libc.ts";
import type { Log } from "../model/log.ts";
import type { HookName, Settings } from "../model/settings.ts";

/** A script that hangs must not keep the NIC from the host for good. */
const HOOK_MS = 60_000;

/** Runs the operator's script, if there is one, and kills it at the signal. A failure is only logged. */
export async function runHook(
  name: HookName,
  { hooks, uplinks }: Settings,
  log: Log,
  signal?: AbortSignal,
): Promise<void> {
  const script = hooks[name];
  if (!script || signal?.aborted) return;
  const title = name.replace(/[A-Z]/g, "_$&").toUpperCase();
  let child: ChildProcess | undefined;
  const kill = (): void => void ignoring(["ESRCH"], () => child?.pid && process.kill(-child.pid, "SIGKILL"));
  const timer = setTimeout(kill, HOOK_MS);
  signal?.addEventListener("abort", kill);
  try {
    child = spawn("/bin/bash", ["-c", script, title, uplinks[0]?.name ?? ""], {
      stdio: ["ignore", 2, 2],
      detached: true,
    });
    const [code, by] = (await once(child, "exit")) as [number | null, string | null];
    if (code !== 0) log.warn(`the hook ${title} ended with ${by ?? `status ${code}`}`);
  } catch (error) {
    log.warn(`the hook ${title} did not run: ${(error as Error).message}`);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", kill);
  }
}
