import { ask } from "../linux/unix-socket.ts";
import { RunPaths } from "../model/paths.ts";
import { Problems } from "../model/problems.ts";
import { withProgress } from "./progress.ts";
import { runDirOf } from "./run-dir.ts";

/** This is far above a full pass of the largest node. */
export const PASS_MS = 900_000;

/** Has the agent make a full pass, and prints the problems that remain. */
export async function resync(file: string, json: boolean): Promise<number> {
  const { control } = new RunPaths(await runDirOf(file));
  // A frozen agent would otherwise be waited for as long as a busy one.
  const answer =
    (await ask(control, "ping")) && (await withProgress("making a full pass", () => ask(control, "resync", PASS_MS)));
  if (!answer) throw new Problems([`no agent is running at ${control}`]);
  const { ok, problems } = JSON.parse(answer) as { ok?: boolean; problems: string[] };
  if (!ok) throw new Problems(ok === undefined ? ["the running agent is too old to know this command"] : problems);
  if (json) console.log(JSON.stringify({ ok, problems }));
  else console.log(["made a full pass", ...problems.map((problem) => `problem: ${problem}`)].join("\n"));
  return 0;
}
