import { cluster, kernelNode } from "../test/rig/kernel-node.js";
import { inLab, inTurns, packetRate, ratio, throughput } from "./measure.js";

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

/** Three pairs of nodes on one wire: ours, bare kernel VXLAN, and kernel VXLAN with our rules. */
export const overlay = () =>
  inLab({ nodes: ["a", "b", "c", "d", "e", "f"] }, async (lab) => {
    const { a, b, c, d, e, f } = lab;
    const pairs = [
      [a, b],
      [c, d],
      [e, f],
    ];
    lab.nodes = [a, b];
    await cluster(lab, ["ebpf", "ebpf"], { policy: POLICY });
    for (const pair of pairs.slice(1))
      for (const [node, peer] of [pair, pair.toReversed()]) node.pod = await kernelNode(node, [peer]);
    for (const node of [e, f]) await node.sh(rules(node.pod));
    const ends = pairs.map(([{ pod: one }, { pod: other }]) => [one.name, other.name, other.addresses[0]]);
    const talks = await Promise.all(ends.map((each) => lab.converse(...each)));
    const roundTrips = talks.map(
      ({ handle }) =>
        () =>
          lab.machine.call("round_trip", { handle, seconds: 0.1 }),
    );
    const [ours, bare, ruled] = await inTurns(41, ...roundTrips);
    const compared = (measure) => inTurns(9, ...[ends[0], ends[2]].map((each) => () => measure(lab, ...each)));
    const rows = [
      ratio("eBPF round trip / kernel VXLAN with nftables", [ours, ruled], "µs", { atMost: 0.85 }),
      ratio("eBPF round trip / bare kernel VXLAN", [ours, bare], "µs", { atMost: 0.95 }),
      ratio("eBPF small packets / kernel VXLAN with nftables", await compared(packetRate), "kpps", { atLeast: 1.2 }),
      ratio("eBPF TCP throughput / kernel VXLAN with nftables", await compared(throughput), "Gbit/s", { atLeast: 1 }),
    ];
    for (const node of [a, b]) await node.reload({ masquerade: {} });
    const masquerading = await inTurns(41, roundTrips[0], roundTrips[2]);
    return [...rows, ratio("eBPF round trip with masquerade on / kernel VXLAN with nftables", masquerading, "µs")];
  });
