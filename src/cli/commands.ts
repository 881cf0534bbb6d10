/** The commands and their flags. */
import { resolve } from "node:path";
import { Command, InvalidArgumentError, Option } from "commander";
import { shieldFromSignals } from "../linux/signals.ts";
import { parseAddress } from "../model/address.ts";
import { ownVersion, RunPaths, realFolder } from "../model/paths.ts";
import { ConfigProblems, Problems } from "../model/problems.ts";

interface Flags {
  config: string;
  json: boolean;
  binDir: string;
  confDir: string;
  runDir?: string;
  rotate: boolean;
  vppOnly: boolean;
  unlessManaged: boolean;
  peer?: string;
  listen?: boolean;
  port: number;
  megabytes: number;
  seconds: number;
}

const program = new Command("tapwright")
  .description("A node network agent for VPP and eBPF.")
  .version(ownVersion())
  .option("-c, --config <file>", "the node's config", "/etc/tapwright/tapwright.yaml")
  .configureHelp({ showGlobalOptions: true })
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2));

/** Each command imports its own code, so that `status` does not pay for loading the agent. */
function command(parent: Command, name: string, summary: string, act: (flags: Flags) => Promise<number>): Command {
  const self = parent.command(name).description(summary);
  return self.action(async () => {
    const flags = self.optsWithGlobals<Flags>();
    try {
      process.exitCode = await act(flags);
    } catch (error) {
      const problems = error instanceof Problems ? error.problems : [(error as Error).message];
      if (flags.json) console.log(JSON.stringify({ ok: false, problems }));
      for (const problem of problems) console.error(`tapwright: ${problem}`);
      process.exitCode = error instanceof ConfigProblems ? 2 : 1;
    }
  });
}

function report(
  name: string,
  summary: string,
  load: () => Promise<(file: string, json: boolean) => Promise<number>>,
): void {
  const act = async ({ config, json }: Flags): Promise<number> => (await load())(config, json);
  command(program, name, summary, act).option("--json", "print JSON", false);
}

async function anyRunDir({ runDir, config }: Flags): Promise<string> {
  return runDir === undefined ? (await import("./run-dir.ts")).runDirOrDefault(config) : realFolder(resolve(runDir));
}

command(program, "run", "run the node in the foreground", async ({ config }) => (await import("./run.ts")).run(config));
command(program, "vpp", "run the VPP manager, which keeps VPP while the agent is replaced", async (flags) =>
  (await import("./vpp.ts")).manageVpp(await anyRunDir(flags), flags.config),
).option("--run-dir <folder>", "the agent's runDir, if the config does not name it");
report("check", "validate the config and the host", async () => (await import("./check.ts")).check);
report("plan", "print the steps that run would take now", async () => (await import("./plan.ts")).plan);
report("status", "show the running node; exit 1 unless it is ready", async () => (await import("./status.ts")).status);
report(
  "verify",
  "compare the desired state with VPP, Linux and the BPF maps",
  async () => (await import("./verify.ts")).verify,
);
report("resync", "make a full pass now, and wait for it", async () => (await import("./resync.ts")).resync);
report("monitor", "stream the eBPF datapath's drops", async () => (await import("./monitor.ts")).monitor);
command(program, "key", "print the node's public WireGuard key, and make the key if there is none", async (flags) =>
  (await import("./key.ts")).key(flags.config, flags.rotate),
).option("--rotate", "replace the key with a new one", false);

command(program, "release", "give everything back to Linux", async ({ config, runDir, ...options }) => {
  // Moving the NIC can end the SSH session that asked for it, and that sends a signal.
  shieldFromSignals();
  const [{ release }, { locate }] = await Promise.all([import("./release.ts"), import("./run-dir.ts")]);
  return release(
    runDir === undefined ? await locate(config) : { runDir: realFolder(resolve(runDir)), logLevel: "info" },
    options,
  );
})
  .option("--run-dir <folder>", "release this runDir without reading the config")
  .option("--vpp-only", "leave an eBPF datapath forwarding", false)
  .option("--unless-managed", "do nothing while the VPP manager's VPP serves the node", false);

const invalid = (expected: string): never => {
  throw new InvalidArgumentError(`Expected ${expected}.`);
};
const upTo = (most: number) => (text: string) =>
  /^[1-9]\d*$/.test(text) && Number(text) <= most ? Number(text) : invalid(`a whole number from 1 to ${most}`);

command(program, "selftest", "check a live node with traffic to a peer", async (flags) => {
  const { config, peer, listen, port, megabytes, seconds, json } = flags;
  if (peer) return (await import("./selftest.ts")).selftest(config, { peer, port, megabytes }, json);
  if (!listen) throw new ConfigProblems(["give --peer ADDRESS here, and --listen on the peer"]);
  const { echo } = await import("../selftest/echo.ts");
  await echo(port, seconds, () => console.log(`echoing TCP and UDP on port ${port} for ${seconds} s`));
  return 0;
})
  .option("--peer <address>", "a machine that runs --listen", (text) => parseAddress(text) ?? invalid("an IP address"))
  .addOption(new Option("--listen", "be the peer; needs no config and no root").conflicts("peer"))
  .option("--port <number>", "of TCP and UDP", upTo(65535), 7400)
  .option("--megabytes <number>", "of TCP, each way", upTo(100_000), 100)
  .option("--seconds <number>", "how long to listen", upTo(86_400), 3600)
  .option("--json", "print JSON", false);

const cni = program.command("cni").description("the CNI plugin");
const withFolders = (self: Command): Command =>
  self
    .option("--bin-dir <folder>", "where the runtime looks for plugins", "/opt/cni/bin")
    .option("--conf-dir <folder>", "where it looks for network configs", "/etc/cni/net.d");

withFolders(
  command(cni, "install", "write the plugin and its network config", async ({ config, binDir, confDir }) => {
    const [{ installCni }, { loadConfig }] = await Promise.all([
      import("../cni/install.ts"),
      import("../config/load.ts"),
    ]);
    const { runDir, cni: wanted } = loadConfig(config).settings;
    for (const path of installCni(new RunPaths(runDir), { binDir, confDir }, wanted.chained))
      console.log(`wrote ${path}`);
    return 0;
  }),
);
withFolders(
  command(cni, "uninstall", "remove them", async ({ binDir, confDir }) => {
    (await import("../cni/install.ts")).uninstallCni({ binDir, confDir });
    return 0;
  }),
);

withFolders(
  command(program, "uninstall", "release the node, and remove the CNI plugin and the records", async (flags) => {
    shieldFromSignals();
    return (await import("./uninstall.ts")).uninstall(await anyRunDir(flags), flags.config, flags);
  }).option("--run-dir <folder>", "the agent's runDir, if the config does not name it"),
);

await program.parseAsync();
