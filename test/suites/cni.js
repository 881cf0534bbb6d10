import { expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";

/** The CNI plugin against one dataplane. `footprint` describes all that pods make the node hold. */
export function cniSuite(dataplane, footprint) {
  const shared = sharedLab(namespaces, { periodicPass: false }, async ({ a }) => {
    await a.configure({ dataplane, maxPods: 4 });
    await a.start();
    const bystander = await a.addPod("bystander");
    return { a, bystander, baseline: await footprint(a) };
  });

  async function expectBaseline() {
    const { lab, a, bystander, baseline } = shared;
    expect(await footprint(a)).toEqual(baseline);
    expect((await a.status()).pods).toHaveLength(1);
    await lab.tcp("a", bystander.name, bystander.addresses[0], 1000);
  }

  it("is installed as a static program, with a network config that points at this agent", async () => {
    const { a, lab } = shared;
    expect((await a.cli("cni", "install", "--bin-dir", "/run/lab/bin", "--conf-dir", "/run/lab/net.d")).code).toBe(0);
    const network = JSON.parse(await lab.machine.sh("cat /run/lab/net.d/*.conflist"));
    expect(network.plugins).toEqual([
      { type: "tapwright", socket: `${a.runDir}/cni.sock`, capabilities: { portMappings: true, bandwidth: true } },
    ]);
    // In a root with no loader and no libraries.
    const version = await lab.machine.sh(
      `echo '{"cniVersion":"0.4.0"}' | CNI_COMMAND=VERSION chroot /run/lab/bin /tapwright`,
    );
    expect(JSON.parse(version)).toEqual({
      cniVersion: "0.4.0",
      supportedVersions: ["0.3.1", "0.4.0", "1.0.0", "1.1.0"],
    });
  });

  it("gives the first pod the third address of each range, and the MTU less the tunnel's 50", async () => {
    expect(shared.bystander.result).toMatchObject({
      cniVersion: "1.1.0",
      interfaces: [{ name: "eth0", sandbox: "/run/netns/bystander", mtu: 1450 }],
      ips: [
        { address: "10.244.1.2/32", interface: 0 },
        { address: "fd10:244:0:1::2/128", interface: 0 },
      ],
      routes: [{ dst: "0.0.0.0/0" }, { dst: "::/0" }],
    });
    expect(await shared.lab.ip("bystander", "link show eth0")).toMatchObject([{ mtu: 1450 }]);
  });

  it.each(["0.3.1", "0.4.0", "1.0.0"])("answers in version %s, and the same when asked twice", async (cniVersion) => {
    const { a, lab } = shared;
    await lab.machine.sh("ip netns add old");
    const first = await a.cni("ADD", "old", { cniVersion });
    expect(first.output.cniVersion).toBe(cniVersion);
    expect(first.output.ips.map(({ version }) => version)).toEqual(
      cniVersion === "1.0.0" ? [undefined, undefined] : ["4", "6"],
    );
    expect(await a.cni("ADD", "old", { cniVersion })).toEqual(first);
    expect((await a.cni("CHECK", "old", { cniVersion, prevResult: first.output })).code).toBe(
      cniVersion === "0.3.1" ? 1 : 0,
    );
    await a.removePod({ name: "old" });
    await expectBaseline();
  });

  it("fails CHECK for a pod that is unknown or has lost its address", async () => {
    const { a, lab } = shared;
    expect((await a.cni("CHECK", "stranger")).output.code).toBe(3);
    const pod = await a.addPod("damaged");
    // Until the repair comes round, which may be before the first try.
    await lab.until(async () => {
      await lab.sh("damaged", "ip -4 address flush dev eth0");
      return /pod-link/.test((await a.cni("CHECK", "damaged")).output?.msg);
    });
    await a.removePod(pod);
  });

  it("deletes again and again, also when the namespace has gone first", async () => {
    const { a, lab } = shared;
    await a.addPod("killed");
    await lab.machine.sh("ip netns delete killed");
    for (const env of [{}, {}, { CNI_NETNS: "" }])
      expect(await a.cni("DEL", "killed", { env })).toEqual({ code: 0, output: undefined });
    await expectBaseline();
  });

  it("collects the pods that the runtime no longer lists, on its own network only", async () => {
    const { a, lab } = shared;
    await a.addPod("orphan");
    expect((await a.cni("GC")).output.code).toBe(7);
    expect((await a.cni("GC", undefined, { name: "other", "cni.dev/valid-attachments": [] })).code).toBe(0);
    expect((await a.status()).pods).toHaveLength(2);
    expect(
      (await a.cni("GC", undefined, { "cni.dev/valid-attachments": [{ containerID: "bystander", ifname: "eth0" }] }))
        .code,
    ).toBe(0);
    expect(await lab.ip("orphan", "link")).toHaveLength(1);
    await expectBaseline();
  });

  it("refuses bad requests by name and leaks nothing", async () => {
    const { a, lab } = shared;
    await lab.machine.sh("ip netns add busy; ip -n busy link add eth0 type bridge");
    for (const [options, code, message] of [
      [{}, 4, /already has eth0/],
      [{ env: { CNI_NETNS: "/run/netns/absent" } }, 4, /not a network namespace/],
      [{ env: { CNI_NETNS: "/proc/self/ns/uts" } }, 4, /not a network namespace/],
      [{ env: { CNI_NETNS: "/run/netns/a", CNI_IFNAME: "eth9" } }, 4, /host's own/],
      [{ env: { CNI_CONTAINERID: "../../x" } }, 4, /CNI_CONTAINERID is not valid/],
      [{ env: { CNI_IFNAME: "a-name-too-long-for-linux" } }, 4, /CNI_IFNAME is not valid/],
      [{ cniVersion: "0.2.0" }, 1, /not supported/],
      [{ name: undefined }, 7, /name/],
      [{ socket: "/run/lab/nobody.sock" }, 11, /not running/],
    ]) {
      expect(await a.cni("ADD", "busy", options)).toMatchObject({
        code: 1,
        output: { code, msg: expect.stringMatching(message) },
      });
    }
    expect(await lab.ip("busy", "-d link show eth0")).toMatchObject([{ linkinfo: { info_kind: "bridge" } }]);
    await expectBaseline();
  });

  it("leaks nothing when ADD fails midway", async () => {
    const { a, lab } = shared;
    await lab.machine.sh("ip netns add hostile");
    // A well-formed name that Linux refuses only as it registers the device, after the pod has been recorded.
    const { output } = await a.cni("ADD", "hostile", { env: { CNI_IFNAME: "default" } });
    expect(output).toMatchObject({ code: 999, msg: expect.stringMatching(/^pod-(port|veth)/) });
    expect(await lab.ip("hostile", "link")).toHaveLength(1);
    await expectBaseline();
  });

  it("serves pods that arrive at once, and fails only the one that does not fit", async () => {
    const { a, lab } = shared;
    const outcomes = await Promise.allSettled(["p1", "p2", "p3", "p4"].map((name) => a.addPod(name)));
    const pods = outcomes.flatMap(({ value }) => value ?? []);
    expect(outcomes.flatMap(({ reason }) => reason?.message ?? [])).toEqual([expect.stringContaining("maxPods is 4")]);
    expect(new Set(pods.flatMap(({ addresses }) => addresses)).size).toBe(6);
    for (const pod of pods) await lab.tcp("bystander", pod.name, pod.addresses[1], 1000);
    await Promise.all(pods.map((pod) => a.removePod(pod)));
    await expectBaseline();
  });

  it("is back at its baseline after many rounds of ADD and DEL", { timeout: 900_000 }, async () => {
    const { a, lab } = shared;
    const descriptors = async () => Number(await lab.machine.sh(`ls /proc/${a.pid}/fd | wc -l`));
    // The agent opens the log of flows once, when it has a first flow to read.
    await expectBaseline();
    expect((await a.cli("flows")).stdout).toMatch(/allowed tcp node a/);
    const before = await descriptors();
    await lab.machine.sh("ip netns add churn");
    for (let round = 0; round < Number(process.env.TAPWRIGHT_CHURN ?? 40); round++) {
      for (const command of ["ADD", "DEL"]) expect(await a.cni(command, "churn")).toMatchObject({ code: 0 });
    }
    await expectBaseline();
    expect((await a.cli("flows")).code).toBe(0);
    await lab.eventually(async () => expect(await descriptors()).toBeLessThanOrEqual(before));
  });

  it("loses only the pod whose record was truncated, and says so in STATUS while it is down", async () => {
    const { a, lab } = shared;
    const pod = await a.addPod("truncated");
    expect((await a.cni("STATUS")).code).toBe(0);
    await a.stop("KILL");
    expect((await a.cni("STATUS")).output.code).toBe(50);
    await lab.machine.sh(`truncate -s 40 $(grep -l truncated ${a.runDir}/pods/*)`);
    await a.start();
    expect(await a.log()).toMatch(/pods\/2\.json is damaged/);
    await a.removePod(pod);
    await expectBaseline();
  });
}
