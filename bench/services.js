import { cluster, kernelNode } from "../test/rig/kernel-node.js";
import { inLab, inTurns, ratio } from "./measure.js";

const PORT = 8080;

const vipOf = (n) => `10.${96 + (n >> 16)}.${(n >> 8) & 255}.${n & 255}`;

/** Each has a list of backends of its own. Only the last leads to `backend`. */
const manyServices = (count, backend) =>
  Array.from({ length: count }, (_, n) => ({
    name: `service-${n}`,
    clusterIPs: [vipOf(n + 1)],
    ports: [{ port: 80, backends: [`${backend}:${n === count - 1 ? PORT : 10_000 + n}`] }],
  }));

/** As kube-proxy's nftables mode has it: a verdict map, and a chain for each service. */
const verdictMap = (services) => `table ip bench {
  ${services.map(({ name, ports }) => `chain ${name} { meta l4proto tcp dnat to ${ports[0].backends[0]}; }`).join("\n")}
  map services {
    type ipv4_addr . inet_proto . inet_service : verdict
    elements = { ${services.map(({ name, clusterIPs }) => `${clusterIPs[0]} . tcp . 80 : goto ${name}`).join(",\n")} }
  }
  chain prerouting { type nat hook prerouting priority dstnat; ip daddr . meta l4proto . th dport vmap @services; }
}`;

/** Pairs of nodes: the client's has the services, and the backend is a pod on the other. */
export const services = (dataplane) =>
  inLab({ nodes: ["a", "b", "c", "d", "e", "f"] }, async (lab) => {
    const { a, b, c, d, e, f, machine } = lab;
    const rate =
      ({ pod: client }, { pod: server }, count) =>
      () =>
        machine.call("connection_rate", {
          source: client.name,
          sink: server.name,
          address: vipOf(count),
          port: 80,
          backend_port: PORT,
          seconds: 0.2,
        });
    for (const [node, peer, count] of [
      [a, b, 10_000],
      [c, d, 10],
    ]) {
      lab.nodes = [node, peer];
      await cluster(lab, [dataplane, "ebpf"]);
      await node.reload({ services: manyServices(count, peer.pod.addresses[0]) });
    }
    const contenders = [rate(a, b, 10_000), rate(c, d, 10)];
    if (dataplane === "ebpf") {
      e.pod = await kernelNode(e, [f]);
      f.pod = await kernelNode(f, [e]);
      await machine.call("write", {
        path: "/run/lab/rules",
        text: verdictMap(manyServices(10_000, f.pod.addresses[0])),
      });
      await e.sh("nft -f /run/lab/rules");
      contenders.push(rate(e, f, 10_000));
    }
    const [many, few, kernel] = await inTurns(15, ...contenders);
    const cost = (rates) => rates.map((each) => 1e6 / each);
    return [
      ratio(`${dataplane}: a new connection, 10,000 services / 10`, [cost(many), cost(few)], "µs", { atMost: 1.1 }),
      ...(kernel
        ? [
            ratio("ebpf: new connections, 10,000 services / nftables verdict map", [many, kernel], "/s", {
              atLeast: 1.1,
            }),
          ]
        : []),
    ];
  });
