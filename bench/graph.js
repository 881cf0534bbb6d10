/** What a packet costs inside VPP, by its own packet generator and clock counters. The drivers are left out. */
import { cluster, derivedMac } from "../test/rig/kernel-node.js";
import { frame, ip, udp, vxlan } from "../test/rig/packets.js";
import { bareVpp, vppctlAt } from "./bare-vpp.js";
import { inLab, inTurns, ratio } from "./measure.js";

const PACKETS = 50_000;
const ROUNDS = 15;
const POD_MAC = "02:ca:11:c0:fe:01";

export const datagram = (from, to, port, sourcePort = 4000) =>
  ip(udp({ from, to }, sourcePort, port, Buffer.alloc(18)));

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

/** A pod, a wire and a tunnel to node b, on interfaces that only count. */
async function tunnelByHand(lab) {
  const { a, b } = lab;
  const vppctl = await bareVpp(lab, "d", ["vxlan"]);
  await vppctl(
    ...[a.nicMac, POD_MAC].flatMap((mac, n) => [
      `create packet-generator interface pg${n + 1}`,
      `set interface mac address pg${n + 1} ${mac}`,
      `set interface state pg${n + 1} up`,
    ]),
    "set interface ip address pg1 192.168.0.1/24",
    `set ip neighbor pg1 192.168.0.2 ${b.nicMac} static`,
    "set interface unnumbered pg2 use pg1",
    `set ip neighbor pg2 10.244.1.2 ${POD_MAC} static no-fib-entry`,
    "ip route add 10.244.1.2/32 via 10.244.1.2 pg2",
    "create vxlan tunnel src 192.168.0.1 dst 192.168.0.2 vni 4096 instance 0 decap-next node ethernet-input",
    `set interface mac address vxlan_tunnel0 ${derivedMac("a")}`,
    "set interface unnumbered vxlan_tunnel0 use pg1",
    `set ip neighbor vxlan_tunnel0 10.244.2.1 ${derivedMac("b")} static no-fib-entry`,
    "ip route add 10.244.2.0/24 via 10.244.2.1 vxlan_tunnel0",
  );
  return vppctl;
}

/** Node a has the shipped defaults, and node c translates nothing. */
export const graph = () =>
  inLab({ nodes: ["a", "b", "c", "d"] }, async (lab) => {
    const { a, b, c } = lab;
    const serving = (name, address, backend) => ({
      name,
      clusterIPs: [address],
      ports: [{ protocol: "udp", port: 53, backends: [`${backend}:5353`] }],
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
    const [usual, plain, byHand] = [await vppOf(a), await vppOf(c), await tunnelByHand(lab)];
    const between = (vppctl, packet) => fromPod(lab, vppctl, "tun1", "tun2", packet);
    const outward = frame(POD_MAC, datagram("10.244.1.2", "10.244.2.2", 5000));
    const inner = frame(derivedMac("a"), datagram("10.244.2.2", "10.244.1.2", 5000), derivedMac("b"));
    const inward = frame(a.nicMac, vxlan({ from: b.addresses[0], to: a.addresses[0] }, inner));
    const bothWays = (vppctl, wire, pod) => async () =>
      (await clocks(lab, vppctl, { from: pod, to: wire }, outward)()) +
      (await clocks(lab, vppctl, { from: wire, to: pod }, inward)());
    // The second pod is a backend. Here it becomes a client too.
    await fromPod(lab, usual, "tun2", "tun1", datagram("10.244.1.3", "10.96.0.11", 53))();
    const [base, pods, service, ours, theirs] = await inTurns(
      ROUNDS,
      between(plain, datagram("10.244.3.2", "10.244.3.3", 5000)),
      between(usual, datagram("10.244.1.2", "10.244.1.3", 5000)),
      between(usual, datagram("10.244.1.2", "10.96.0.10", 53)),
      bothWays(usual, "host-eth0", "tun1"),
      bothWays(byHand, "pg1", "pg2"),
    );
    return [
      ratio("VPP: between pods that are backends and clients / plain forwarding", [pods, base], "clocks", {
        atMost: 1.5,
      }),
      ratio("VPP: to a service / plain forwarding", [service, base], "clocks", { atMost: 3 }),
      ratio("VPP: into and out of the overlay / a tunnel set up by hand", [ours, theirs], "clocks", { atMost: 1.5 }),
    ];
  });
