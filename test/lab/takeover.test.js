import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("taking the uplink", () => {
  const build = labPerTest();

  it("routes as Linux did, by metric, on-link and multipath, and restores all of it", async () => {
    const lab = await build({ nodes: ["a", "b", "c"] });
    const { a } = lab;
    for (const node of [lab.b, lab.c])
      await node.sh(
        "for address in 172.16.1.1 172.16.2.1 172.16.3.1 fd16:1::1 fd16:2::1 fd16:3::1; do ip address add $address dev lo; done",
      );
    await lab.b.sh("ip address add 172.31.0.1/32 dev eth0; ip address add fd31::1/128 dev eth0 nodad");
    await a.sh(`ip -batch - <<END
      link set eth0 mtu 1400 group 7 promisc on
      link property add dev eth0 altname enp0s9
      address add 192.168.0.50/32 dev eth0 label eth0:vip
      address add 192.168.0.51/24 dev eth0 valid_lft 900 preferred_lft 800
      address add fd00::51/128 dev eth0 nodad noprefixroute
      route add 172.16.1.0/24 via 192.168.0.2 metric 10 mtu 1300
      route add 172.16.1.0/24 via 192.168.0.3 metric 20
      route add 172.16.2.0/24 via 172.31.0.1 dev eth0 onlink
      route add 172.16.3.0/24 nexthop via 192.168.0.2 weight 3 nexthop via 192.168.0.3
      route add fd16:1::/64 via fe80::5054:ff:fe00:2 dev eth0 metric 10 pref high
      route add fd16:1::/64 via fd00::3 metric 20 expires 900
      route add fd16:2::/64 via fd31::1 dev eth0 onlink src fd00::1
      route add fd16:3::/64 nexthop via fd00::2 nexthop via fd00::3
      route add blackhole 172.16.9.0/24
      neigh add 192.168.0.3 lladdr 52:54:00:00:00:03 dev eth0
END
      sysctl -qw net.ipv6.conf.eth0.hop_limit=33 net.ipv4.neigh.eth0.gc_stale_time=77 net.ipv6.conf.eth0.mtu=1350`);
    const before = await a.state();
    await a.configure({ nodes: [a.entry], uplinks: [{ name: "enp0s9" }] });
    await a.start();
    const pod = await a.addPod("pod");
    expect(await a.json("plan")).toMatchObject({ steps: [] });
    for (const address of ["172.16.1.1", "172.16.2.1", "fd16:1::1", "fd16:2::1"]) {
      for (const source of ["a", "pod"])
        expect(await lab.delivers(source, "b", address), `${source} to ${address}`).toBe(true);
    }
    for (const address of ["192.168.0.50", "192.168.0.51", "fd00::51"]) await lab.tcp("b", "a", address);
    await lab.tcp("a", "c", "192.168.0.3");
    expect(await a.vppctl("show ip fib 172.16.3.0/24")).toMatch(
      /weight=3[^]*192\.168\.0\.2[^]*weight=1[^]*192\.168\.0\.3/,
    );
    for (const address of ["172.16.3.1", "fd16:3::1"]) {
      const shares = await Promise.all(["b", "c"].map((name) => lab.capture(name, "eth0")));
      await lab.sh(
        pod.name,
        `/usr/bin/python3 -c 'import socket\nfor port in range(2000, 2100): socket.socket(${address.includes(":") ? 10 : 2}, 2).sendto(b"spread", ("${address}", port))'`,
      );
      for (const frames of shares)
        expect((await frames()).filter((frame) => frame.includes("spread")).length, address).toBeGreaterThan(5);
    }
    expect(await a.stop()).toBe(0);
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it("reaches its pods on a network with no gateway, entered with nsenter", async () => {
    const lab = await build();
    const { a } = lab;
    a.enter = ["nsenter", "--net=/run/netns/a"];
    await a.sh("ip route del default; ip -6 route del default");
    const before = await a.state();
    await a.start();
    for (const address of (await a.addPod("pod")).addresses) await lab.tcp("a", "pod", address);
    expect(await a.json("plan")).toMatchObject({ steps: [] });
    expect(await a.stop("INT")).toBe(0);
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it("takes two uplinks, each with a tap of its own", async () => {
    const lab = await build();
    const { a } = lab;
    await lab.machine.sh(`ip netns add side; ip -n a link add eth1 up type veth peer name eth0 netns side
      ip -n a address add 172.20.0.1/24 dev eth1; ip -n side address add 172.20.0.2/24 dev eth0
      ip -n side link set eth0 up; ip -n side route add default via 172.20.0.1`);
    await lab.until(() => a.sh("ip -6 address show dev eth1 scope link -tentative"));
    const before = await a.state();
    await a.configure({ uplinks: [{ name: "eth0" }, { name: "eth1" }] });
    await a.start();
    const pod = await a.addPod("pod");
    expect(await a.vppctl("show interface address tap1")).toContain("unnumbered, use host-eth1");
    for (const source of ["a", pod.name])
      for (const flow of [
        ["side", "172.20.0.2"],
        ["ext", Lab.EXT[0]],
      ])
        await lab.tcp(source, ...flow);
    await lab.tcp("side", "a", "172.20.0.1");
    expect((await a.cli("verify")).code).toBe(0);
    await a.stop();
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it.each([
    [
      "IPv4 only, with IPv6 turned off",
      "sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1",
      0,
    ],
    ["IPv6 only", "ip -4 address flush dev eth0", 1],
  ])("serves a node that has %s", async (_, prepare, family) => {
    const lab = await build();
    const { a } = lab;
    await a.sh(prepare);
    const before = await a.state();
    const only = (values) => [values[family]];
    await a.configure({
      cluster: undefined,
      nodes: [{ name: "a", addresses: only(a.addresses), podCidrs: only(a.podCidrs) }],
    });
    await a.start();
    const [address] = (await a.addPod("pod")).addresses;
    for (const flow of [
      ["a", "ext", Lab.EXT[family]],
      ["a", "pod", address],
      ["ext", "pod", address],
    ])
      await lab.tcp(...flow);
    expect(await a.json("plan")).toMatchObject({ steps: [] });
    await a.stop();
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it("learns its neighbours under a steady stream, and again after either end of the link flaps", async () => {
    const lab = await build();
    const { a } = lab;
    const stop = await lab.stream("rtr", "a", a.addresses[0]);
    const arp = await lab.machine.call("spawn", {
      argv: ["sh", "-c", "for n in $(seq 400); do ip -n rtr neigh flush all; sleep 0.02; done"],
      log: "/dev/null",
    });
    await a.start();
    await lab.tcp("rtr", "a", a.addresses[0]);
    await a.signal("KILL", arp);
    await stop();
    for (const flap of [
      "ip -n wire link set to-a",
      `nsenter --net=${a.runDir}/netns ip link set uplink0`,
      "ip -n a link set eth0",
    ]) {
      await lab.machine.sh(`${flap} down; sleep 0.3; ${flap} up`);
      await lab.until(() => lab.delivers("rtr", "a", a.addresses[0]));
      await lab.tcp("a", "rtr", Lab.RTR[0]);
    }
  });

  it("names all that hangs on the NIC and cannot follow it, and changes nothing", async () => {
    const { a } = await build();
    await a.sh(`
      ip link add child link eth0 type macvlan
      ip link add tunnel type vxlan id 5 dev eth0 dstport 8472
      seq 257 | awk '{ print "route add 100.64.0.0/10 via inet6 fe80::" $1 " dev eth0 table 77 metric " $1 }' | ip -batch -
      ip rule add fwmark 7 lookup 77
      ip nexthop add id 9 via 192.168.0.254 dev eth0
      ip neigh add proxy 192.168.0.99 dev eth0
      tc qdisc add dev eth0 root tbf rate 1gbit burst 1mb latency 10ms
      nft 'add table netdev guard; add chain netdev guard early { type filter hook ingress device eth0 priority 0; }'`);
    const before = await a.state();
    await a.configure();
    for (const command of ["check", "run"]) {
      const { code, stdout, stderr } = await a.cli(command);
      expect(code).toBe(1);
      for (const part of [
        "macvlan child",
        "vxlan tunnel",
        "more than the 256 gateways",
        "nexthop object 9",
        "192.168.0.99 by proxy",
        "qdisc tbf",
        "chain early",
      ]) {
        expect(stdout + stderr).toContain(part);
      }
    }
    expect(await a.state()).toBe(before);
    await a.sh("ip link del child; ip link add br0 type bridge; ip link set eth0 master br0");
    expect((await a.cli("check")).stdout).toContain("it is a port of bridge br0");
  });

  it("names a missing interface and missing plugins in one report", async () => {
    const { a } = await build();
    const before = await a.state();
    await a.configure({ uplinks: [{ name: "eth0" }, { name: "eth7" }], vpp: { pluginPath: "/run/lab" } });
    for (const command of ["check", "run"]) {
      const { code, stdout, stderr } = await a.cli(command);
      expect(code).toBe(1);
      expect(stdout + stderr).toMatch(/eth7: no such interface[^]*af_packet_plugin\.so[^]*tap_plugin\.so/);
    }
    expect(await a.state()).toBe(before);
    expect(await a.vppPids()).toEqual([]);
  });

  it("names a missing privilege, a missing VPP, and what VPP dislikes in extraConfig", async () => {
    const { a, machine } = await build();
    const before = await a.state();
    const failure = async (changes) => {
      await a.configure(changes);
      const { code, stderr } = await a.cli("run");
      expect(code).toBe(1);
      return stderr;
    };
    expect(await failure({ vpp: { binary: "/no/vpp" } })).toContain("is not an executable");
    expect(await failure({ vpp: { extraConfig: "nonsense { 1 }" } })).toMatch(/VPP did not start.*nonsense/);
    a.enter.push("setpriv", "--bounding-set=-net_admin");
    expect(await failure({})).toContain("missing privilege: CAP_NET_ADMIN");
    expect(await a.state()).toBe(before);
    expect(await machine.sh("ls /dev/shm")).toBe("");
  });

  it("names a message whose CRC differs before it touches the NIC", async () => {
    const { a, machine } = await build();
    const before = await a.state();
    const preload = "/run/lab/other-crc.mjs";
    const bindings = new URL("../../dist/vpp-api/generated/ip.js", import.meta.url);
    await machine.call("write", {
      path: preload,
      text: `(await import("${bindings.href}")).ip_route_add_del_v2.crc = "0badc0de";`,
    });
    await a.configure();
    await a.spawn({ NODE_OPTIONS: `--import ${preload}` });
    expect(await a.exit()).toBe(1);
    expect(await a.log()).toMatch(/ip_route_add_del_v2 has CRC \w{8} in VPP, but 0badc0de/);
    expect(await a.state()).toBe(before);
  });

  it("changes nothing in check and plan, and extends VPP's startup file", async () => {
    const { a, machine } = await build();
    const before = await a.state();
    await a.configure({ maxPods: 110, vpp: { extraConfig: "statseg { update-interval 7 }" } });
    expect(await a.json("check")).toMatchObject({
      ok: true,
      dataplane: "vpp",
      uplinks: [{ name: "eth0", driver: "af_packet" }],
    });
    expect((await a.cli("plan")).stdout).toMatch(
      /create parked-nic eth0\n[^]*create vpp-route 0\.0\.0\.0\/0\n[^]*create host-link eth0\n/,
    );
    expect(await a.state()).toBe(before);
    expect(await machine.sh("ls /run/lab/a /dev/shm")).toBe("/dev/shm:\n\n/run/lab/a:\nconfig.yaml\n");
    await a.start();
    expect(await machine.sh(`cat ${a.runDir}/vpp/startup.conf`)).toContain("update-interval 7");
    const [, buffers] = /default-numa-0(?: +\d+){4} +(\d+)/.exec(await a.vppctl("show buffers"));
    // Only a tun's ring holds buffers while it is idle.
    const held = (await a.status()).vpp.ports === "tap" ? 110 * 256 : 0;
    expect(Number(buffers)).toBeGreaterThan(held + 8192);
    expect(await machine.sh(`stat -c %a ${a.runDir}/agent.sock ${a.runDir}/cni.sock ${a.runDir}/vpp`)).toBe(
      "600\n600\n700\n",
    );
    for (const line of (await a.log()).trim().split("\n")) expect(JSON.parse(line)).toHaveProperty("level");
  });

  it("exits 2 on bad usage or a bad config", async () => {
    const { a } = await build();
    await a.configure({ uplink: "eth0" });
    expect(await a.cli("check")).toMatchObject({ code: 2, stderr: expect.stringContaining('Did you mean "uplinks"?') });
    expect((await a.cli("dance")).code).toBe(2);
  });
});
