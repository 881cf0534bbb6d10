import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { frame, ip, payloadOf } from "../rig/packets.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("the host's services on a VPP node", () => {
  const build = labPerTest();

  it("renews a DHCP lease through the takeover, and finds a new one from nothing", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const server = await lab.advertise([
      "--dhcp-range=192.168.0.100,192.168.0.100,2m",
      "--no-ping",
      "--dhcp-authoritative",
    ]);
    const script = `#!/bin/sh
      case $1 in
        deconfig) ip -4 address flush dev eth0 ;;
        bound | renew) ip address replace $ip/$mask dev eth0 valid_lft $lease preferred_lft $lease; ip route replace default via $router ;;
      esac`;
    await machine.call("write", { path: "/run/lab/udhcpc", text: script });
    await machine.sh("chmod +x /run/lab/udhcpc");
    // -a: it asks by ARP whether the address is free before it takes it.
    const client = await lab.daemon(
      "a",
      ["busybox", "udhcpc", "-f", "-a200", "-T1", "-i", "eth0", "-s", "/run/lab/udhcpc"],
      "/run/lab/udhcpc.log",
    );
    const count = async (word) => (await server()).split(word).length - 1;
    await lab.until(() => a.sh("ip route show default"));
    await lab.until(() => a.sh("ip address show to 192.168.0.100"));
    await a.start();

    await a.signal("USR1", client);
    await lab.until(async () => (await count("DHCPACK")) === 2);
    await a.signal("USR2", client);
    await lab.until(async () => !(await a.vppctl("show interface address")).includes("192.168.0.100"));
    await a.signal("USR1", client);
    await lab.until(async () => (await a.vppctl("show interface address")).includes("192.168.0.100/24"));
    await lab.until(() => lab.delivers("a", "ext", Lab.EXT[0]));
    expect([await count("DHCPACK"), await count("DHCPDECLINE")]).toEqual([3, 0]);
    await a.stop();
    expect(await a.sh("ip address show to 192.168.0.100")).toMatch(/dynamic[^]*valid_lft 1\d\dsec/);
  });

  it("goes on hearing router advertisements, for the old prefix and a new one", async () => {
    const lab = await build();
    const { a } = lab;
    await a.sh("ip -6 route del default; ip address del fd00::1/64 dev eth0");
    await lab.advertise(["--dhcp-range=::,constructor:eth0,ra-only,64,1h"]);
    await lab.until(() => a.sh("ip -6 route show default proto ra"));
    await lab.until(() => a.sh("ip -6 address show to fd00::5054:ff:fe00:1 -tentative"));
    const defaults = async () => (await a.ip("-6 route show default")).map(({ gateway, metric }) => [gateway, metric]);
    const learned = await defaults();
    await a.start();
    expect((await lab.tcp("a", "ext", Lab.EXT[1])).peer).toBe("fd00::5054:ff:fe00:1");
    await lab.sh("rtr", "ip address add fd01::254/64 dev eth0 nodad");
    await lab.until(() => a.sh("ip -6 address show to fd01::5054:ff:fe00:1 -tentative"), 30);
    await lab.tcp("ext", "a", "fd01::5054:ff:fe00:1");
    await lab.eventually(async () => expect(await defaults()).toEqual(learned));
    await a.stop();
    expect(await defaults()).toEqual(learned);
    await lab.tcp("ext", "a", "fd01::5054:ff:fe00:1");
  });

  it("moves a floating address here by gratuitous ARP, with VRRP both ways", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { a, b } = lab;
    await a.start();
    await b.sh("ip address add 192.168.0.50/32 dev eth0");
    await lab.tcp("ext", "b", "192.168.0.50");
    for (const [source, sink] of [
      [a, b],
      [b, a],
    ]) {
      const advertisement = await lab.datagrams(source.name, sink.name, "224.0.0.18", [20], {
        protocol: 112,
        ttl: 255,
        group: true,
      });
      expect(advertisement).toEqual([{ intact: true, ttl: 255, from: source.addresses[0] }]);
    }
    await b.sh("ip address del 192.168.0.50/32 dev eth0");
    await a.sh("ip address add 192.168.0.50/32 dev eth0");
    expect(await lab.sh("rtr", "ip neigh show 192.168.0.50")).toContain(b.nicMac);
    await a.sh("arping -U -c 2 -I eth0 192.168.0.50");
    expect(await lab.sh("rtr", "ip neigh show 192.168.0.50")).toContain(a.nicMac);
    await lab.tcp("ext", "a", "192.168.0.50");
    await lab.sh("rtr", "ip neigh flush all");
    await lab.tcp("ext", "a", "192.168.0.50");
    await a.sh("ip address del 192.168.0.50/32 dev eth0");
    await lab.until(
      async () =>
        (await lab.machine.run(["ip", "netns", "exec", "rtr", "arping", "-c", "1", "-w", "1", "192.168.0.50"])).code ===
        1,
    );
  });

  it("sends the host's IGMP reports and frames that are not IP", async () => {
    const lab = await build();
    await lab.a.start();
    const frames = await lab.capture("wire", "to-a");
    const lldp = Buffer.concat([Buffer.from("0180c200000e52540000000188cc", "hex"), payloadOf(50)]);
    const report = frame(
      "01:00:5e:00:00:16",
      ip({ from: "192.168.0.1", to: "224.0.0.22", protocol: 2, segment: payloadOf(16) }, { options: 1, ttl: 1 }),
      lab.a.nicMac,
    );
    await lab.send("a", "eth0", [lldp, report]);
    expect(await frames(0.3)).toEqual(expect.arrayContaining([lldp, report]));
  });

  it("keeps a single-hop BGP session through takeover and release, and uses its routes", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { a, b, machine } = lab;
    for (const [node, other, number] of [
      [a, b, 1],
      [b, a, 2],
    ]) {
      const text = `router id ${node.addresses[0]};
        protocol device { scan time 1; }
        protocol kernel { scan time 1; ipv4 { export where source = RTS_BGP; }; }
        protocol static { disabled; ipv4; route 172.16.${number}.0/24 blackhole; }
        protocol bgp { local as 6500${number}; neighbor ${other.addresses[0]} as 6500${3 - number}; ttl security; hold time 6;
          connect delay time 1; connect retry time 1; error wait time 1, 2; ipv4 { import all; export all; }; }`;
      await machine.call("write", { path: `/run/lab/bird-${node.name}.conf`, text });
      await lab.daemon(
        node.name,
        ["bird", "-f", "-c", `/run/lab/bird-${node.name}.conf`, "-s", `/run/lab/bird-${node.name}.sock`],
        "/run/lab/bird.log",
      );
    }
    const birdc = (name, command) => machine.sh(`birdc -s /run/lab/bird-${name}.sock ${command}`);
    const established = () =>
      lab.until(async () => (await birdc("a", "show protocols bgp1")).includes("Established"), 30);
    await b.sh("ip address add 172.16.2.1 dev lo");
    await established();
    await a.configure({ nodes: [a.entry] });
    await a.start();
    const pod = await a.addPod("pod");
    await birdc("b", "enable static1");
    await lab.until(async () => (await a.vppctl("show ip fib 172.16.2.0/24")).includes("192.168.0.2 host-eth0"), 30);
    await lab.tcp(pod.name, "b", "172.16.2.1");
    await birdc("b", "disable static1");
    await lab.until(async () => !(await a.vppctl("show ip fib 172.16.2.0/24")).includes("172.16.2.0/24"));
    await a.stop();
    await birdc("b", "enable static1");
    await lab.until(() => a.sh("ip route show 172.16.2.0/24"), 30);
  });

  it("says which program will lose its packet socket, and what to do", async () => {
    const lab = await build();
    await lab.daemon("a", ["arping", "-w", "60", "-I", "eth0", "192.168.0.254"], "/dev/null");
    await lab.a.configure();
    await lab.eventually(async () =>
      expect((await lab.a.json("check")).warnings.join()).toMatch(/arping \(pid \d+\) has a packet socket.*Restart it/),
    );
  });
});
