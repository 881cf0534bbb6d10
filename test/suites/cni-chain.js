/** The plugin among others, as a runtime calls it, and what a pod's annotations ask of it. */
import { expect, it } from "vitest";
import { RUNTIME } from "../rig/cluster/requirements.js";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";

const [BIN, CONF] = ["/run/lab/cni/bin", "/run/lab/cni/conf"];
const FOLDERS = ["--bin-dir", BIN, "--conf-dir", CONF];
const BITS_A_SECOND = 16_000_000;
const SIZE = 1_000_000;
/** containerd writes the keys so, and has no burst to give. */
const LIMITS = {
  IngressRate: BITS_A_SECOND,
  IngressBurst: 2 ** 32 - 1,
  EgressRate: BITS_A_SECOND,
  EgressBurst: 2 ** 32 - 1,
};

/** Runs the plugins of the first network config in order. Gives the last result, or the first error. */
async function callNetwork({ machine, name: node }, command, pod, capabilities = {}) {
  const network = JSON.parse(await machine.sh(`cat "$(ls ${CONF}/* | head -n 1)"`));
  const env = {
    CNI_COMMAND: command,
    CNI_CONTAINERID: pod,
    CNI_NETNS: `/run/netns/${pod}`,
    CNI_IFNAME: "eth0",
    CNI_PATH: BIN,
  };
  let prevResult;
  if (command === "ADD") await machine.sh(`ip netns add ${pod}`);
  for (const plugin of network.plugins) {
    const runtimeConfig = Object.fromEntries(
      Object.entries(capabilities).filter(([key]) => plugin.capabilities?.[key]),
    );
    const stdin = JSON.stringify({
      ...plugin,
      name: network.name,
      cniVersion: network.cniVersion,
      prevResult,
      runtimeConfig,
    });
    const { code, stdout } = await machine.run([`${BIN}/${plugin.type}`], { stdin, env, name: node });
    prevResult = stdout ? JSON.parse(stdout) : {};
    if (code !== 0) break;
  }
  return { ...prevResult, addresses: prevResult.ips?.map(({ address }) => address.split("/")[0]) };
}

export function cniChainSuite(dataplane, boot) {
  const build = labPerTest(boot);

  async function node(chained) {
    const lab = await build();
    const a = await lab.a.configure({ dataplane, cni: { chained: JSON.stringify(chained) } });
    await a.cli("cni", "install", ...FOLDERS);
    for (const { type } of chained) await lab.machine.sh(`cp ${RUNTIME}/usr/lib/cni/${type} ${BIN}`);
    await a.start();
    return { lab, a };
  }

  it("limits a pod's bandwidth in each direction, on every way, and puts the limits back", async () => {
    const { lab, a } = await node([]);
    const { IngressRate, IngressBurst, EgressRate, EgressBurst } = LIMITS;
    const receiver = await callNetwork(a, "ADD", "receiver", { bandwidth: { IngressRate, IngressBurst } });
    const sender = await callNetwork(a, "ADD", "sender", { bandwidth: { EgressRate, EgressBurst } });
    const free = await a.addPod("free");
    /** The receiving kernel is the witness: the bytes arrive whole, and no sooner than the rate lets them. */
    const expectLimited = async (source, sink, address) => {
      const start = performance.now();
      await lab.tcp(source, sink, address, SIZE);
      expect((performance.now() - start) / 1000, `${source} to ${sink}`).toBeGreaterThan(
        (0.85 * SIZE * 8) / BITS_A_SECOND,
      );
    };
    await expectLimited("free", "receiver", receiver.addresses[0]);
    await expectLimited("sender", "free", free.addresses[1]);
    await expectLimited("receiver", "ext", Lab.EXT[1]);
    await expectLimited("a", "sender", sender.addresses[0]);
    expect(await lab.sh("free", "tc qdisc")).not.toContain("tbf");
    expect(await lab.sh("receiver", "tc qdisc")).toMatch(/tbf \S+ dev twifb\d+ root .*rate 16Mbit/);

    await lab.sh("receiver", "tc qdisc delete dev eth0 clsact");
    await lab.sh("sender", "tc qdisc replace dev eth0 root tbf rate 10gbit burst 1mb limit 1mb");
    await a.stop("KILL");
    await a.start();
    await expectLimited("free", "receiver", receiver.addresses[0]);
    await expectLimited("sender", "free", free.addresses[1]);
    expect(await a.json("verify")).toMatchObject({ ok: true });
    await callNetwork(a, "DEL", "receiver");
    expect((await lab.ip("receiver", "link")).map(({ ifname }) => ifname)).toEqual(["lo"]);
  });

  it("works with the standard plugins after it, and names what cannot work", async () => {
    const { lab, a } = await node([
      { type: "tuning", sysctl: { "net.core.somaxconn": "500" } },
      { type: "portmap", capabilities: { portMappings: true } },
      { type: "bandwidth", capabilities: { bandwidth: true } },
    ]);
    const portMappings = [{ hostPort: 8000, containerPort: 8080, protocol: "tcp" }];
    expect(await callNetwork(a, "ADD", "pod", { portMappings })).toMatchObject({ addresses: { length: 2 } });
    expect(await lab.sh("pod", "sysctl -n net.core.somaxconn")).toBe("500\n");
    await lab.backend("pod", 8080);
    expect(await lab.visit("ext", a.addresses[0], 8000, { size: SIZE })).toMatchObject({
      backend: "pod",
      intact: true,
    });

    const refusal = async (name, capabilities) => (await callNetwork(a, "ADD", name, capabilities)).msg;
    expect(await refusal("limited", { bandwidth: LIMITS })).toContain("the chained plugin bandwidth");
    expect(await a.status()).toMatchObject({ ready: true, pods: { length: 1 }, problems: [] });
  });

  it("lets the pods be deleted after an uninstall, and then leaves nothing", async () => {
    const { lab, a } = await node([]);
    for (const pod of ["one", "two"]) await callNetwork(a, "ADD", pod);
    for (let round = 0; round < 2; round++) expect(await a.cli("uninstall", ...FOLDERS)).toMatchObject({ code: 0 });
    expect([await a.exit(), await lab.machine.sh(`ls -A ${a.runDir}`)]).toEqual([0, ""]);
    expect(await callNetwork(a, "ADD", "three")).toMatchObject({
      msg: expect.stringContaining("has been uninstalled"),
    });
    // The last is a sandbox that pod two had before a reboot.
    for (const pod of ["one", "one", "three", "two", "earlier"])
      expect(await callNetwork(a, "DEL", pod)).not.toHaveProperty("code");
    await lab.eventually(async () => expect(await lab.machine.sh(`find ${BIN} ${CONF} -mindepth 1`)).toBe(""), 30);
  });

  it("keeps a plugin that is installed just after the last pod of an uninstall has gone", async () => {
    const { lab, a } = await node([]);
    await callNetwork(a, "ADD", "one");
    await a.cli("uninstall", ...FOLDERS);
    await callNetwork(a, "DEL", "one");
    const isWaiting = async () => (await lab.machine.sh("pgrep -x tapwright -r S || true")) !== "";
    expect(await isWaiting()).toBe(true);
    expect(await a.cli("cni", "install", ...FOLDERS)).toMatchObject({ code: 0 });
    await lab.until(async () => !(await isWaiting()), 30);
    expect(await lab.machine.sh(`ls -A ${BIN}; ls -A ${CONF}`)).toBe("tapwright\n10-tapwright.conflist\n");
  });
}
