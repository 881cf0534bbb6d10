/** Bonds and VLANs on emulated virtual functions, in VPP's own bonding and sub-interfaces, against Linux as the switch. */

import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { bootAvfGuest, FUNCTIONS } from "../rig/avf-guest.js";
import { sharedLab } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { cable } from "../rig/pci-guest.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { awaitAggregation, BESIDE, killAtEachStep, stack } from "../rig/stacks.js";

const LAYOUTS = [
  { name: "avf on an active-backup bond", driver: "avf", bond: "active-backup" },
  { name: "avf on a VLAN", driver: "avf", vlan: true },
  { name: "avf on a VLAN on an LACP bond", driver: "avf", bond: "lacp", vlan: true },
  { name: "dpdk on an LACP bond", driver: "dpdk", bond: "lacp" },
  { name: "dpdk on a VLAN on an active-backup bond", driver: "dpdk", bond: "active-backup", vlan: true },
];

const nameOf = (pci) => `$(ls /sys/bus/pci/devices/${pci}/net)`;

function plug(member, number) {
  const [pci, port] = FUNCTIONS[number];
  return `ip link set dev ${nameOf(pci)} netns a name ${member}; ip link set dev ${nameOf(port)} netns wire name to-${member}`;
}

/** A link that is in service has the state UNKNOWN until its carrier first changes. */
const stateOf = (a) =>
  a.sh(`ip -brief address | sed 's/UNKNOWN/UP     /' | sort; ip route; ip -oneline link | cut -d: -f1,2 | sort
    ip -details link | grep -o -e 'master bond0' -e 'bond mode [a-z0-9.-]*' -e 'vlan protocol .* id [0-9]*' | sort`);

async function layOut(lab, { driver, bond, vlan }) {
  const { machine, a } = lab;
  const functions = FUNCTIONS.slice(0, bond ? 2 : 1);
  for (const number of functions.keys()) await machine.order(number, "trust", true);
  await lab.until(() => machine.sh(functions.map(([pci]) => `ls /sys/bus/pci/devices/${pci}/net`).join("\n")));
  if (!bond) await cable(lab, ...FUNCTIONS[0]);
  const uplink = await stack(lab, { bond, vlan, plug, beside: vlan === true });
  await a.configure({ uplinks: [{ name: uplink, driver }], vpp: { extraConfig: "unix { poll-sleep-usec 1000 }" } });
  return { a, uplink, before: await stateOf(a) };
}

function story(layout) {
  const { driver, bond, vlan } = layout;
  const shared = sharedLab(
    () => bootAvfGuest({ functions: bond ? 2 : 1 }),
    {},
    (lab) => layOut(lab, layout),
  );
  const hasBothMembers = async () => (await shared.a.vppctl("show bond details")).includes("active members: 2");

  async function expectServed() {
    const { lab, a } = shared;
    await lab.until(() => lab.pings("a", Lab.EXT[0]), 60);
    for (const address of a.addresses) await lab.tcp("ext", "a", address, 200_000);
    if (vlan) await lab.tcp("a", "rtr", BESIDE.routed, 200_000);
  }

  async function expectRestored() {
    const { lab, a, before } = shared;
    await lab.eventually(async () => expect(await stateOf(a)).toBe(before), 30);
    if (bond === "lacp") await awaitAggregation(lab);
    await expectServed();
  }

  it("refuses by name what VPP cannot do as Linux does", async () => {
    const { a, uplink } = shared;
    const [change, undo, why] = bond
      ? ["bond0 type bond updelay 200", "bond0 type bond updelay 0", "nothing like its updelay"]
      : [`${uplink} address 02:00:00:00:00:09`, `${uplink} address ${a.nicMac}`, "its MAC is not"];
    await a.sh(`ip link set ${change}`);
    expect(await a.cli("check")).toMatchObject({ code: 1, stdout: expect.stringContaining(why) });
    await a.sh(`ip link set ${undo}`);
  });

  it("serves the host and a pod, and the host keeps its addresses", async () => {
    const { lab, a, uplink } = shared;
    const addressed = () => a.sh("ip -oneline address show scope global | awk '{ print $2, $4 }' | sort");
    const before = await addressed();
    expect(await a.start(), await a.log()).toMatchObject({ uplinks: [{ name: uplink, driver }], problems: [] });
    expect(await addressed()).toBe(before);
    await a.addPod("pod");
    await expectServed();
    for (const address of Lab.EXT) await lab.tcp("pod", "ext", address, 200_000);
    expect(await lab.delivers("pod", "ext", Lab.EXT[0], [100, 1400, 4000])).toBe(true);
    if (bond) await lab.until(hasBothMembers);
    const { code, stdout, stderr } = await a.cli("verify");
    expect(code, stdout + stderr).toBe(0);
  });

  it.runIf(bond)("is not taken for a NIC that has stopped receiving", async () => {
    const { lab, a } = shared;
    const { pid } = (await a.status()).vpp;
    await lab.sh("rtr", `ping -c 40 ${a.addresses[0]}`);
    expect([(await a.status()).vpp.pid, await a.log()]).toEqual([pid, expect.not.stringContaining("no unicast")]);
  });

  it.runIf(vlan)("tags the host's broadcasts and announcements, and lets a pod reach the other VLAN", async () => {
    const { lab, a, uplink } = shared;
    expect(await a.vppctl("show interface address")).toMatch(/host-(eth|bond)0\.100 \(up\):\s+L3 192.168.0.1\/24/);
    await lab.sh("rtr", "sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0");
    const frames = await lab.capture("rtr", "eth0.100");
    await a.sh(`ping -c 1 -w 10 -b 192.168.0.255; arping -c 1 -U -I ${uplink} 192.168.0.1`);
    const has = (seen, at, hex) => seen.some((frame) => frame.toString("hex", at, at + hex.length / 2) === hex);
    const seen = await frames();
    expect([has(seen, 30, "c0a800ff"), has(seen, 38, "c0a80001")]).toEqual([true, true]);
    expect((await lab.tcp("pod", "rtr", BESIDE.routed, 100_000)).peer).toBe(BESIDE.own);
  });

  it("hears solicitations and the host's groups", async () => {
    const { lab, a, uplink } = shared;
    const link = vlan ? "eth0.100" : "eth0";
    await lab.until(() => lab.sh("rtr", `ip neighbour flush all; ping -c 1 -w 5 ${a.addresses[1]}`));
    await a.sh(`sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0; ip address add 239.1.1.1/32 dev ${uplink} autojoin`);
    await lab.until(() => lab.pings("rtr", "239.1.1.1", `-I ${link}`));
    await a.sh(`ip address delete 239.1.1.1/32 dev ${uplink}`);
  });

  it.runIf(bond)("loses less than a second when either cable is pulled", async () => {
    const { lab, a } = shared;
    for (const number of FUNCTIONS.keys()) {
      const connect = (isIn) =>
        Promise.all([
          lab.machine.order(number, "plug", isIn),
          lab.sh("wire", `ip link set to-m${number} ${isIn ? "up" : "down"}`),
        ]);
      const stop = await lab.stream("ext", "a", a.addresses[0], 50);
      await sleep(500);
      await connect(false);
      await sleep(3000);
      expect((await stop()).longestGap).toBeLessThan(1);
      await expectServed();
      await connect(true);
      await lab.until(hasBothMembers);
    }
  });

  it("comes back after VPP is killed", async () => {
    const { a } = shared;
    const { pid } = (await a.status()).vpp;
    await a.signal("KILL", pid);
    await a.ready(({ vpp }) => vpp.pid !== pid);
    await expectServed();
  });

  it("is rebuilt in Linux from the record, when the agent and VPP are killed", async () => {
    const { a } = shared;
    for (const pid of [a.pid, ...(await a.vppPids())]) await a.signal("KILL", pid);
    await expectRestored();
  });

  it.runIf(vlan && bond !== "lacp")("is rebuilt after a kill at any step", { timeout: 7_200_000 }, async () => {
    expect(await killAtEachStep(shared.lab, expectRestored)).toBeGreaterThan(2);
  });
}

describeWithVpp("bound NICs", () => {
  for (const layout of LAYOUTS) describeInOrder(layout.name, () => story(layout));
});
