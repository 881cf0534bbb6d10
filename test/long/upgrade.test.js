/** The working tree takes over a live node from each release, whose agent was killed and left everything. */

import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster, kernelNode } from "../rig/kernel-node.js";
import { ApiServer, nodeObject, serviceObjects } from "../rig/kubernetes.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { policyObject } from "../rig/policy-lab.js";
import { builtRelease, FIRST_RELEASE, LAST_RELEASE, RELEASES, usePackage } from "../rig/releases.js";
import { describeWithKubernetes, describeWithVpp } from "../rig/requirements.js";

const CLUSTER = { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/16", "fd10:96::/108"] };
const VIPS = ["10.96.1.1", "fd10:96::1:1"];
const PORT_MAPPINGS = [{ hostPort: 8443, containerPort: 8080, protocol: "tcp" }];

/** These are kept as they are. The flows are carried over into other maps, and any other map may be replaced. */
const LASTING_MAPS = ["affinities", "drops"];

/** The data of each record, by its path. */
async function records({ machine, runDir }) {
  const paths = (await machine.sh(`cd ${runDir}; find . -name '*.json' | sort`)).trim().split("\n");
  const read = async (path) => [path, JSON.parse(await machine.call("read", { path: `${runDir}/${path}` })).data];
  return Object.fromEntries(await Promise.all(paths.map(read)));
}

const without = (key, object) => Object.fromEntries(Object.entries(object).filter(([name]) => name !== key));

/** A record may gain entries. `config.json` is the running agent's own note, which each start replaces. */
async function expectKept(node, stored) {
  const loosened = (value) => {
    if (Array.isArray(value)) return expect.arrayContaining(value.map(loosened));
    if (value === null || typeof value !== "object") return value;
    return expect.objectContaining(
      Object.fromEntries(Object.entries(value).map(([key, each]) => [key, loosened(each)])),
    );
  };
  expect(await records(node)).toEqual(loosened(without("./config.json", stored)));
}

/** The kernel's id of each lasting map. The same id means the same map, with all that it holds. */
async function pinnedMaps({ machine, runDir }) {
  const script = `for pin in ${LASTING_MAPS.map((name) => `${runDir}/bpf/map_${name}_v1`).join(" ")}; do [ ! -e $pin ] || echo $pin $(bpftool map show pinned $pin | head -n 1); done`;
  return (await machine.sh(script)).split("\n").filter(Boolean);
}

/** Kills the released agent, and starts the working tree's. Gives what each of them reported. */
async function upgrade(node) {
  const before = await node.status();
  await node.stop("KILL");
  const { length } = await node.log();
  usePackage(node, ROOT);
  const after = await node.start();
  expect((await node.log()).slice(length)).not.toMatch(/"error"|damaged|is gone/);
  return [before, after].map(({ dataplane, pods, peers, services, problems }) => ({
    dataplane,
    // The counters of denials go on.
    pods: pods.map((pod) => without("denied", pod)),
    peers,
    services,
    problems,
  }));
}

function upgradeSuite(dataplane, release) {
  const build = labPerTest();

  async function releasedNode(changes) {
    const lab = await build({ nodes: ["a", "b"] });
    await lab.a.sh("ip route add 172.16.0.0/24 via 192.168.0.254 mtu 1300; sysctl -qw net.ipv4.conf.eth0.rp_filter=1");
    const original = await lab.a.state();
    usePackage(lab.a, await builtRelease(release));
    const ports = [{ port: 80, nodePort: 30001, backends: ["10.244.2.2:8080", "[fd10:244:0:2::2]:8080"] }];
    const settings = { cluster: CLUSTER, services: [{ name: "web", clusterIPs: VIPS, ports }], ...changes };
    const [a, b] = await cluster(lab, [dataplane, "kernel"], settings);
    const second = await a.addPod("second", { runtimeConfig: { portMappings: PORT_MAPPINGS } });
    for (const name of [b.pod.name, second.name]) await lab.backend(name, 8080);
    const expectRestored = async () => {
      expect(await a.cli("release")).toMatchObject({ code: 0 });
      await lab.eventually(async () => expect(await a.state()).toBe(original), 3);
      await lab.tcp("a", "ext", Lab.EXT[0]);
    };
    return { lab, a, b, second, expectRestored };
  }

  it("keeps records, pins, pods and connections", async () => {
    const policy = [{ action: "deny", protocol: "udp", ports: [9999] }];
    const { lab, a, b, second, expectRestored } = await releasedNode({ policy });
    const untranslated = [];
    for (const family of [0, 1]) {
      for (const [source, sink] of [
        [b.pod, a.pod],
        [a.pod, second],
        [{ name: "ext" }, a],
        [a, a.pod],
      ])
        untranslated.push(await lab.connect(source.name, sink.name, sink.addresses[family]));
    }
    const translated = await lab.dial(a.pod.name, VIPS[0], 80);
    const first = await translated.chat();
    const [stored, maps] = [await records(a), await pinnedMaps(a)];
    expect(Object.keys(stored)).toEqual(
      expect.arrayContaining([
        dataplane === "vpp" ? "./takeover.json" : "./ebpf.json",
        "./pods/1.json",
        "./pods/2.json",
      ]),
    );
    expect(maps).toHaveLength(dataplane === "ebpf" ? LASTING_MAPS.length : 0);

    const [before, after] = await upgrade(a);
    expect(after).toMatchObject(before);
    await expectKept(a, stored);
    expect(await pinnedMaps(a)).toEqual(expect.arrayContaining(maps));
    for (const connection of untranslated) await connection.exchange(300_000);
    // VPP is restarted once, and its translations go with it.
    if (dataplane === "ebpf") expect(await translated.chat()).toEqual({ ...first, intact: true });
    for (const family of [0, 1]) {
      expect(await lab.visit(a.pod.name, VIPS[family], 80)).toMatchObject({ backend: b.pod.name, intact: true });
      expect(await lab.visit("ext", a.addresses[family], 8443)).toMatchObject({ backend: second.name, intact: true });
      expect(await lab.delivers(b.pod.name, a.pod.name, a.pod.addresses[family], [100, 4000])).toBe(true);
      expect(await lab.delivers("ext", "a", a.addresses[family], [100], { port: 9999, tries: 1 })).toBe(false);
    }
    expect(await a.json("plan")).toMatchObject({ steps: [] });

    const third = await a.addPod("third");
    expect(new Set([a.pod, second, third].flatMap(({ addresses }) => addresses)).size).toBe(6);
    await a.removePod(second);
    await expectRestored();
  });

  it("releases a node that only that release has run on", async () => {
    const { a, expectRestored } = await releasedNode();
    await a.stop("KILL");
    usePackage(a, ROOT);
    await expectRestored();
  });
}

describe.each(RELEASES)("a node of %s", (release) => {
  describe("on eBPF", () => upgradeSuite("ebpf", release));
  describeWithVpp("on VPP", () => upgradeSuite("vpp", release));
  describeWithKubernetes("on Kubernetes", () => kubernetesSuite(release));
});

describeWithVpp(`a VPP that the manager of ${LAST_RELEASE} runs`, () => {
  const build = labPerTest();

  it("carries its translated connections on until the manager is replaced, and the key and the fence stay", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { a, b } = lab;
    usePackage(a, await builtRelease(LAST_RELEASE));
    await a.configure({ vpp: { manager: "external" } });
    await a.startManager();
    const services = [{ name: "web", clusterIPs: VIPS, ports: [{ port: 80, backends: ["10.244.2.2:8080"] }] }];
    const settings = {
      cluster: CLUSTER,
      services,
      vpp: { manager: "external" },
      wireguard: { enabled: true, strict: false },
    };
    await cluster(lab, ["vpp", "kernel"], settings);
    await lab.backend(b.pod.name, 8080);
    const client = await lab.dial(a.pod.name, VIPS[0], 80);
    const [first, { vpp, wireguard }] = [await client.chat(), await a.status()];
    await a.stop("KILL");
    usePackage(a, ROOT);
    await a.spawn();
    await lab.until(async () => (await a.status()).problems.join().includes("Replace the VPP manager"));
    expect([await a.vppPids(), await client.chat()]).toEqual([[vpp.pid], { ...first, intact: true }]);
    const untranslated = await lab.connect(b.pod.name, a.pod.name, a.pod.addresses[0]);

    await a.startManager();
    await a.stop("TERM", a.managers[0]);
    expect(await a.ready((status) => status.vpp.pid !== vpp.pid)).toMatchObject({ wireguard, problems: [] });
    await untranslated.exchange();
    expect(await lab.visit(a.pod.name, VIPS[0], 80)).toMatchObject({ intact: true });
    await lab.eventually(async () => expect(await a.json("plan")).toMatchObject({ steps: [] }));
    await lab.tcp("a", b.pod.name, b.pod.addresses[0]);
    expect(await a.cli("release")).toMatchObject({ code: 0 });
    expect(await a.sh("ip route show table all type unreachable")).toBe("");
  });

  it("is replaced by the new agent if the manager was upgraded first", async () => {
    const lab = await build();
    const { a } = lab;
    const old = await builtRelease(LAST_RELEASE);
    usePackage(a, old);
    await a.configure({ vpp: { manager: "external" } });
    await a.startManager();
    const first = await a.start();
    const pod = await a.addPod("pod");
    usePackage(a, ROOT);
    await a.startManager();
    await a.stop("TERM", a.managers[0]);
    const { vpp } = await a.ready((status) => status.vpp.pid !== first.vpp.pid);
    await a.stop("KILL");
    await a.spawn();
    expect(await a.ready((status) => status.vpp.pid !== vpp.pid)).toMatchObject({ problems: [] });
    await lab.tcp(pod.name, "ext", Lab.EXT[0]);
  });
});

function kubernetesSuite(release) {
  const build = labPerTest();

  it("goes on from the stored cluster while the API server is away", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { a, b } = lab;
    const api = await ApiServer.start(lab, { flags: { "disable-admission-plugins": "ServiceAccount" } });
    b.pod = await kernelNode(b, [a]);
    await lab.backend(b.pod.name, 8080);
    await api.apply(nodeObject(a), nodeObject(b), ...serviceObjects("web", 1, [b.pod]));
    await lab.machine.call("write", { path: "/run/lab/kubeconfig", text: await api.kubeconfig() });
    usePackage(a, await builtRelease(release));
    await a.configure({
      dataplane: "ebpf",
      nodes: undefined,
      cluster: CLUSTER,
      kubernetes: { kubeconfig: "/run/lab/kubeconfig" },
    });
    await a.start();
    const pod = await a.addPod("pod");
    const isIsolating = release !== FIRST_RELEASE;
    await api.apply(policyObject("default", "closed", { podSelector: {} }));
    const closed = await a.addPod("closed", { env: { CNI_ARGS: "K8S_POD_NAMESPACE=default;K8S_POD_NAME=closed" } });
    const isOpen = () => lab.delivers(b.pod.name, closed.name, closed.addresses[0], [9], { tries: 1 });
    await lab.eventually(async () => expect(await isOpen()).toBe(!isIsolating));
    await api.down();
    const stored = await records(a);
    expect("./isolation.json" in stored && "./kubernetes.json" in stored).toBe(isIsolating);
    expect(stored["./cluster.json"].nodes).toHaveLength(2);

    const [before, after] = await upgrade(a);
    // Each agent takes its own time to report that the API server is away.
    expect(after).toMatchObject(without("problems", before));
    expect(after.problems.filter((problem) => !problem.includes("ECONNREFUSED"))).toEqual([]);
    await expectKept(a, stored);
    expect(await isOpen()).toBe(!isIsolating);
    for (const address of VIPS)
      expect(await lab.visit(pod.name, address, 80)).toMatchObject({ backend: b.pod.name, intact: true });
  });
}
