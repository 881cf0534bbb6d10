import { stringify } from "yaml";
import { ask } from "../agent/socket.ts";
import { RunPaths } from "../model/paths.ts";
import type { Config } from "../model/settings.ts";

export async function status(config: Config, json: boolean): Promise<number> {
  const { control } = new RunPaths(config.runDir);
  const absent = (reason: string): string => JSON.stringify({ ready: false, dataplane: null, reason });
  const answer = await ask(control, "status").catch((error: Error) => absent(error.message));
  const report = JSON.parse(answer ?? absent(`no agent is running at ${control}`)) as { ready: boolean };
  console.log(json ? JSON.stringify(report) : stringify(report, { lineWidth: 0 }).trimEnd());
  return report.ready ? 0 : 1;
}
