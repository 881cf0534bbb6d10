/** The commands and their flags. */

import { resolve } from "node:path";
import { Argument, Command, Option } from "commander";
import { shieldFromSignals } from "../linux/process/signals.ts";
import { parseAddress } from "../model/address.ts";
import { ownVersion, RunPaths, realFolder } from "../model/paths.ts";
import { ConfigProblems } from "../model/problems.ts";
import type { FlowsFlags } from "../report/options.ts";
import {
  invalid,
  runAction,
  upTo,
  withCaptureFlags,
  withExplainFlags,
  withFlowsFlags,
  withMonitorFlags,
} from "../report/options.ts";
import { completionScript, SHELLS, type Shell } from "./completion.ts";
import type { List } from "./status.ts";
import { endWithInput, secondsToRecord } from "./tether.ts";

interface Flags extends FlowsFlags {
  config: string;
  tethered: boolean;
  proposed: boolean;
  brief: boolean;
  binDir: string;
  confDir: string;
  runDir?: string;
  rotate: boolean;
  vppOnly: boolean;
  unlessManaged: boolean;
  peer?: string;
  prefix?: string;
  listen?: boolean;
  port: number;
  megabytes: number;
  seconds: number;
  all: boolean;
  protocol: string;
  ipv6: boolean;
  output: string;
  filter?: string;
}

const program = new Command("tapwright")
  .description("A node network agent for VPP and eBPF.")
  .version(ownVersion())
  .option("-c, --config <file>", "the node's config", "/etc/tapwright/tapwright.yaml")
  .option("--tethered", "end when standard input does, or is silent for 15 s", false)
  .configureHelp({ showGlobalOptions: true })
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2));

/** Each command imports its own code, so that `status` does not pay for loading the agent. */
function command(
  parent: Command,
  name: string,
  summary: string,
  act: (flags: Flags, ...operands: string[]) => Promise<number>,
): Command {
  const self = parent.command(name).description(summary);
  return self.action(async () => {
    const flags = self.optsWithGlobals<Flags>();
    if (flags.tethered) endWithInput();
    await runAction("tapwright", flags.json, () => act(flags, ...self.args));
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

command(program, "run", "run the node in the foreground", async ({ config }) =>
  (await import("../agent/run.ts")).run(config),
);
command(program, "vpp", "run the VPP manager, which keeps VPP while the agent is replaced", async (flags) =>
  (await import("../manager/run.ts")).manageVpp(await anyRunDir(flags), flags.config),
).option("--run-dir <folder>", "the agent's runDir, if the config does not name it");
command(program, "check", "validate the config and the host", async ({ config, json, proposed }) =>
  (await import("./check.ts")).check(proposed ? undefined : config, json),
)
  .option("--proposed", "judge the config on standard input, which is not the one that runs", false)
  .option("--json", "print JSON", false);
report("plan", "print the steps that run would take now", async () => (await import("./plan.ts")).plan);
command(
  program,
  "status",
  "show the running node; exit 1 unless it is ready",
  async ({ config, json, all, brief }, list) =>
    list === "flows"
      ? (await import("./translated-flows.ts")).listTranslatedFlows(config, json)
      : (await import("./status.ts")).status(config, json, { list: list as List | undefined, all, brief }),
)
  .addArgument(new Argument("[list]", "list these instead").choices(["pods", "services", "peers", "networks", "flows"]))
  .option("--brief", "with --json, give counts in place of the lists", false)
  .option("--all", "leave nothing out of the summary", false)
  .option("--json", "print JSON, with nothing left out", false);
report(
  "verify",
  "compare the desired state with VPP, Linux and the BPF maps",
  async () => (await import("./verify.ts")).verify,
);
report("resync", "make a full pass now, and wait for it", async () => (await import("./resync.ts")).resync);
withMonitorFlags(
  command(program, "monitor", "print each packet that the dataplane drops", async (flags) =>
    (await import("./monitor.ts")).monitor(flags.config, { ...flags, seconds: secondsToRecord(flags) }),
  ),
);
withFlowsFlags(
  command(program, "flows", "list the flows that the node has allowed and denied", async (flags) =>
    (await import("./flows.ts")).flows(flags.config, flags),
  ),
);
command(program, "key", "print the node's public WireGuard key, and make the key if there is none", async (flags) =>
  (await import("./key.ts")).key(flags.config, flags.rotate),
).option("--rotate", "replace the key with a new one", false);

command(program, "build-plugin", "build the VPP plugin for the VPP that is installed", async ({ prefix }) =>
  (await import("./build-plugin.ts")).buildPlugin(prefix),
).option("--prefix <folder>", "where that VPP has its bin/ and include/, if it is not the one on PATH");

command(program, "release", "give everything back to Linux", async ({ config, runDir, ...options }) => {
  // Moving the NIC can end the SSH session that asked for it, and that sends a signal.
  shieldFromSignals();
  const [{ release }, { locate }] = await Promise.all([import("../teardown/release.ts"), import("./run-dir.ts")]);
  return release(
    runDir === undefined ? await locate(config) : { runDir: realFolder(resolve(runDir)), logLevel: "info" },
    options,
  );
})
  .option("--run-dir <folder>", "release this runDir without reading the config")
  .option("--vpp-only", "leave an eBPF datapath forwarding", false)
  .option("--unless-managed", "do nothing while the VPP manager's VPP serves the node", false);

command(program, "selftest", "check a live node with traffic to a peer", async (flags) => {
  const { config, peer, listen, port, megabytes, seconds, json } = flags;
  if (peer) return (await import("./selftest.ts")).selftest(config, { peer, port, megabytes }, json);
  if (!listen) throw new ConfigProblems(["give --peer ADDRESS here, and --listen on the peer"]);
  const { echo } = await import("../diagnosis/selftest/echo.ts");
  await echo(port, seconds, () => console.log(`echoing TCP and UDP on port ${port} for ${seconds} s`));
  return 0;
})
  .option("--peer <address>", "a machine that runs --listen", (text) => parseAddress(text) ?? invalid("an IP address"))
  .addOption(new Option("--listen", "be the peer; needs no config and no root").conflicts("peer"))
  .option("--port <number>", "of TCP and UDP", upTo(65535), 7400)
  .option("--megabytes <number>", "of TCP, each way", upTo(100_000), 100)
  .option("--seconds <number>", "how long to listen", upTo(86_400), 3600)
  .option("--json", "print JSON", false);

withExplainFlags(
  command(
    program,
    "explain",
    "say what becomes of a flow, and why; exit 1 unless it arrives",
    async (flags, from, to) => (await import("./explain.ts")).explain(flags.config, { ...flags, from, to }, flags.json),
  )
    .argument("<from>", "a pod as namespace/name, a node, host, or an address")
    .argument("<to>", "any of these or a service, with :PORT at its end"),
);

withCaptureFlags(
  command(program, "capture", "write pcap of a pod, an uplink or the host", async (flags, where) =>
    (await import("./capture.ts")).capture(flags.config, where, { ...flags, seconds: secondsToRecord(flags) }),
  ).argument("<where>", "a pod's name or address, uplink, an uplink's name, or host"),
);

command(program, "bundle", "write one archive for a bug report, without secrets", async (flags) =>
  (await import("./bundle.ts")).bundle(await anyRunDir(flags), flags.config, flags.output),
)
  .option("-o, --output <file>", "the archive to write, or - for standard output", "tapwright-bundle.tar.gz")
  .option("--run-dir <folder>", "the agent's runDir, if the config does not name it");

command(program, "probe", "serve or send the traffic of a connectivity test", async (_flags, job) =>
  (await import("./probe.ts")).probe(job),
).argument("<job>", "serve, or the probes as JSON");

command(program, "connectivity", "test the cluster from within a pod, as helm test does", async ({ json }) =>
  (await import("./connectivity.ts")).connectivityInCluster(json),
).option("--json", "print JSON", false);

command(program, "completion", "print a script that completes these commands in a shell", async (_flags, shell) => {
  console.log(completionScript(program, shell as Shell));
  return 0;
}).addArgument(new Argument("<shell>").choices(SHELLS));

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
    return (await import("../teardown/uninstall.ts")).uninstall(await anyRunDir(flags), flags.config, flags);
  }).option("--run-dir <folder>", "the agent's runDir, if the config does not name it"),
);

await program.parseAsync();
