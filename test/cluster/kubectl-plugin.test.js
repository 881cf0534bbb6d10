/** `kubectl tapwright` and `helm test`, from outside a mixed cluster that Helm has installed. */

import { execFile } from "node:child_process";
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { afterAll, beforeAll, expect, it } from "vitest";
import { CHART_TOOLS, KUBERNETES, VPP_BINARY } from "../rig/announce.js";
import { Cluster } from "../rig/cluster/cluster.js";
import { ROOT } from "../rig/machine.js";
import { describeInOrder } from "../rig/requirements.js";

const CHART = `${ROOT}config/helm/tapwright`;
const dataplanes = [VPP_BINARY ? "vpp" : "ebpf", "ebpf"];
const cluster = new Cluster({ dataplanes, dualStack: true });

function run(program, ...argv) {
  const PATH = [`${cluster.folder}/bin`, KUBERNETES, CHART_TOOLS, process.env.PATH].join(":");
  const options = {
    env: { ...process.env, KUBECONFIG: cluster.kubeconfig, HOME: cluster.folder, PATH },
    cwd: cluster.folder,
  };
  return new Promise((resolve) =>
    execFile(program, argv, options, (error, stdout, stderr) => resolve({ code: error?.code ?? 0, stdout, stderr })),
  );
}

const plugin = (...argv) => run("kubectl", "tapwright", ...argv);
const helm = (...argv) => run("helm", ...argv, "--namespace=kube-system");

function valuesFile(config = {}) {
  const { cluster: ranges, kubernetes } = cluster.settings;
  const values = {
    uplink: { name: "eth0" },
    cluster: ranges,
    apiServer: kubernetes.server,
    config,
  };
  writeFileSync(`${cluster.folder}/values.json`, JSON.stringify(values));
  return `--values=${cluster.folder}/values.json`;
}

async function install(config) {
  const { code, stderr } = await helm("upgrade", "--install", "tapwright", CHART, valuesFile(config));
  if (code !== 0) throw new Error(stderr);
}

/** Runs `action` while the wire between the nodes drops what an nftables expression matches. */
async function whileDropping(match, action) {
  const table = `table bridge fault { chain wire { type filter hook forward priority 0; ${match.map((each) => `${each} drop;`).join(" ")} }; }`;
  await cluster.lab.sh("wire", `nft '${table}'`);
  return action().finally(() => cluster.lab.sh("wire", "nft delete table bridge fault"));
}

async function failures() {
  const { stdout, stderr } = await plugin("connectivity", "--json");
  if (!stdout) throw new Error(stderr);
  return JSON.parse(stdout).failures;
}

const pathsAre = (path) =>
  cluster.eventually(async () => {
    for (const node of cluster.nodes) expect(await node.status()).toMatchObject({ ready: true, peers: [{ path }] });
  }, 240);

beforeAll(async () => {
  await cluster.start({ install });
  mkdirSync(`${cluster.folder}/bin`);
  symlinkSync(`${ROOT}dist/kubectl-tapwright.cjs`, `${cluster.folder}/bin/kubectl-tapwright`);
});
afterAll(() => cluster.stop());

describeInOrder(`a cluster of ${dataplanes.join(" and ")}`, () => {
  it("does what the tutorial says", async () => {
    const blocks = readFileSync(`${ROOT}docs/tutorial.md`, "utf8").matchAll(/```sh\n([^]*?)```/g);
    const { stdout, stderr } = await run("bash", "-ec", Array.from(blocks, ([, text]) => text).join(""));
    expect(stdout, stderr).toMatch(
      /\nb +yes +ebpf[^]*\n(\d+) of \1 checks pass[^]*\nhello\n[^]*goes on at node b[^]*The flow arrives[^]*no answer[^]*STOP ingress.*default\/friends[^]*denied.*default\/client.*default\/web[^]*\nhello\n/,
    );
    expect(readFileSync(`${cluster.folder}/flows.svg`, "utf8")).toContain("default/client &#62; default/web: ");
  });

  it("explains a Deployment, a DNS name, a wrong target port and a Service without backends", async () => {
    await cluster.kubectl("expose", "pod", "web", "--name=wrong", "--port=80", "--target-port=9999");
    await cluster.kubectl("expose", "pod", "web", "--name=headless", "--port=8080", "--cluster-ip=None");
    await cluster.kubectl("create", "service", "clusterip", "empty", "--tcp=80");
    const says = async (...argv) => Object.values(await plugin("explain", ...argv)).join("\n");
    await cluster.eventually(async () => expect(await says("client", "wrong:80")).toMatch(/listens on.*9999/));
    expect(await says("client", "web.default.svc.cluster.local:80")).toMatch(/^0\n[^]*The flow arrives/);
    expect(await says("client", "svc/headless:8080")).toMatch(/^0\n[^]*headless[^]*The flow arrives/);
    expect(await says("client", "empty:80")).toMatch(
      /^1\n[^]*No pod in the namespace default has the labels app=empty/,
    );
    expect(await says("client", "kube-system/deploy/coredns:53", "--protocol=udp")).toMatch(/^0\n[^]*The flow arrives/);
  });

  it("follows the flows of a namespace in audit mode, captures a pod, and runs vppctl", async () => {
    const fetchPage = () => cluster.kubectl("exec", "client", "--", "timeout", "2", "wget", "-qO-", "http://web");
    async function whileFetching(command) {
      const fetching = setInterval(() => void fetchPage().catch(() => {}), 1500);
      return command.finally(() => clearInterval(fetching));
    }
    await cluster.kubectl("label", "pod", "client", "role-");
    await cluster.eventually(() => expect(fetchPage()).rejects.toThrow());
    await cluster.kubectl("annotate", "namespace", "default", "tapwright.io/policy-mode=audit");
    await cluster.eventually(async () => expect(await fetchPage()).toContain("hello"));
    expect((await plugin("status")).stdout).toMatch(/audit.*default/);
    const follow = ["--signal=INT", "15", "kubectl", "tapwright", "flows", "--follow", "--verdict=audited"];
    expect((await whileFetching(run("timeout", ...follow))).stdout).toMatch(/audited.*default\/client.*default\/web/);
    const captured = await whileFetching(plugin("capture", "web", "--count=3", "--seconds=30", "--output=web.pcap"));
    expect([captured.code, captured.stderr]).toEqual([0, expect.stringContaining("captured 3 packets")]);
    expect((await run("tcpdump", "-nr", "web.pcap")).stdout).toContain(".8080");
    if (VPP_BINARY) expect((await plugin("vppctl", "a", "show", "interface")).stdout).toContain("tap0");
    await cluster.kubectl("annotate", "namespace", "default", "tapwright.io/policy-mode-");
  });

  it("asks every node about values beforehand, and Helm refuses a misspelt key", async () => {
    expect(await plugin("check", valuesFile())).toMatchObject({ code: 0 });
    const { code, stdout } = await plugin("check", valuesFile({ dataplane: "vpp" }));
    expect([code, stdout]).toEqual([1, expect.stringMatching(/\nb +no[^]*node b: /)]);
    await expect(install({ overlay: { mod: "direct" } })).rejects.toThrow(/mod/);
  });

  it("gathers one bundle of all nodes, and leaves no command running in an agent", async () => {
    expect(await plugin("bundle", "-o", "all.tar.gz")).toMatchObject({ code: 0 });
    expect((await run("tar", "tf", "all.tar.gz")).stdout).toMatch(/\ba\b[^]*\bb\b|\bb\b[^]*\ba\b/);
    const following = () => cluster.lab.machine.sh("pgrep -fc 'tethere[d] monitor' || true");
    const interrupted = run("timeout", "--signal=INT", "10", "kubectl", "tapwright", "monitor");
    await cluster.eventually(async () => expect(Number(await following())).toBeGreaterThanOrEqual(2));
    await interrupted;
    await cluster.eventually(async () => expect(Number(await following())).toBe(0), 30);
  });

  it("sets a time limit for a monitor that a plain kubectl exec has started", async () => {
    const argv = ["exec", "--namespace=kube-system", "daemonset/tapwright", "--", "tapwright", "monitor"];
    const { stderr } = await run("timeout", "--signal=INT", "10", "kubectl", ...argv);
    expect(stderr).toContain("stops after 600 s");
  });

  it("passes helm test", async () => {
    const { code, stdout, stderr } = await helm("test", "tapwright");
    expect(code, stdout + stderr + (await cluster.kubectl("logs", "-n", "kube-system", "tapwright-test"))).toBe(0);
  });

  it("finds a blocked tunnel port", async () => {
    const found = await whileDropping(["udp dport 4789"], failures);
    expect(found).toContainEqual(
      expect.objectContaining({ from: "a", to: "b", test: "pod", cause: expect.stringContaining("UDP port 4789") }),
    );
    expect(found.filter(({ from, to, test }) => from === to && test !== "dns")).toEqual([]);
  });

  it("finds an MTU black hole and the largest size that passes, and overlay.mtu mends it", async () => {
    // The kubelets must still reach the API server.
    await whileDropping(["udp dport 4789 ip length > 1400"], async () => {
      const found = await failures();
      expect(new Set(found.map(({ from, to, test, largest }) => [from, to, test, largest].join()))).toEqual(
        new Set(["a,b,mtu,1350", "b,a,mtu,1350"]),
      );
      await install({ overlay: { mtu: 1350 } });
      await cluster.eventually(async () => expect(await failures()).toEqual([]), 300);
    });
  });

  it("finds a cloud's source check", async () => {
    await install({ overlay: { mode: "direct" } });
    await pathsAre("direct");
    const found = await whileDropping(["ip saddr 10.244.0.0/16", "ip6 saddr fd10:244::/48"], failures);
    expect(found).toContainEqual(
      expect.objectContaining({
        from: "b",
        to: "a",
        test: "pod",
        cause: expect.stringContaining("source/destination check"),
      }),
    );
  });

  it("leaves no NIC with VPP after helm uninstall alone", async () => {
    expect(await helm("uninstall", "tapwright")).toMatchObject({ code: 0 });
    await cluster.eventually(async () =>
      expect(await cluster.lab.machine.sh("pgrep -c '^vpp_main$' || true")).toBe("0\n"),
    );
    expect(await cluster.lab.tcp("a", "ext", "203.0.113.2")).toMatchObject({ peer: "192.168.0.1" });
    expect(await cluster.lab.sh("a", "ip -d link show eth0")).toContain("veth");
  });
});
