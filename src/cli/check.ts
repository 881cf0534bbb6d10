import { assess } from "../dataplane/choice.ts";
import { Host } from "../linux/host.ts";
import { RunPaths } from "../model/paths.ts";
import type { Config } from "../model/settings.ts";

export async function check(config: Config, json: boolean): Promise<number> {
  const { reason, problems, warnings, drivers, ...choice } = await assess(
    config,
    new RunPaths(config.runDir),
    Host.read(),
  );
  const dataplane = problems.length === 0 ? choice.dataplane : undefined;
  const uplinks = config.uplinks.map(({ name }, position) => ({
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
