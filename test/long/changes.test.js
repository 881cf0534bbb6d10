/** How a running node takes what changes around it: its config, its peers, its host and its view of the pods. */
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

const build = labPerTest();
const POD_RANGES = ["10.244.0.0/16", "fd10:244::/48"];
const web = (backend, more) => ({
  name: "web",
  clusterIPs: ["10.96.0.1"],
  ports: [{ port: 80, backends: [`${backend}:8080`], ...more }],
});

function changeSuite(dataplane) {
  /** Without the periodic resync, so that each change has to be right by itself. */
  async function running(kinds = [dataplane], changes = {}) {
    const lab = await build({ nodes: ["a", "b", "c"].slice(0, kinds.length), periodicPass: false });
    await cluster(lab, kinds, changes);
    return lab;
  }

  it("turns services on and off by reload, in the same dataplane", async () => {
    const off = { masquerade: { enabled: false }, cluster: { podCidrs: POD_RANGES }, services: [] };
    const lab = await running([dataplane], off);
    const { a } = lab;
    const pids = await a.vppPids();
    const on = {
      cluster: { podCidrs: POD_RANGES, serviceCidrs: ["10.96.0.0/12"] },
      services: [web(a.pod.addresses[0])],
    };
    await lab.backend(a.pod.name, 8080);
    for (const changes of [on, off, on]) {
      expect(await a.reload(changes)).toContain("reloaded");
      if (changes === on)
        expect(await lab.visit("a", "10.96.0.1", 80, { size: 100_000 })).toMatchObject({ intact: true });
      await lab.tcp(a.pod.name, "ext", Lab.EXT[0], 100_000);
      expect(await a.json("verify")).toMatchObject({ ok: true });
    }
    expect([await a.vppPids(), (await a.log()).match(/ready on/g).length]).toEqual([pids, 1]);
  });

  it("applies nothing of a refused reload, and says so everywhere until the file is mended", async () => {
    const lab = await running();
    const { a } = lab;
    const good = a.config;
    const refusedGauge = async () => /^tapwright_config_refused (\d)/m.exec((await a.get("/metrics")).body)[1];
    expect(await a.reload({ services: [web(a.pod.addresses[0])], http: { port: 9000 } })).toContain("kept the running");
    expect(await a.json("status")).toMatchObject({
      services: [],
      problems: [expect.stringContaining("http changes only with a restart")],
    });
    expect(await refusedGauge()).toBe("1");
    expect((await a.json("plan")).warnings).toEqual([expect.stringMatching(/not what the agent runs.*http changes/)]);
    expect((await a.json("verify")).checks[0]).toMatchObject({ check: "config", differences: { length: 1 } });
    await lab.machine.call("write", { path: a.file, text: "nodes: [" });
    await lab.eventually(async () => expect((await a.json("status")).problems.join()).toMatch(/refused.*line 1/));
    expect(await a.reload({ ...good, services: undefined, http: undefined })).toContain("reloaded");
    await lab.eventually(async () => expect([(await a.status()).problems, await refusedGauge()]).toEqual([[], "0"]));
    expect(await a.json("verify")).toMatchObject({ ok: true });
  });

  it("reaches a peer that is replaced under a new name, at the same address and at another", async () => {
    const lab = await running([dataplane, "ebpf", "ebpf"]);
    const { a, b, c } = lab;
    await lab.forgetPodRoutes();
    await c.removePod(c.pod);
    for (const [machine, name] of [
      [b, "renamed"],
      [c, "moved"],
    ]) {
      for (const node of [b, c]) await node.cli("release");
      const nodes = [a.entry, { name, addresses: machine.addresses, podCidrs: b.podCidrs }];
      await machine.configure({ ...machine.config, node: name, nodes });
      await machine.start();
      const pod = await machine.addPod(name);
      expect(await a.reload({ nodes })).toContain("reloaded");
      for (const address of pod.addresses) await lab.tcp(a.pod.name, name, address, 100_000);
    }
  });

  it("makes no full pass for links that are not its own, and still follows their addresses and routes", async () => {
    const lab = await running();
    const { a } = lab;
    // The uplink's own events at the start have led to full passes, and a scrape may be a second old.
    const settled = () => sleep(2500).then(() => a.fullPasses());
    const before = await settled();
    await a.sh(`for n in $(seq 20); do
      ip link add v$n up type veth peer name w$n; ip link set w$n up; ip address add 172.20.$n.1/24 dev v$n
      ip route add 172.21.$n.0/24 via 172.20.$n.2; sleep 0.02; [ $n = 20 ] || ip link delete v$n; done`);
    expect([await settled(), (await a.json("plan")).steps]).toEqual([before, []]);
    await lab.tcp(a.pod.name, "a", "172.20.20.1", 10_000);
  });

  it("keeps a pod whose namespace it cannot see, as a named problem, and forgets one that is gone", async () => {
    const lab = await running();
    const { a } = lab;
    const { enter } = a;
    await a.addPod("named", {
      env: { CNI_ARGS: "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=cart-0;K8S_POD_UID=1-2" },
    });
    const connection = await lab.connect("a", a.pod.name, a.pod.addresses[0]);
    await a.stop("KILL");
    a.enter = [...enter, "sh", "-c", 'mount -t tmpfs none /run/netns; exec "$@"', "sh"];
    const { pods, problems } = await a.start();
    expect(pods).toContainEqual(expect.objectContaining({ namespace: "shop", name: "cart-0", uid: "1-2" }));
    expect(problems).toContainEqual(expect.stringContaining("/run/netns/named of pod shop/cart-0 cannot be seen"));
    await connection.exchange();
    await a.stop("KILL");
    await lab.machine.sh("ip netns delete named");
    a.enter = enter;
    expect(await a.start()).toMatchObject({ pods: [{ containerId: a.pod.name }], problems: [] });
    await connection.exchange();
  });

  it("refuses a second agent with another runDir", async () => {
    const lab = await running();
    const { a } = lab;
    const second = { ...a.config, runDir: "/run/lab/second", http: { port: 0 } };
    await lab.machine.call("write", { path: "/run/lab/second.yaml", text: JSON.stringify(second) });
    const run = (command) => lab.machine.run([...a.enter, ...a.command, command, "-c", "/run/lab/second.yaml"]);
    expect(await run("run")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`(pid ${a.pid}), with the runDir ${a.runDir}`),
    });
    expect(await run("release")).toMatchObject({ code: 0 });
    await lab.tcp("ext", a.pod.name, a.pod.addresses[0], 10_000);
    expect(await a.json("verify")).toMatchObject({ ok: true });
  });

  return running;
}

describe("an eBPF node", () => {
  const running = changeSuite("ebpf");

  it("fails the ADD of a pod whose host port cannot be programmed, and serves the next pod", async () => {
    const lab = await running();
    const { a } = lab;
    await a.sh(`bpftool map freeze pinned ${a.runDir}/bpf/map_frontends_v1; true`);
    await lab.machine.sh("ip netns add ported");
    const { output } = await a.cni("ADD", "ported", {
      runtimeConfig: { portMappings: [{ hostPort: 8080, containerPort: 80 }] },
    });
    expect([output.msg, (await lab.ip("ported", "link")).length]).toEqual([
      expect.stringMatching(/^table-frontends tcp/),
      1,
    ]);
    await a.addPod("plain");
    expect(await a.status()).toMatchObject({ pods: { length: 2 }, problems: [] });
  });
});

describeWithVpp("a VPP node", () => {
  const running = changeSuite("vpp");

  it("adds one NodePort and removes another in one reload", async () => {
    const lab = await running();
    const { a } = lab;
    const withNodePorts = (...numbers) =>
      numbers.map((nodePort) => ({ ...web(a.pod.addresses[0], { nodePort, port: nodePort }), name: `s${nodePort}` }));
    await lab.backend(a.pod.name, 8080);
    await a.reload({ services: withNodePorts(30_001, 30_002) });
    await a.reload({ services: withNodePorts(30_002, 30_003) });
    expect((await a.json("verify")).ok).toBe(true);
    expect(await lab.visit("ext", a.addresses[0], 30_003)).toMatchObject({ intact: true });
    await expect(lab.visit("ext", a.addresses[0], 30_001)).resolves.toMatchObject({ error: "ECONNREFUSED" });
  });

  it("adopts VPP when the uplink is only named in another way", async () => {
    const { a } = await running();
    const pids = await a.vppPids();
    await a.stop("KILL");
    await a.configure({ ...a.config, uplinks: [{ match: { mac: a.nicMac } }], logLevel: "debug" });
    await a.start();
    expect(await a.vppPids()).toEqual(pids);
  });
});
