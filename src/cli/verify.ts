import { RunPaths } from "../model/paths.ts";
import type { Config } from "../model/settings.ts";
import type { Step } from "../reconcile/reconciler.ts";
import { checkWithVppctl } from "../vpp/cli-check.ts";
import { inspecting } from "./plan.ts";

interface Row {
  readonly check: string;
  readonly objects: number;
  readonly differences: { readonly what: string; readonly command: string }[];
}

const SHOWN_PER_ROW = 20;

function describe({ action, key, wanted, found }: Step): string {
  if (action !== "update") return `${key} is ${action === "create" ? "missing" : "not wanted"}`;
  const [should, does] = [wanted, found] as [Record<string, unknown>, Record<string, unknown>];
  const brief = (value: unknown): string => (JSON.stringify(value) ?? "none").replace(/(?<=.{120}).+/, "…");
  const fields = Object.keys(should).filter((field) => JSON.stringify(should[field]) !== JSON.stringify(does[field]));
  return `${key} has ${fields.map((field) => `${field} ${brief(does[field])}, not ${brief(should[field])}`).join("; ")}`;
}

function print(rows: readonly Row[]): void {
  const width = Math.max(...rows.map(({ check }) => check.length));
  const line = (check: string, objects: string, result: string): void =>
    console.log(`${check.padEnd(width)}  ${objects.padStart(7)}  ${result}`);
  line("CHECK", "OBJECTS", "RESULT");
  for (const { check, objects, differences } of rows)
    line(check, String(objects), differences.length > 0 ? `${differences.length} DIFFERENT` : "ok");
  for (const { check, differences } of rows) {
    for (const { what, command } of differences.slice(0, SHOWN_PER_ROW))
      console.log(`\n${check}: ${what}\n  see: ${command}`);
  }
}

export function compare(config: Config): Promise<{ dataplane: string; rows: Row[] }> {
  const paths = new RunPaths(config.runDir);
  const runnable = (command: string): string =>
    command.replace("RUNDIR", paths.root).replace(/^vppctl/, `vppctl -s ${paths.vpp}/cli.sock`);
  return inspecting(config, async ({ dataplane, reconciler }) => {
    const steps = await reconciler.plan();
    const kinds = dataplane.handlers.map(
      ({ kind }): Row => ({
        check: kind,
        objects: [...reconciler.intent.keys(kind)].length,
        differences: steps
          .filter((step) => step.kind === kind)
          .map((step) => ({ what: describe(step), command: runnable(reconciler.showCommand(step)) })),
      }),
    );
    const printed = dataplane.name === "vpp" ? await checkWithVppctl(config, paths, reconciler.intent) : [];
    const witnessed = printed.map(
      ({ command, checked, missing }): Row => ({
        check: `vppctl ${command}`,
        objects: checked,
        differences: missing.map((what) => ({ what: `it lacks ${what}`, command: runnable(`vppctl ${command}`) })),
      }),
    );
    const rows = [...kinds, ...witnessed].filter(({ objects, differences }) => objects + differences.length > 0);
    return { dataplane: dataplane.name, rows };
  });
}

export async function verify(config: Config, json: boolean): Promise<number> {
  const { dataplane, rows } = await compare(config);
  const ok = rows.every(({ differences }) => differences.length === 0);
  if (json) console.log(JSON.stringify({ ok, dataplane, checks: rows }));
  else print(rows);
  return ok ? 0 : 1;
}
