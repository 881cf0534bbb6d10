/** Puts node a's address on a bond, a VLAN or both. Only the guest's kernel is sure to have those. */
import { expect } from "vitest";
import { Lab } from "./lab.js";
import { ROOT } from "./machine.js";

export const MEMBERS = ["m0", "m1"];
/** The addresses of node a and of the router on VLAN 200, and one that is routed by way of it. */
export const BESIDE = { own: "10.200.0.1", router: "10.200.0.254", routed: "10.201.0.1" };

const BOND_OPTIONS = {
  "active-backup": "mode active-backup miimon 100 num_grat_arp 2",
  lacp: "mode 802.3ad miimon 100 lacp_rate fast xmit_hash_policy layer3+4",
};

const veth = (member) => `ip -n a link add ${member} type veth peer name to-${member} netns wire`;

/** The switch is a Linux bridge. For LACP, a Linux bond in it is the partner. `plug` makes a member and its other end. */
const cableMembers = (bond, plug) => `
  ip -n a link delete eth0
  ${bond === "lacp" ? `ip -n wire link add partner type bond ${BOND_OPTIONS.lacp}; ip -n wire link set partner master lan up` : ""}
  ${MEMBERS.map(plug).join("\n")}
  for member in ${MEMBERS.join(" ")}; do
    ip -n wire link set to-$member master ${bond === "lacp" ? "partner" : "lan"}
    ip -n wire link set to-$member up
  done`;

const makeBond = (bond) => `
  ip -n a link add bond0 type bond ${BOND_OPTIONS[bond]}
  for member in ${MEMBERS.join(" ")}; do ip -n a link set $member master bond0; done
  ip -n a link set bond0 up`;

const moveRouterToVlan = `
  ip -n rtr address flush dev eth0 scope global
  ip -n rtr link add eth0.100 link eth0 up type vlan id 100
  ip -n rtr address add ${Lab.RTR[0]}/24 dev eth0.100; ip -n rtr address add ${Lab.RTR[1]}/64 dev eth0.100 nodad`;

/** Does the cabling, and the other side of each link. Node a's own links are left to `stack` or to a network manager. */
export async function cable(lab, { bond, vlan, plug = veth }) {
  await lab.forgetPodRoutes();
  await lab.machine.sh(`
    modprobe bonding max_bonds=0; modprobe 8021q
    ${bond ? cableMembers(bond, plug) : "ip -n a address flush dev eth0 scope global; ip -n a -6 route flush default"}
    ${vlan ? moveRouterToVlan : ""}
    ip -n rtr link add eth0.200 link eth0 up type vlan id 200
    ip -n rtr address add ${BESIDE.router}/24 dev eth0.200; ip -n rtr address add ${BESIDE.routed} dev lo`);
}

/** Waits until both ends of both members collect and distribute, which LACP takes some seconds to agree on. */
export const awaitAggregation = (lab) =>
  lab.until(async () => (await lab.a.sh("ip -d link")).match(/oper_port_state 63/g)?.length === 2 * MEMBERS.length, 40);

const storageOn = (lower) => `link add storage link ${lower} mtu 1400 up type vlan id 200
address add ${BESIDE.own}/24 dev storage
route add ${BESIDE.routed} via ${BESIDE.router}`;

/** Lays node a out, with VLAN 200 `beside` its uplink. Gives the uplink's name. */
export async function stack(lab, { bond, vlan, plug, beside = true }) {
  await cable(lab, { bond, vlan, plug });
  const lower = bond ? "bond0" : "eth0";
  const uplink = vlan ? "main" : lower;
  await lab.machine.sh(`
    ${bond ? makeBond(bond) : ""}
    ${vlan ? `ip -n a link add main link ${lower} up type vlan id 100 egress-qos-map 1:3` : ""}
    ip -n a -batch - <<END
${beside ? storageOn(lower) : ""}
address add 192.168.0.1/24 dev ${uplink}
address add fd00::1/64 dev ${uplink} nodad
route add default via ${Lab.RTR[0]}
route add default via ${Lab.RTR[1]}
END`);
  await lab.until(() => lab.pings("a", Lab.EXT[0]));
  if (bond === "lacp") await awaitAggregation(lab);
  for (const name of beside ? [uplink, "storage"] : [uplink])
    await lab.until(() => lab.a.sh(`ip -6 address show dev ${name} scope link -tentative`));
  return uplink;
}

/** As `LabNode.state`, less what a bond counts or negotiates, and with the settings of every link. */
export async function stackState(node) {
  const text = (await node.state()) + (await node.sh("cat /proc/net/vlan/[ms]* | grep -v -e total -e cast"));
  return text.replace(/(link_failure_count|ad_aggregator(_id)?) \d+/g, "$1");
}

/**
 * Kills the agent at one step after another of a takeover and a release, and returns how often. A start takes long in a
 * guest, so this tries every eighth step unless TAPWRIGHT_STEP_STRIDE says otherwise.
 */
export async function killAtEachStep({ a, machine }, expectRestored) {
  const stride = Number(process.env.TAPWRIGHT_STEP_STRIDE ?? 8);
  const isOver = async () => (await a.exit(0)) !== null || (await a.status()).ready;
  for (let step = 2, kills = 0; ; step += stride, kills++) {
    await a.spawn({ NODE_OPTIONS: `--import ${ROOT}test/rig/fault.js`, FAULT: `kill:${step}` });
    await machine.until(isOver, 60, 500);
    // The count goes on through the release.
    if ((await a.exit(0)) === null && (await a.stop()) === 0) return kills;
    expect(await a.cli("release"), `after step ${step}`).toMatchObject({ code: 0 });
    await expectRestored();
  }
}
