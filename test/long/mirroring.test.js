import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("changes on the tap", () => {
  const build = labPerTest();

  it("reach VPP, and survive release as if made on the NIC", async () => {
    const lab = await build({ nodes: ["a", "b"], periodicPass: false });
    const { a, b } = lab;
    await b.sh(
      "for address in 172.16.0.1 fd16::1; do ip address add $address dev lo; done; ip address add 10.5.0.2/24 dev eth0",
    );
    const changes = `ip -batch - <<END
      link set eth0 mtu 1400
      address add 10.5.0.1/24 dev eth0
      address add fd00::77/64 dev eth0 nodad
      route add 172.16.0.0/24 via 192.168.0.99
      route replace 172.16.0.0/24 via 10.5.0.2
      route add fd16::/64 nexthop via fd00::2 nexthop via fd00::99
      route del fd16::/64 via fd00::99
      neigh replace 192.168.0.2 lladdr ${b.nicMac} dev eth0 nud permanent
      address del fd00::1/64 dev eth0
END`;
    // Plain Linux is the oracle: the same changes, first on the NIC itself.
    await a.sh(changes);
    const expected = await a.state();
    await a.sh(`ip link set eth0 mtu 1500; ip address del 10.5.0.1/24 dev eth0; ip address del fd00::77/64 dev eth0; ip route del fd16::/64
      ip route flush 172.16.0.0/24
      ip neigh del 192.168.0.2 dev eth0; ip address add fd00::1/64 dev eth0 nodad`);
    await a.configure({ nodes: [a.entry] });
    await a.start();
    const pod = await a.addPod("pod");
    // With the periodic pass seconds away, only the events can explain this.
    await a.sh(changes);
    await lab.eventually(
      async () => expect(await a.vppctl("show ip fib 172.16.0.0/24")).toContain("10.5.0.2 host-eth0"),
      1,
    );
    for (const address of ["172.16.0.1", "fd16::1", "10.5.0.2", "192.168.0.2"])
      await lab.tcp("a", "b", address, 100_000);
    await lab.tcp("b", "a", "fd00::77");
    expect(await a.vppctl("show ip neighbors")).toMatch(/192\.168\.0\.2 +S /);
    expect(await a.vppctl("show interface address")).not.toContain("fd00::1/64");
    expect(await a.sh("ip route show 10.96.0.0/12")).toContain("mtu 1340");
    for (const { name } of [pod, await a.addPod("later")])
      expect(await lab.ip(name, "link show eth0")).toMatchObject([{ mtu: 1350 }]);
    expect((await a.cli("verify")).code).toBe(0);
    await a.stop();
    await lab.eventually(async () => expect(await a.state()).toBe(expected), 3);
  });

  it("are kept when they are made while agent and VPP are dead", async () => {
    const lab = await build();
    const [a] = await cluster(lab, ["vpp"]);
    const { pid } = (await a.status()).vpp;
    await a.stop("KILL");
    await a.signal("KILL", pid);
    await a.sh("ip route add 172.16.0.0/24 via 192.168.0.254; ip route add default via 192.168.0.254 table 9");
    await a.cli("release");
    expect(await a.sh("ip route show 172.16.0.0/24; ip route show table 9")).toMatch(/172\.16\.0\.0.*\ndefault/);
  });

  it("may leave a route whose gateway is on no subnet any more, which does not stop a takeover", async () => {
    const { a } = await build();
    await a.sh(
      "ip address add 10.5.0.1/24 dev eth0; ip route add 172.16.0.0/24 via 10.5.0.2; ip address del 10.5.0.1/24 dev eth0",
    );
    await a.start();
    await a.stop();
    expect(await a.sh("ip route show 172.16.0.0/24")).toContain("via 10.5.0.2 dev eth0 onlink");
  });

  it("are all there after netlink has overflowed", async () => {
    const lab = await build();
    const [a] = await cluster(lab, ["vpp"]);
    const batch = (verb, count) =>
      `awk 'BEGIN { for (n = 0; n < ${count}; n++) printf "route ${verb} 11.%d.%d.%d via 192.168.0.254\\n", n / 65536, n / 256 % 256, n % 256 }' | ip -batch -`;
    await a.signal("STOP");
    await a.sh(`${batch("add", 60_000)}; ${batch("del", 50_000)}`);
    expect(
      Math.max(...(await a.sh("awk 'NR > 1 { print $9 }' /proc/net/netlink")).split("\n").map(Number)),
    ).toBeGreaterThan(0);
    await a.signal("CONT");
    const mirrored = () => lab.machine.sh(`vppctl -s ${a.runDir}/vpp/cli.sock show ip fib table 0 | grep -c '^11\\.'`);
    await lab.eventually(async () => expect(Number(await mirrored())).toBe(10_000));
    await a.sh("ip route add 12.0.0.0/8 via 192.168.0.254");
    await lab.until(async () => (await a.vppctl("show ip fib 12.0.0.0/8")).includes("12.0.0.0/8"), 2);
  });

  it("do not include its MAC, which is put back", async () => {
    const lab = await build();
    const [a] = await cluster(lab, ["vpp"]);
    await a.sh("ip link set eth0 address 02:11:22:33:44:55");
    await lab.eventually(async () => expect(await a.ip("link show eth0")).toMatchObject([{ address: a.nicMac }]), 2);
    await lab.tcp("ext", "a", a.addresses[0]);
  });

  it("follow a peer that comes back with another MAC and says nothing", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { a, b } = lab;
    await a.start();
    for (const address of b.addresses) await lab.tcp("a", "b", address, 1000);
    await b.sh("ip link set eth0 address 52:54:00:00:00:b2");
    for (const address of b.addresses) await lab.until(() => lab.delivers("a", "b", address), 45);
    expect(await a.vppctl("show ip neighbors")).toMatch(/169\.254\.0\.1 +SN/);
    await lab.tcp("a", "ext", Lab.EXT[0]);
  });
});
