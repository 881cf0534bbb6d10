#!/usr/bin/env node
import { readFileSync } from "node:fs";
import { Command } from "commander";
import { loadConfig } from "../config/load.ts";
import { type Config, ConfigProblems, Problems } from "../model/config.ts";
import { packaged, RunPaths } from "../model/paths.ts";

interface Flags {
  config: string;
  json: boolean;
  binDir: string;
  confDir: string;
}

const { version } = JSON.parse(readFileSync(packaged("package.json"), "utf8")) as { version: string };

const program = new Command("tapwright")
  .description("A node network agent for VPP and eBPF.")
  .version(version)
  .option("-c, --config <file>", "the node's config", "/etc/tapwright/tapwright.yaml")
  .configureHelp({ showGlobalOptions: true })
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2));

/** Each command imports its own code, so that `status` does not pay for loading the agent. */
function command(
  parent: Command,
  name: string,
  summary: string,
  act: (config: Config, flags: Flags) => Promise<number>,
): Command {
  const self = parent.command(name).description(summary);
  return self.action(async () => {
    const flags = self.optsWithGlobals<Flags>();
    try {
      process.exitCode = await act(loadConfig(flags.config), flags);
    } catch (error) {
      const problems = error instanceof Problems ? error.problems : [(error as Error).message];
      if (flags.json) console.log(JSON.stringify({ ok: false, problems }));
      for (const problem of problems) console.error(`tapwright: ${problem}`);
      process.exitCode = error instanceof ConfigProblems ? 2 : 1;
    }
  });
}

type Report = (config: Config, json: boolean) => Promise<number>;

function report(name: string, summary: string, load: () => Promise<Report>): void {
  command(program, name, summary, async (config, { json }) => (await load())(config, json)).option(
    "--json",
    "print JSON",
    false,
  );
}

command(program, "run", "run the node in the foreground", async (config, flags) =>
  (await import("./run.ts")).run(config, flags.config),
);
report("check", "validate the config and the host", async () => (await import("./check.ts")).check);
report("plan", "print the steps that run would take now", async () => (await import("./plan.ts")).plan);
report("monitor", "stream the eBPF datapath's drops", async () => (await import("./monitor.ts")).monitor);
report("status", "show the running node; exit 1 unless it is ready", async () => (await import("./status.ts")).status);
command(program, "release", "give everything back to Linux", async (config) =>
  (await import("./release.ts")).release(config),
);
command(
  program.command("cni").description("the CNI plugin"),
  "install",
  "write the plugin and its network config",
  async (config, flags) => {
    const { installCni } = await import("../cni/install.ts");
    for (const path of installCni(new RunPaths(config.runDir), flags.binDir, flags.confDir))
      console.log(`wrote ${path}`);
    return 0;
  },
)
  .option("--bin-dir <folder>", "where the runtime looks for plugins", "/opt/cni/bin")
  .option("--conf-dir <folder>", "where it looks for network configs", "/etc/cni/net.d");

await program.parseAsync();
