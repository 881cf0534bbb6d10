/** VPP's iavf driver, and DPDK's, on our emulation of an adaptive virtual function. Linux's own driver is its first witness. */

import { expect, it } from "vitest";
import { bootAvfGuest, FUNCTIONS } from "../rig/avf-guest.js";
import { sharedLab } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { joinAs, moveBulk } from "../rig/networks.js";
import { cable } from "../rig/pci-guest.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const BULK = 500_000;
const [SERVICES, PODS] = [200, 20];
const clusterIP = (number) => `10.96.1.${number}`;

/** `uplink` has the settings that lead to `driver`. */
function story(driver, uplink) {
  const shared = sharedLab(
    () => bootAvfGuest(),
    { nodes: ["a", "b"] },
    (lab) => cable(lab, ...FUNCTIONS[0]),
  );
  const counters = () => shared.machine.order(0);

  async function expectBulk(source, sink, addresses) {
    for (const address of addresses) {
      await shared.lab.tcp(source, sink, address, BULK);
      await shared.lab.until(() => shared.lab.delivers(source, sink, address, [100, 1200, 5000]));
    }
  }

  async function expectServed() {
    const { lab, a, pod } = shared;
    await lab.until(() => lab.pings("a", Lab.EXT[0]), 60);
    await lab.tcp("ext", "a", a.addresses[0], BULK / 4);
    await lab.tcp(pod.name, "ext", Lab.EXT[0], BULK / 4);
  }

  async function expectNewVppAfter(action) {
    const { a } = shared;
    const { pid } = (await a.status()).vpp;
    await action(pid);
    await a.ready(({ vpp }) => vpp.pid !== pid);
    await expectServed();
  }

  it("carries traffic under Linux's driver, with offloads and RSS", async () => {
    await expectBulk("ext", "a", shared.a.addresses);
    expect(await counters()).toMatchObject({
      segmented: expect.toSatisfy((count) => count > 0),
      received_1: expect.any(Number),
    });
    shared.before = await shared.state();
  });

  it("is taken on a node with many pods and services", async () => {
    const { lab, a, bound } = shared;
    const backends = ["10.244.2.2:8080"];
    const services = Array.from({ length: SERVICES }, (_, number) => ({
      name: `s${number}`,
      clusterIPs: [clusterIP(number + 1)],
      ports: ["tcp", "udp"].map((protocol) => ({ protocol, port: 80, backends })),
    }));
    await lab.forgetPodRoutes();
    await lab.b.configure({ dataplane: "ebpf" });
    await lab.b.start();
    // The guest's processors share one thread, of which a VPP that polls without pause would take half.
    const vpp = { extraConfig: "unix { poll-sleep-usec 1000 }" };
    await a.configure({ dataplane: "ebpf", maxPods: PODS + 2 });
    await a.start();
    for (let count = 1; count < PODS; count++) await a.addPod(`pod${count}`);
    shared.pod = await a.addPod("pod");
    await a.stop();
    await a.configure({ uplinks: [{ name: "eth0", rxQueues: 2, ...uplink }], vpp, services, maxPods: PODS + 2 });
    expect((await a.start()).uplinks, await a.log()).toMatchObject([{ driver }]);
    expect(await bound()).toBe("vfio-pci\nvfio-pci\n");
    expect(await a.vppctl("show interface address")).toMatch(
      /tap0 \(up\):\s+unnumbered, use host-eth0\s+L3 192.168.0.1\/24/,
    );
    expect(await a.vppctl("show ip punt redirect")).toContain("tap0");
    shared.far = await lab.b.addPod("far");
  });

  it("moves bulk TCP and UDP of the host and a pod, also through a service and the overlay", async () => {
    const { lab, a, pod, far } = shared;
    const before = await counters();
    // IPv6 then depends on a solicitation, which an untrusted function gets only by a filter.
    await lab.sh("rtr", "ip neighbour flush all");
    await expectBulk("ext", "a", a.addresses);
    await expectBulk(pod.name, "ext", Lab.EXT);
    await expectBulk(pod.name, far.name, far.addresses);
    await lab.backend(far.name, 8080);
    for (const udp of [false, true])
      expect(await lab.visit(pod.name, clusterIP(SERVICES), 80, { udp, size: udp ? 1000 : BULK })).toMatchObject({
        intact: true,
      });
    const after = await counters();
    expect(await a.log()).not.toContain("VPP died");
    for (const name of ["checksummed", "received_0", "received_1", "sent_0"])
      expect(after[name], name).toBeGreaterThan(before[name]);
  });

  it("keeps a remote client's tiny MSS from the function", async () => {
    const { lab, a } = shared;
    await lab.sh("ext", `ip route add ${a.addresses[0]} via 203.0.113.1 advmss 60`);
    await lab.tcp("ext", "a", a.addresses[0], 20_000);
    await lab.sh("ext", `ip route delete ${a.addresses[0]}`);
    expect((await counters()).malicious).toBeUndefined();
  });

  it.runIf(driver === "avf")(
    "hears a group that the host joins, and names those that the function has no filter for",
    async () => {
      const { lab, a } = shared;
      const groups = (verb, count) =>
        a.sh(`for each in $(seq ${count}); do ip address ${verb} 239.1.1.$each/32 dev eth0 autojoin; done`);
      await a.sh("sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0 net.ipv4.igmp_max_memberships=100");
      await groups("add", 1);
      await lab.until(() => lab.pings("rtr", "239.1.1.1", "-I eth0"));
      await groups("replace", 20);
      await a.ready(({ findings }) => findings.some(({ code }) => code === "multicast-filters"));
      await groups("delete", 20);
    },
  );

  it("comes back after VPP is killed", () => expectNewVppAfter((pid) => shared.a.signal("KILL", pid)));

  it("comes back after the function is reset, as it is when it is made trusted", async () => {
    await shared.machine.order(0, "trust", true);
    await expectNewVppAfter(() => shared.machine.order(0, "reset"));
  });

  it("bridges a pod to a VLAN, now that the function is trusted", async () => {
    const { lab, a, machine } = shared;
    await machine.sh("modprobe 8021q");
    await lab.sh(
      "rtr",
      "ip link add link eth0 name front up type vlan id 100; ip address add 10.1.0.9/24 dev front; ip address add fd01::9/64 dev front nodad",
    );
    await a.reload({ networks: [{ name: "front", uplink: "eth0", vlan: 100 }] });
    await moveBulk(lab, { name: "rtr" }, await joinAs(a, "bridged", "front", 1), BULK / 4);
    await expectServed();
  });

  it("comes back after the function has stopped sending, while it still receives", async () => {
    const { lab, a, machine } = shared;
    await expectNewVppAfter(async () => {
      await machine.order(0, "stop_sending");
      await lab.daemon("rtr", ["ping", "-i", "0.01", "-w", "60", a.addresses[0]], "/dev/null");
    });
    expect(await a.log()).toContain("has taken no packet to send");
  });

  it("serves with a worker, which has a transmit queue of its own", async () => {
    const { a } = shared;
    expect(await a.stop()).toBe(0);
    await a.configure({ ...a.config, vpp: { ...a.config.vpp, workers: 1 } });
    expect((await a.start()).uplinks, await a.log()).toMatchObject([{ driver }]);
    const before = await counters();
    await expectServed();
    expect((await counters()).sent_1).toBeGreaterThan(before.sent_1);
  });

  it("gives the function back to Linux as it was", async () => {
    const { lab, a, state, before } = shared;
    expect(await a.stop()).toBe(0);
    await lab.eventually(async () => expect(await state()).toEqual(before), 5);
    await expectBulk("ext", "a", a.addresses);
  });
}

describeWithVpp("an adaptive virtual function", () => {
  describeInOrder("under auto", () => story("avf", {}));
  describeInOrder("under dpdk", () => story("dpdk", { driver: "dpdk", offloads: true }));
});
