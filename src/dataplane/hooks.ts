import { spawn } from "node:child_process";
import { once } from "node:events";
import type { Log } from "../agent/log.ts";
import { ignoring } from "../linux/libc.ts";
import type { Config, HookName } from "../model/settings.ts";

/** A script that hangs must not keep the NIC from the host for good. */
const HOOK_MS = 60_000;

/** Runs the operator's script, if there is one. A failure is only logged. */
export async function runHook(name: HookName, { hooks, uplinks }: Config, log: Log): Promise<void> {
  const script = hooks[name];
  if (!script) return;
  const title = name.replace(/[A-Z]/g, "_$&").toUpperCase();
  const child = spawn("/bin/bash", ["-c", script, title, uplinks[0]?.name ?? ""], {
    stdio: ["ignore", 2, 2],
    detached: true,
  });
  const timer = setTimeout(() => ignoring(["ESRCH"], () => child.pid && process.kill(-child.pid, "SIGKILL")), HOOK_MS);
  try {
    const [code, signal] = (await once(child, "exit")) as [number | null, string | null];
    if (code !== 0) log.warn(`the hook ${title} ended with ${signal ?? `status ${code}`}`);
  } catch (error) {
    log.warn(`the hook ${title} did not run: ${(error as Error).message}`);
  } finally {
    clearTimeout(timer);
  }
}
