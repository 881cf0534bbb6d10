/** Uplinks that are bonds and VLANs, against Linux as the switch and the partner. */
import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";
import { awaitAggregation, BESIDE, killAtEachStep, MEMBERS, stack, stackState } from "../rig/stacks.js";

const LAYOUTS = [
  { name: "a VLAN", vlan: true },
  { name: "a NIC with a VLAN on it" },
  { name: "an active-backup bond", bond: "active-backup" },
  { name: "an LACP bond", bond: "lacp" },
  { name: "a VLAN on an LACP bond", bond: "lacp", vlan: true },
];
const build = labPerTest(bootGuest);

async function laidOut(layout, dataplane) {
  const lab = await build();
  const uplink = await stack(lab, layout);
  await lab.a.configure({ dataplane, uplinks: [{ name: uplink }] });
  const before = await stackState(lab.a);
  const expectHostServed = async () => {
    await lab.tcp("ext", "a", lab.a.addresses[0], 100_000);
    await lab.tcp("a", "rtr", BESIDE.routed, 100_000);
  };
  const expectRestored = async () => {
    if (layout.bond === "lacp") await awaitAggregation(lab);
    await lab.eventually(async () => expect(await stackState(lab.a)).toBe(before), 2);
    await expectHostServed();
  };
  return { lab, a: lab.a, uplink, expectHostServed, expectRestored };
}

/** Pulls the cable of each member in turn, while the outside sends to the pod's node. The node itself says nothing. */
async function expectQuickFailover(lab) {
  for (const member of MEMBERS) {
    const stop = await lab.stream("ext", "a", lab.a.addresses[0], 50);
    await sleep(500);
    await lab.sh("wire", `ip link set to-${member} down`);
    await sleep(2000);
    expect((await stop()).longestGap).toBeLessThan(1);
    await lab.tcp("pod", "ext", Lab.EXT[0], 100_000);
    await lab.sh("wire", `ip link set to-${member} up`);
    await sleep(2000);
  }
}

function servesEachLayout(dataplane) {
  it.each(LAYOUTS)("serves the host and a pod by $name, and gives it back as it was", async (layout) => {
    const { lab, a, uplink, expectHostServed, expectRestored } = await laidOut(layout, dataplane);
    const addressed = () => a.sh("ip -oneline address show scope global | awk '{ print $2, $4 }'");
    const before = (await addressed()).trim().split("\n");
    expect(await a.start(), await a.log()).toMatchObject({ dataplane, uplinks: [{ name: uplink }], problems: [] });
    const pod = await a.addPod("pod");
    expect((await addressed()).split("\n")).toEqual(expect.arrayContaining(before));
    await expectHostServed();
    for (const family of [0, 1])
      expect((await lab.tcp("pod", "ext", Lab.EXT[family], 300_000)).peer).toBe(a.addresses[family]);
    expect(await lab.delivers("pod", "ext", Lab.EXT[0], [100, 1400, 4000])).toBe(true);
    expect((await lab.tcp("pod", "rtr", BESIDE.routed, 100_000)).peer).toBe(BESIDE.own);
    if (layout.bond === "active-backup") await expectQuickFailover(lab);
    if (layout.bond === "lacp") expect(await lab.sh("wire", "ip -d link show partner")).toContain("ad_num_ports 2");
    await a.removePod(pod);
    await a.stop();
    if (dataplane === "ebpf") await a.cli("release");
    await expectRestored();
  });
}

describe("an eBPF node", () => servesEachLayout("ebpf"));

describeWithVpp("a VPP node", () => {
  servesEachLayout("vpp");

  it("keeps the bond and its VLAN through a crash of VPP and of the agent", async () => {
    const { a, expectHostServed, expectRestored } = await laidOut({ bond: "active-backup" }, "vpp");
    const { vpp } = await a.start();
    await a.signal("KILL", vpp.pid);
    await a.ready((status) => status.vpp.pid !== vpp.pid);
    await expectHostServed();
    await a.stop("KILL");
    await a.start();
    await expectHostServed();
    await a.stop();
    await expectRestored();
  });

  it("refuses by name what it cannot carry over, and touches nothing", async () => {
    const { a } = await laidOut({ bond: "active-backup" }, "vpp");
    await a.sh(
      "ip link set bond0 type bond arp_interval 200 arp_ip_target 192.168.0.254; ip link add link storage type macvlan",
    );
    const before = await stackState(a);
    await a.spawn();
    expect(await a.exit()).toBe(1);
    expect(await a.log()).toMatch(/arp_interval.*storage, which goes with it.*macvlan0/s);
    expect(await stackState(a)).toBe(before);
  });

  it.each([LAYOUTS[0], LAYOUTS[2]])(
    "rebuilds $name from the record after a kill at any step",
    { timeout: 3_600_000 },
    async (layout) => {
      const { lab, expectRestored } = await laidOut(layout, "vpp");
      expect(await killAtEachStep(lab, expectRestored)).toBeGreaterThan(2);
    },
  );
});
