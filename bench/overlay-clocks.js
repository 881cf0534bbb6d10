/** What the overlay costs inside VPP. */
import { cluster, derivedMac, kernelNode, kernelPod } from "../test/rig/kernel-node.js";
import { frame, vxlan } from "../test/rig/packets.js";
import { afPacket, bareVpp } from "./bare-vpp.js";
import { clocks, datagram, POD_MAC, ROUNDS, vppOf } from "./clocks.js";
import { inLab, inTurns, ratio } from "./measure.js";

/**
 * Gives a node a pod and a tunnel to a plain Linux peer. Its packets leave by real links, as ours do, since the kernel's
 * work on them empties the caches, and so makes every graph node dearer.
 */
async function tunnelByHand(lab, node, peer) {
  node.pod = await kernelPod(node, `${node.name}-pod`);
  peer.pod = await kernelNode(peer, [node]);
  await node.sh("ip address flush dev eth0; sysctl -qw net.ipv4.ip_forward=0");
  const [[own], [pod], [range]] = [node.addresses, node.pod.addresses, peer.podCidrs];
  const gateway = range.replace("0/24", "1");
  const vppctl = await bareVpp(lab, node.name, ["vxlan"]);
  await vppctl(
    ...afPacket("eth0", node.nicMac),
    ...afPacket("pod", POD_MAC),
    `set interface ip address host-eth0 ${own}/24`,
    `set ip neighbor host-eth0 ${peer.addresses[0]} ${peer.nicMac} static`,
    "set interface unnumbered host-pod use host-eth0",
    `set ip neighbor host-pod ${pod} 02:00:00:00:00:01 static no-fib-entry`,
    `ip route add ${pod}/32 via ${pod} host-pod`,
    `create vxlan tunnel src ${own} dst ${peer.addresses[0]} vni 4096 instance 0 decap-next node ethernet-input`,
    `set interface mac address vxlan_tunnel0 ${derivedMac(node.name)}`,
    "set interface unnumbered vxlan_tunnel0 use host-eth0",
    `set ip neighbor vxlan_tunnel0 ${gateway} ${derivedMac(peer.name)} static no-fib-entry`,
    `ip route add ${range} via ${gateway} vxlan_tunnel0`,
  );
  return vppctl;
}

/** Gives what measures a datagram from the node's pod to the peer's, plus one that comes the other way. */
function bothWays(lab, vppctl, port, node, peer) {
  const [[near], [far]] = [node.pod.addresses, peer.pod.addresses];
  const outward = frame(POD_MAC, datagram(near, far, 5000));
  const inner = frame(derivedMac(node.name), datagram(far, near, 5000), derivedMac(peer.name));
  const inward = frame(node.nicMac, vxlan({ from: peer.addresses[0], to: node.addresses[0] }, inner));
  return async () =>
    (await clocks(lab, vppctl, { from: port, to: "host-eth0" }, outward)()) +
    (await clocks(lab, vppctl, { from: "host-eth0", to: port }, inward)());
}

/** Our overlay against VPP's own VXLAN. */
export const overlayClocks = () =>
  inLab({ nodes: ["a", "b", "c", "d"] }, async (lab) => {
    const { a, b, c, d } = lab;
    lab.nodes = [a, b];
    await cluster(lab, ["vpp", "kernel"]);
    await lab.until(() => lab.pings(a.pod.name, b.pod.addresses[0]));
    const samples = await inTurns(
      2 * ROUNDS - 1,
      bothWays(lab, await vppOf(a), "tun1", a, b),
      bothWays(lab, await tunnelByHand(lab, c, d), "host-pod", c, d),
    );
    return [ratio("VPP: into and out of the overlay / a tunnel set up by hand", samples, "clocks", { atMost: 1.1 })];
  });
