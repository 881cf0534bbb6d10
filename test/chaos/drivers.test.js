import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { CLI } from "../rig/node.js";
import { describeWithVpp } from "../rig/requirements.js";
import { killVpp } from "../suites/crashes.js";

describeWithVpp("uplink drivers", () => {
  const build = labPerTest();
  const uplinks = (settings) => ({ uplinks: [{ name: "eth0", ...settings }] });
  const listen = async (lab) => {
    await lab.machine.sh("mkdir -p /run/lab");
    await lab.daemon("ext", [process.execPath, CLI, "selftest", "--listen"], "/run/lab/echo");
    await lab.until(() => lab.sh("ext", "ss -Hlun sport 7400"));
  };

  it.each(["af_packet", "af_xdp"])(
    "moves 100 MB by %s from a wire that leaves checksums unfinished",
    async (driver) => {
      const lab = await build({ nodes: ["a", "b"] });
      const before = await lab.a.state();
      const [a, b] = await cluster(lab, ["vpp", "kernel"], uplinks({ driver }));
      expect(await lab.sh("wire", "ethtool -k to-a")).toContain("tx-checksumming: on");
      expect(await a.vppctl("show hardware-interfaces host-eth0")).toMatch(
        driver === "af_xdp" ? /netdev wire0/ : /PACKET socket/,
      );
      for (const family of [0, 1])
        for (const [source, sink] of [
          ["ext", a],
          ["ext", a.pod],
          [b.pod.name, a.pod],
        ])
          await lab.tcp(source, sink.name, sink.addresses[family], 50_000_000);
      await (await killVpp(a))();
      await lab.tcp("ext", a.pod.name, a.pod.addresses[0]);
      expect((await a.cli("verify")).code).toBe(0);
      await a.stop();
      await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    },
  );

  it("matches af_xdp's queues, and leaves no program or setting behind after a kill", async () => {
    const lab = await build();
    const { a } = lab;
    await lab.sh(
      "wire",
      "ip link delete to-a; ip link add to-a numrxqueues 4 numtxqueues 4 master lan up type veth peer eth0 numrxqueues 4 numtxqueues 4 netns a",
    );
    await a.sh(`ip link set eth0 up; ip address add 192.168.0.1/24 dev eth0; ip route add default via ${Lab.RTR[0]}`);
    await lab.until(() => a.sh("ip -6 address show dev eth0 scope link -tentative"));
    const state = async () => [await a.state(), await a.sh("ethtool -l eth0")];
    const before = await state();
    await a.configure(uplinks({ driver: "af_xdp", rxQueues: 8 }));
    expect(await a.cli("check")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("rxQueues is 8, but the NIC has at most 4"),
    });
    await a.configure(uplinks({ driver: "af_xdp", rxQueues: 1 }));
    for (let round = 0; round < 2; round++) {
      const { vpp } = await a.start();
      expect(await lab.machine.sh(`nsenter --net=${a.runDir}/netns ethtool -l uplink0`)).toMatch(
        /Current[^]*RX:\s+1\n/,
      );
      for (let flow = 0; flow < 20; flow++) await lab.tcp("ext", "a", a.addresses[0], 1000);
      await a.stop("KILL");
      await a.signal("KILL", vpp.pid);
      expect((await a.cli("release")).code).toBe(0);
      await lab.eventually(async () => expect(await state()).toEqual(before), 3);
    }
  });

  it("passes af_xdp over at MTU 9000 and, when told to use it, lowers the MTU until release", async () => {
    const lab = await build();
    const { a } = lab;
    for (const name of ["a", "rtr"]) await lab.sh(name, "ip link set eth0 mtu 9000");
    const before = await a.state();
    await a.configure();
    expect(await a.json("check")).toMatchObject({
      uplinks: [{ driver: "af_packet" }],
      notes: [expect.stringContaining("not using af_xdp: MTU 9000 is above its 1774")],
    });
    await a.configure(uplinks({ driver: "af_xdp" }));
    await a.start();
    const mtus = async () =>
      (await Promise.all(["a", "pod"].map((name) => lab.ip(name, "link show eth0")))).map(([{ mtu }]) => mtu);
    const pod = await a.addPod("pod");
    expect(await mtus()).toEqual([1774, 1724]);
    for (const sink of [a, pod]) await lab.tcp("rtr", sink.name, sink.addresses[0]);
    await a.sh("ip link set eth0 mtu 9000");
    await lab.eventually(async () => expect(await mtus()).toEqual([1774, 1724]));
    await a.stop();
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it.each([
    ["avf", /dev_attach: \w.*VPP's log ends/],
    ["rdma", /refused the device. VPP's log ends:.*(RDMA|PCI address)/],
    ["virtio", /virtio_pci_create_v2: INVALID_INTERFACE.*ffff:ff:1f.7/],
    ["vmxnet3", /vmxnet3_create: INVALID_INTERFACE.*ffff:ff:1f.7/],
    ["silent", /show_version/],
  ])("rolls back when VPP refuses or ignores the attach call (%s)", async (DRIVER, report) => {
    const lab = await build();
    const { a } = lab;
    const before = await a.state();
    await a.configure({ ...uplinks({ driver: "af_xdp" }), vpp: { plugins: ["rdma", "vmxnet3"] } });
    await a.spawn({ DRIVER, NODE_OPTIONS: `--import=${ROOT}test/rig/failing-driver.js` });
    expect(await a.exit()).toBe(1);
    expect(await a.log()).toMatch(report);
    await lab.eventually(async () => expect([await a.state(), await a.vppPids()]).toEqual([before, []]), 3);
  });

  it("goes on to the next driver in auto, and says why", async () => {
    const lab = await build();
    const { a } = lab;
    const status = await a.start({ DRIVER: "avf", NODE_OPTIONS: `--import=${ROOT}test/rig/failing-driver.js` });
    expect(status.uplinks).toMatchObject([{ driver: "af_packet" }]);
    expect(await a.log()).toMatch(/eth0: af_xdp failed, so the next driver is tried: .*dev_attach/);
    await lab.tcp("ext", "a", a.addresses[0]);
  });

  it("finds uplinks by MAC, range and default route, also while VPP holds them", async () => {
    const lab = await build();
    const { a } = lab;
    await a.sh(
      "ip link add eth1 up type veth peer eth2; ip link set eth2 up; ip address add 172.20.0.1/24 dev eth1; ip address add 172.20.1.1/24 dev eth2",
    );
    const named = async (match) => {
      await a.configure({ uplinks: [{ match }] });
      const { uplinks: found, problems } = await a.json("check");
      return found?.[0].name ?? problems[0];
    };
    expect(await named({ mac: a.nicMac.toUpperCase() })).toBe("eth0");
    expect(await named({ cidr: "172.20.0.0/24" })).toBe("eth1");
    expect(await named({ cidr: "172.20.0.0/16" })).toMatch(/matches eth\d and eth\d/);
    expect(await named({ pci: "3b:00.1" })).toContain("matches no interface");
    expect(await named({ defaultRoute: true })).toBe("eth0");
    const { vpp } = await a.start();
    await a.sh("ip route del default; ip -6 route del default");
    expect(await a.reload({ logLevel: "debug" })).toContain("reloaded");
    await a.stop("KILL");
    expect((await a.start()).vpp.pid).toBe(vpp.pid);
  });

  it.each(["vpp", "ebpf"])(
    "selftest passes on a sound %s node, and fails where full-size packets are lost",
    async (dataplane) => {
      const lab = await build();
      const { a } = lab;
      await a.configure({ dataplane });
      await a.start();
      const selftest = (peer) => a.cli("selftest", "--peer", peer, "--megabytes", "5", "--json");
      expect(await selftest(Lab.EXT[0])).toMatchObject({ code: 1, stderr: expect.stringContaining("--listen") });
      await listen(lab);
      for (const peer of Lab.EXT)
        expect(JSON.parse((await selftest(peer)).stdout).checks.map(({ ok }) => ok)).toEqual(Array(10).fill(true));
      await lab.sh(
        "rtr",
        "nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; }; add rule ip t c ip protocol udp ip length 1500 drop'",
      );
      const failed = JSON.parse((await selftest(Lab.EXT[0])).stdout).checks.filter(({ ok }) => !ok);
      expect(failed.map(({ check }) => check)).toContain("host: UDP at the full MTU");
      expect((await a.status()).pods).toEqual([]);
    },
  );

  it("passes the hardware kit with af_xdp, which frees the NIC when its terminal hangs up, and when it is stuck", async () => {
    const lab = await build();
    const { a, machine } = lab;
    await listen(lab);
    const before = await a.state();
    const kit = (...more) => [
      process.execPath,
      `${ROOT}test/hardware/main.js`,
      "--driver",
      "af_xdp",
      "--peer",
      Lab.EXT[0],
      "--pod-cidr",
      a.podCidrs[0],
      "--report",
      "/run/lab/report",
      ...more,
    ];
    expect(await machine.run([...a.enter, ...kit()])).toMatchObject({
      code: 2,
      stderr: expect.stringContaining("--nic"),
    });
    const { code, stdout } = await machine.run([...a.enter, ...kit("--nic", "eth0", "--megabytes", "10")]);
    expect(code, stdout).toBe(0);
    const junit = await machine.sh(
      `/usr/bin/python3 -c 'import xml.etree.ElementTree as x; s = x.parse("/run/lab/report/junit.xml").getroot(); print(s.get("failures"), len(s.findall("testcase")))'`,
    );
    expect(junit).toBe("0 10\n");
    expect(await machine.call("read", { path: "/run/lab/report/report.md" })).toMatch(/\| vpp \| 26\.06/);

    for (const [signal, deadMan] of [
      ["HUP", "900"],
      ["STOP", "12"],
    ]) {
      const log = `/run/lab/kit-${signal}`;
      const pid = await lab.daemon("a", kit("--nic", "eth0", "--dead-man", deadMan), log);
      await lab.until(async () => (await machine.call("read", { path: log })).includes("passed: takeover"));
      expect(await a.state()).not.toBe(before);
      await a.signal(signal, pid);
      await lab.eventually(async () => expect(await a.state()).toBe(before), 30);
      await lab.until(async () => (await machine.run(["pgrep", "-f", "release --run-di[r]"])).code === 1);
    }
  });
});
