import { cluster, kernelNode } from "../test/rig/kernel-node.js";
import { inLab, inTurns, packetRate, pairsOf, ratio, roundTrips, throughput } from "./measure.js";

const PORTS = Array.from({ length: 10 }, (_, n) => 9990 + n);
const POLICY = PORTS.map((port) => ({ action: "deny", protocol: "udp", ports: [port] }));

/** What POLICY does, with the source check that pods get. */
const rules = (pod) => `nft -f - <<END
table inet bench {
  chain rules {
    ct state established,related accept
    ${PORTS.map((port) => `udp dport ${port} drop`).join("\n    ")}
  }
  chain input { type filter hook input priority 0; iifname { "eth0", "overlay" } jump rules; }
  chain forward {
    type filter hook forward priority 0
    iifname "pod" ip saddr != ${pod.addresses[0]} drop
    iifname { "eth0", "overlay" } jump rules
  }
}
END`;

const compareRoundTrips = async (lab, pairs) =>
  inTurns(41, ...(await Promise.all(pairs.map(([one, other]) => roundTrips(lab, one.pod, other.pod)))));

/** Three pairs of nodes on one wire: ours, bare kernel VXLAN, and kernel VXLAN with our rules. */
export const overlay = () =>
  inLab({ nodes: ["a", "b", "c", "d", "e", "f"] }, async (lab) => {
    const pairs = pairsOf(lab);
    lab.nodes = pairs[0];
    await cluster(lab, ["ebpf", "ebpf"], { policy: POLICY });
    for (const pair of pairs.slice(1))
      for (const [node, peer] of [pair, pair.toReversed()]) node.pod = await kernelNode(node, [peer]);
    for (const node of pairs[2]) await node.sh(rules(node.pod));
    const [ours, bare, ruled] = await compareRoundTrips(lab, pairs);
    const ends = pairs.map(([{ pod: one }, { pod: other }]) => [one.name, other.name, other.addresses[0]]);
    const compared = (measure, peer) =>
      inTurns(41, ...[ends[0], ends[peer]].map((each) => () => measure(lab, ...each)));
    return [
      ratio("eBPF round trip / kernel VXLAN with nftables", [ours, ruled], "µs", { atMost: 0.85 }),
      ratio("eBPF round trip / bare kernel VXLAN", [ours, bare], "µs", { atMost: 0.95 }),
      ratio("eBPF small packets / kernel VXLAN with nftables", await compared(packetRate, 2), "kpps", { atLeast: 1.2 }),
      ratio("eBPF: pod TCP through the overlay / bare kernel VXLAN", await compared(throughput, 1), "Gbit/s", {
        atLeast: 1,
      }),
    ];
  });

/** The same with no tunnel: ours, bare kernel VXLAN, and plain kernel routing with our rules. */
export const direct = () =>
  inLab({ nodes: ["a", "b", "c", "d", "e", "f"] }, async (lab) => {
    const pairs = pairsOf(lab);
    const settings = { policy: POLICY, overlay: { mode: "direct" } };
    for (const [position, kind] of ["ebpf", "kernel", "kernel"].entries()) {
      lab.nodes = pairs[position];
      await cluster(lab, [kind, kind], position === 1 ? {} : settings);
    }
    for (const node of pairs[2]) await node.sh(rules(node.pod));
    const [ours, bare, routed] = await compareRoundTrips(lab, pairs);
    return [
      ratio("eBPF direct round trip / bare kernel VXLAN", [ours, bare], "µs", { atMost: 0.85 }),
      ratio("eBPF direct round trip / kernel routing with nftables", [ours, routed], "µs", { atMost: 1 }),
    ];
  });
