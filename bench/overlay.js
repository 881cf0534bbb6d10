import { cluster, kernelNode } from "../test/rig/kernel-node.js";
import { Lab } from "../test/rig/lab.js";
import { Machine } from "../test/rig/machine.js";

const ROUNDS = 9;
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

async function throughput(lab, [one, other]) {
  const report = await lab.machine.sh(`
    ip netns exec ${other.name} iperf3 -s -1 >/dev/null &
    until ip netns exec ${other.name} ss -Hltn | grep -q 5201; do sleep 0.02; done
    ip netns exec ${one.name} iperf3 -J -t 1 -c ${other.addresses[0]}; wait`);
  return JSON.parse(report).end.sum_received.bits_per_second / 1e9;
}

/** Three pairs of nodes on one wire, measured in turns: ours, bare kernel VXLAN, and kernel VXLAN with our rules. */
export async function overlay() {
  const machine = Machine.namespaces();
  try {
    const lab = await Lab.build(machine, { nodes: ["a", "b", "c", "d", "e", "f"] });
    const { a, b, c, d, e, f } = lab;
    lab.nodes = [a, b];
    await cluster(lab, ["ebpf", "ebpf"], { policy: POLICY });
    for (const [node, peer] of [
      [c, d],
      [d, c],
      [e, f],
      [f, e],
    ])
      node.pod = await kernelNode(node, [peer]);
    for (const node of [e, f]) await node.sh(rules(node.pod));
    const pairs = [
      [a, b],
      [c, d],
      [e, f],
    ].map((nodes) => nodes.map(({ pod }) => pod));
    const talks = await Promise.all(
      pairs.map(([one, other]) => lab.converse(one.name, other.name, other.addresses[0])),
    );
    const [times, rates] = [[], []];
    for (let round = 0; round < ROUNDS; round++) {
      times.push([]);
      rates.push([]);
      for (const { handle } of talks) times[round].push(await machine.call("round_trip", { handle, seconds: 0.4 }));
      for (const pair of pairs) rates[round].push(await throughput(lab, pair));
    }
    const ratio = (work, rounds, peer, unit, target) => ({
      work,
      unit: "x",
      samples: rounds.map((round) => round[0] / round[peer]),
      note: `last round ${rounds.at(-1)[0].toFixed(1)} and ${rounds.at(-1)[peer].toFixed(1)} ${unit}`,
      ...target,
    });
    return [
      ratio("eBPF pod to pod round trip / bare kernel VXLAN", times, 1, "µs", { atMost: 0.95 }),
      ratio("eBPF pod to pod round trip / kernel VXLAN with nftables", times, 2, "µs", { atMost: 0.9 }),
      ratio("eBPF pod to pod TCP throughput / bare kernel VXLAN", rates, 1, "Gbit/s"),
      ratio("eBPF pod to pod TCP throughput / kernel VXLAN with nftables", rates, 2, "Gbit/s", { atLeast: 1 }),
    ];
  } finally {
    await machine.stop();
  }
}
