import type { Step } from "../reconcile/outcome.ts";
import { configMismatch } from "../store/running-config.ts";
import { checkWithVppctl } from "../vpp/cli-check.ts";
import { type Survey, survey } from "./config.ts";
import { inspecting } from "./plan.ts";
import { withProgress } from "./progress.ts";

interface Row {
  readonly check: string;
  readonly objects: number;
  readonly differences: { readonly what: string; readonly command: string }[];
}

const SHOWN_PER_ROW = 20;

export function describeDifference({ action, key, wanted, found }: Step): string {
  if (action !== "update") return `${key} is ${action === "create" ? "missing" : "not wanted"}`;
  const [should, does] = [wanted, found] as [Record<string, unknown>, Record<string, unknown>];
  const brief = (value: unknown): string => (JSON.stringify(value) ?? "none").replace(/(?<=.{120}).+/, "…");
  const fields = Object.keys(should).filter((field) => JSON.stringify(should[field]) !== JSON.stringify(does[field]));
  return `${key} has ${fields.map((field) => `${field} ${brief(does[field])}, not ${brief(should[field])}`).join("; ")}`;
}

const hasContent = ({ objects, differences }: Row): boolean => objects + differences.length > 0;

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

export function compare(surveyed: Survey): Promise<{ dataplane: string; rows: Row[] }> {
  const { paths, records } = surveyed.local;
  const mismatch = configMismatch(records, paths, surveyed.config.digest);
  const file: Row = {
    check: "config",
    objects: 0,
    differences: mismatch ? [{ what: mismatch, command: "tapwright status" }] : [],
  };
  const runnable = (command: string): string =>
    command.replace("RUNDIR", paths.root).replace(/^vppctl/, `vppctl -s ${paths.vpp}/cli.sock`);
  return inspecting(surveyed, async (dataplane, reconciler) => {
    const steps = await reconciler.plan();
    const kinds = reconciler.handlers.map(
      ({ kind }): Row => ({
        check: kind,
        objects: [...reconciler.desired.keys(kind)].length,
        differences: steps
          .filter((step) => step.kind === kind)
          .map((step) => ({ what: describeDifference(step), command: runnable(reconciler.showCommand(step)) })),
      }),
    );
    const printed =
      dataplane.name === "vpp" ? await checkWithVppctl(surveyed.model.settings, paths, reconciler.desired) : [];
    const shown = printed.map(
      ({ command, checked, missing }): Row => ({
        check: `vppctl ${command}`,
        objects: checked,
        differences: missing.map((what) => ({ what: `it lacks ${what}`, command: runnable(`vppctl ${command}`) })),
      }),
    );
    const rows = [...[file].filter(hasContent), ...kinds, ...shown.filter(hasContent)];
    return { dataplane: dataplane.name, rows };
  });
}

export async function verify(file: string, json: boolean): Promise<number> {
  const { dataplane, rows } = await withProgress("comparing", async () => compare(await survey(file)));
  const ok = rows.every(({ differences }) => differences.length === 0);
  if (json) console.log(JSON.stringify({ ok, dataplane, checks: rows }));
  else print(rows.filter(hasContent));
  return ok ? 0 : 1;
}
