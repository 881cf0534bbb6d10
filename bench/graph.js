/** What a packet costs inside VPP, by its own packet generator and clock counters. The drivers are left out. */
import { cluster, derivedMac, kernelNode, kernelPod } from "../test/rig/kernel-node.js";
import { frame, ip, tcp, udp, vxlan } from "../test/rig/packets.js";
import { afPacket, bareVpp, vppctlAt } from "./bare-vpp.js";
import { inLab, inTurns, ratio } from "./measure.js";

const PACKETS = 50_000;
const ROUNDS = 21;
const POD_MAC = "02:ca:11:c0:fe:01";

export const datagram = (from, to, port, sourcePort = 4000) =>
  ip(udp({ from, to }, sourcePort, port, Buffer.alloc(18)));

const ACK = 0x10;
const segment = (from, to, port, sourcePort) => ip(tcp({ from, to }, sourcePort, port, ACK, Buffer.alloc(6)));

/** Gives what runs commands in a node's VPP. The agent is stopped, or it would remove the generator's interface. */
export async function vppOf(node) {
  await node.signal("STOP");
  return vppctlAt(node.machine, `${node.runDir}/vpp/cli.sock`);
}

/** Gives what measures the clocks of one frame that arrives on the link `from`, and must leave by the link `to`. */
export const clocks =
  (lab, vppctl, { from, to }, bytes) =>
  async () => {
    const size = `size ${bytes.length}-${bytes.length}`;
    await vppctl(
      `packet-generator new { name s limit ${PACKETS} ${size} node ethernet-input interface ${from} data { hex 0x${bytes.toString("hex")} } }`,
      "clear runtime",
      "packet-generator enable-stream s",
    );
    await lab.until(async () => /\bs\s+No/.test(await vppctl("show packet-generator")), 60);
    const rows = [
      ...(await vppctl("show runtime", "packet-generator delete s")).matchAll(
        /^(\S+)\s+(?:active|polling|disabled)\s+\d+\s+(\d+)\s+\d+\s+(\S+)/gm,
      ),
    ]
      .map(([, node, packets, each]) => ({ node, visits: packets / PACKETS, each: Number(each) }))
      .filter(({ visits }) => visits > 0.5);
    if (!rows.some(({ node }) => node === `${to}-tx`)) throw new Error(`the packets did not reach ${to}`);
    const counted = rows.filter(({ node }) => node !== "pg-input" && node !== `${to}-tx`);
    return counted.reduce((sum, { visits, each }) => sum + visits * each, 0);
  };

export const fromPod = (lab, vppctl, link, to, packet) =>
  clocks(lab, vppctl, { from: link, to }, frame(POD_MAC, packet));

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

/** Node a has the shipped defaults, and node c translates nothing. */
export const graph = () =>
  inLab({ nodes: ["a", "b", "c", "d", "e"] }, async (lab) => {
    const { a, b, c, d, e } = lab;
    const serving = (name, address, backend) => ({
      name,
      clusterIPs: [address],
      ports: ["udp", "tcp"].map((protocol) => ({ protocol, port: 53, backends: [`${backend}:5353`] })),
    });
    lab.nodes = [a, b];
    await cluster(lab, ["vpp", "kernel"], {
      services: [serving("one", "10.96.0.10", "10.244.1.3"), serving("other", "10.96.0.11", "10.244.1.2")],
    });
    lab.nodes = [c];
    await cluster(lab, ["vpp"], {
      masquerade: { enabled: false },
      cluster: { podCidrs: ["10.244.0.0/16", "fd10:244::/48"] },
    });
    for (const node of [a, c]) await node.addPod(`${node.name}-two`);
    await lab.pings(a.pod.name, b.pod.addresses[0]);
    const [usual, plain, byHand] = [await vppOf(a), await vppOf(c), await tunnelByHand(lab, d, e)];
    const between = (vppctl, packet) => fromPod(lab, vppctl, "tun1", "tun2", packet);
    // The second pod is a backend. Here it becomes a client too.
    await fromPod(lab, usual, "tun2", "tun1", datagram("10.244.1.3", "10.96.0.11", 53))();
    const back = (packet) => fromPod(lab, usual, "tun2", "tun1", packet);
    const [base, pods, service, request, answer, datagramAnswer, ours, theirs] = await inTurns(
      ROUNDS,
      between(plain, datagram("10.244.3.2", "10.244.3.3", 5000)),
      between(usual, datagram("10.244.1.2", "10.244.1.3", 5000)),
      between(usual, datagram("10.244.1.2", "10.96.0.10", 53)),
      between(usual, segment("10.244.1.2", "10.96.0.10", 53, 4000)),
      back(segment("10.244.1.3", "10.244.1.2", 4000, 5353)),
      back(datagram("10.244.1.3", "10.244.1.2", 4000, 5353)),
      bothWays(lab, usual, "tun1", a, b),
      bothWays(lab, byHand, "host-pod", d, e),
    );
    return [
      ratio("VPP: between pods that are backends and clients / plain forwarding", [pods, base], "clocks", {
        atMost: 1.5,
      }),
      ratio("VPP: to a service / plain forwarding", [service, base], "clocks", { atMost: 3 }),
      ratio("VPP: to a service by TCP / plain forwarding", [request, base], "clocks", { atMost: 3 }),
      ratio("VPP: a backend's answer by TCP / plain forwarding", [answer, base], "clocks"),
      ratio("VPP: a backend's answer by UDP / plain forwarding", [datagramAnswer, base], "clocks"),
      ratio("VPP: into and out of the overlay / a tunnel set up by hand", [ours, theirs], "clocks", { atMost: 1.5 }),
    ];
  });
