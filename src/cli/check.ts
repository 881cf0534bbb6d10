import { assess } from "../agent/choice.ts";
import { Host } from "../linux/host.ts";
import type { Config } from "../model/config.ts";
import { RunPaths } from "../model/paths.ts";

export async function check(config: Config, json: boolean): Promise<number> {
  const { reason, problems, warnings, ...choice } = await assess(config, new RunPaths(config.runDir), Host.read());
  const dataplane = problems.length === 0 ? choice.dataplane : undefined;
  const uplinks = config.uplinks.map(({ name }) => ({
    name,
    driver: dataplane && (dataplane === "vpp" ? "af_packet" : "kernel"),
  }));
  const lines = [
    ...problems.map((problem) => `problem: ${problem}`),
    ...warnings.map((warning) => `warning: ${warning}`),
    ...(dataplane
      ? [
          `dataplane: ${dataplane} (${reason})`,
          ...uplinks.map(({ name, driver }) => `uplink ${name}: driver ${driver}`),
        ]
      : []),
  ];
  const ok = problems.length === 0;
  console.log(
    json ? JSON.stringify({ ok, dataplane: dataplane ?? null, reason, uplinks, problems, warnings }) : lines.join("\n"),
  );
  return ok ? 0 : 1;
}
