/** Hosts as people lay them out: a second NIC, the node's address on the loopback, policy routing, and many routes. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { addProvider, PROVIDER, PUBLIC, SECOND } from "../rig/provider.js";
import { describeWithVpp } from "../rig/requirements.js";

const build = labPerTest();
const serviceOf = (name, address, backend, nodePort) => ({
  name,
  clusterIPs: [address],
  ports: [{ port: 80, nodePort, backends: [`${backend}:8080`] }],
});

async function expectRestored(node, before) {
  expect(await node.cli("release")).toMatchObject({ code: 0 });
  await node.lab.eventually(async () => expect(await node.state()).toBe(before), 3);
}

function commonSuite(dataplane) {
  it("masquerades pods by the NIC that each route leaves by", async () => {
    const lab = await build();
    const { a } = lab;
    await addProvider(lab);
    await lab.forgetPodRoutes();
    await a.sh(`ip route replace default via 172.16.0.1 metric 100; ip route replace default via fd16::1 metric 100
      ip route add 203.0.113.0/24 via 192.168.0.254; ip route add 2001:db8::/64 via fd00::254`);
    const before = await a.state();
    await cluster(lab, [dataplane], { services: [serviceOf("outside", "10.96.0.1", PUBLIC[0])] });
    await lab.backend("provider", 8080);
    const sourceSeenBy = async (sink, address) => (await lab.tcp("a-pod", sink, address)).peer;
    for (const family of [0, 1]) {
      expect(await sourceSeenBy("provider", PUBLIC[family])).toBe(SECOND[family]);
      expect(await sourceSeenBy("ext", Lab.EXT[family])).toBe(a.addresses[family]);
      expect(await sourceSeenBy("rtr", Lab.RTR[family])).toBe(a.addresses[family]);
      expect(await lab.visit("a-pod", PROVIDER[family], 8080, { udp: true })).toMatchObject({
        client: SECOND[family],
        intact: true,
      });
    }
    expect(await lab.visit("a-pod", "10.96.0.1", 80, { size: 1_000_000 })).toMatchObject({
      client: SECOND[0],
      intact: true,
    });

    // The route within the other NIC's stays an exception, whichever of the two came first.
    await a.sh("ip route replace default via 192.168.0.254 metric 100; ip route add 192.0.0.0/2 via 172.16.0.1");
    await lab.until(async () => (await a.json("verify")).ok);
    expect([await sourceSeenBy("provider", PUBLIC[0]), await sourceSeenBy("ext", Lab.EXT[0])]).toEqual([
      SECOND[0],
      a.addresses[0],
    ]);
    await a.sh("ip route replace default via 172.16.0.1 metric 100; ip route delete 192.0.0.0/2");
    await expectRestored(a, before);
  });

  it("carries pods and services where the node's address is on its loopback", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    await lab.forgetPodRoutes();
    await lab.sh("rtr", "sysctl -qw net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0");
    for (const [position, node] of lab.nodes.entries()) {
      const address = `172.20.0.${position + 1}`;
      await node.sh(
        `ip address add ${address}/32 dev lo; ip route replace default via 192.168.0.254 metric 100 src ${address}`,
      );
      await lab.sh("rtr", `ip route add ${address} via ${node.addresses[0]}`);
      node.addresses = [address, node.addresses[1]];
    }
    const before = await lab.a.state();
    const [a, b] = await cluster(lab, [dataplane, "ebpf"], {
      services: [serviceOf("web", "10.96.0.1", "10.244.1.2", 30080)],
    });
    await lab.backend("a-pod", 8080);
    for (const address of b.pod.addresses) await lab.tcp("a-pod", "b-pod", address);
    await lab.tcp("a", "b-pod", b.pod.addresses[0]);
    for (const source of ["ext", "a-pod"]) await lab.tcp(source, "a", a.addresses[0]);
    await lab.tcp("a-pod", "ext", Lab.EXT[0]);
    expect(await lab.visit("ext", a.addresses[0], 30080, { size: 1_000_000 })).toMatchObject({
      backend: "a-pod",
      intact: true,
    });
    expect(await a.json("verify")).toMatchObject({ ok: true });
    await expectRestored(a, before);
  });
}

describe("an eBPF node", () => commonSuite("ebpf"));

describeWithVpp("a VPP node", () => {
  commonSuite("vpp");

  it("masquerades a flow anew when its route moves from another NIC to the uplink", async () => {
    const lab = await build();
    const { a } = lab;
    await addProvider(lab);
    await lab.sh("provider", `ip address add ${Lab.EXT[0]} dev lo`);
    await a.sh(`ip route add ${Lab.EXT[0]} via ${PROVIDER[0]}`);
    await cluster(lab, ["vpp"]);
    for (const name of ["provider", "ext"]) await lab.backend(name, 8080);
    const flow = await lab.dial("a-pod", Lab.EXT[0], 8080, { udp: true, timeout: 0.4 });
    await lab.eventually(async () => expect(await flow.chat()).toMatchObject({ client: SECOND[0] }));
    await a.sh(`ip route delete ${Lab.EXT[0]}`);
    await lab.eventually(async () =>
      expect(await flow.chat()).toMatchObject({ backend: "ext", client: a.addresses[0] }),
    );
  });

  it("sends from each address by the gateway that the host's rules choose", async () => {
    const lab = await build({ nodes: ["a", "b"], periodicPass: false });
    const { a, b } = lab;
    // Node b is a second gateway, and the only way to an address that it holds.
    const [own, gateway] = [
      ["10.5.0.1", "fd05::1"],
      ["10.5.0.2", "fd05::2"],
    ];
    await b.sh(`ip address add 10.5.0.2/24 dev eth0; ip address add fd05::2/64 dev eth0 nodad
      for address in ${PUBLIC.join(" ")}; do ip address add $address dev lo; done`);
    await a.sh("ip address add 10.5.0.1/24 dev eth0; ip address add fd05::1/64 dev eth0 nodad preferred_lft 0");
    const addRules = (family) =>
      a.sh(`ip -${4 + 2 * family} -batch - <<END
route add default via ${gateway[family]} dev eth0 table 10001
route add ${family ? "fd05::/64" : "10.5.0.0/24"} dev eth0 table 10001
rule add from ${own[family]} lookup 10001
rule add to ${own[family]} lookup 10001
END`);
    /** Gives the TTL with which a ping from that source arrives back, or fails. */
    const ping = (source, target) => a.sh(`ping -c 1 -i 0.2 -w 3 -I ${source} ${target} | grep -o 'ttl=[0-9]*'`);
    await addRules(0);
    await a.configure({ nodes: [a.entry] });
    const { vpp, warnings } = await a.start();
    const pod = await a.addPod("pod");
    await addRules(1);
    const expectRouted = async () => {
      for (const family of [0, 1]) {
        expect(await ping(own[family], PUBLIC[family])).toBe("ttl=64\n");
        await lab.tcp("b", "a", own[family]);
        await lab.tcp("a", "ext", Lab.EXT[family]);
        await lab.tcp("pod", "a", own[family]);
      }
    };
    await expectRouted();
    expect([warnings.join(), await a.json("verify")]).toMatchObject([
      expect.not.stringContaining("rule"),
      { ok: true },
    ]);
    await a.signal("KILL", vpp.pid);
    await a.ready((status) => status.vpp.pid !== vpp.pid);
    await expectRouted();

    await a.sh(`ip rule delete from ${own[0]}`);
    await lab.until(async () => !(await lab.pings("a", PUBLIC[0], `-I ${own[0]}`)));
    await a.sh(`ip rule add from ${own[0]} lookup 10001`);
    await a.removePod(pod);
    await a.stop();
    for (const family of [0, 1]) expect(await ping(own[family], PUBLIC[family])).toBe("ttl=64\n");
  });

  it("has all of many routes in VPP and on the tap once it is ready, also after a crash, and keeps them at an adoption", async () => {
    const lab = await build();
    const { a } = lab;
    const count = 5000;
    await a.sh(
      `seq 0 ${count - 1} | awk '{ print "route add 100.64." int($1 / 256) "." $1 % 256 " via 192.168.0.254" }' | ip -batch -`,
    );
    const before = await a.state();
    const expectAll = async () => {
      expect(Number(await a.sh("ip route show root 100.64.0.0/16 | wc -l"))).toBe(count);
      expect((await a.vppctl("show ip fib table 0")).match(/^100\.64\./gm)).toHaveLength(count);
    };
    const { vpp } = await a.start();
    await expectAll();
    await a.signal("KILL", vpp.pid);
    await a.ready((status) => status.vpp.pid !== vpp.pid);
    await expectAll();
    await a.stop("KILL");
    await a.configure({ logLevel: "debug" });
    await a.start();
    expect(await a.log()).not.toContain("100.64.");
    await expectRestored(a, before);
  });
});
