import { assess } from "../dataplane/assess.ts";
import { survey } from "./config.ts";

export async function check(file: string, json: boolean): Promise<number> {
  const { model, local } = await survey(file);
  const { reason, problems, warnings, drivers, ...choice } = await assess(model, local);
  const dataplane = problems.length === 0 ? choice.dataplane : undefined;
  const uplinks = model.settings.uplinks.map(({ name }, position) => ({
    name,
    driver: dataplane && (drivers?.uplinks[position]?.driver ?? "kernel"),
  }));
  const notes = drivers?.reasons ?? [];
  const lines = [
    ...problems.map((problem) => `problem: ${problem}`),
    ...warnings.map((warning) => `warning: ${warning}`),
    ...(dataplane
      ? [
          `dataplane: ${dataplane} (${reason})`,
          ...uplinks.map(({ name, driver }) => `uplink ${name}: driver ${driver}`),
          ...notes.map((note) => `note: ${note}`),
        ]
      : []),
  ];
  const ok = problems.length === 0;
  console.log(
    json
      ? JSON.stringify({ ok, dataplane: dataplane ?? null, reason, uplinks, problems, warnings, notes })
      : lines.join("\n"),
  );
  return ok ? 0 : 1;
}
