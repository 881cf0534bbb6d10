import { ask } from "../linux/unix-socket.ts";
import { RunPaths } from "../model/paths.ts";
import { runDirOf } from "./run-dir.ts";

export async function status(file: string, json: boolean): Promise<number> {
  const { control } = new RunPaths(await runDirOf(file));
  const absent = (reason: string): string => JSON.stringify({ ready: false, dataplane: null, reason });
  const answer = await ask(control, "status").catch((error: Error) => absent(error.message));
  const report = JSON.parse(answer ?? absent(`no agent is running at ${control}`)) as { ready: boolean };
  console.log(json ? JSON.stringify(report) : (await import("yaml")).stringify(report, { lineWidth: 0 }).trimEnd());
  return report.ready ? 0 : 1;
}
