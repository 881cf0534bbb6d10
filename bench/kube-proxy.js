/**
 * tapwright against the real kube-proxy over kernel VXLAN, on one API server with 10,000 services. The nodes a and b run eBPF,
 * c and d kube-proxy in nftables mode, e VPP, and f and g kube-proxy in iptables mode. Only the one that is being measured
 * follows the cluster.
 */

import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { VPP_BINARY } from "../test/rig/announce.js";
import { kernelNode, kernelPod } from "../test/rig/kernel-node.js";
import { masqueradePods, startKubeProxy } from "../test/rig/kube-proxy.js";
import { nodeObject } from "../test/rig/kubernetes.js";
import { ROOT } from "../test/rig/machine.js";
import { PolicyLab } from "../test/rig/policy-lab.js";
import { CLUSTER } from "../test/rig/service-cases.js";
import { inLab, inTurns, median, packetRate, ratio, roundTrips, timed, timeStart, untilAnswered } from "./measure.js";
import { filler, SLICES, service } from "./service-requests.js";

const SERVICES = 10_000;
const NODES = ["a", "b", "c", "d", "e", "f", "g"];
/** Of the services that traffic goes to, by their ports: for iperf3, round trips, new connections and changes. */
const PORTS = [
  ["TCP", 5201],
  ["UDP", 5201],
  ["UDP", 7001],
  ["TCP", 7002],
  ["UDP", 7003],
];

/** A contender has a `client` pod, two `backends` on its far node, the `address` of its service, and a way to start. */
function ours(node, far, number) {
  return {
    node,
    client: node.pod,
    backends: far.backends,
    address: `10.96.1.${number}`,
    forget: async () => {
      await node.cli("release");
      await node.machine.sh(`rm -f ${node.runDir}/cluster.json`);
    },
    start: () => timeStart(node, { seconds: 300, pauseMs: 50 }),
  };
}

const FLUSH = {
  nftables: "for family in ip ip6; do nft delete table $family kube-proxy 2>/dev/null || true; done",
  iptables: `for tool in iptables ip6tables; do printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | $tool-restore; done`,
};

function theirs(node, far, api, mode) {
  const { lab } = node;
  const address = mode === "nftables" ? "10.96.1.3" : "10.96.1.4";
  const tools = execFileSync("sh", [`${ROOT}bench/kube-proxy-tools.sh`], { encoding: "utf8" }).trim();
  return {
    mode,
    node,
    client: node.pod,
    backends: far.backends,
    address,
    forget: async () => {
      if (node.pid) await node.stop("KILL");
      await node.sh(`PATH=${tools}:$PATH; ${FLUSH[mode]}`);
    },
    // It writes all its rules in one transaction.
    start: async () => {
      node.pid = await startKubeProxy(node, api, CLUSTER.podCidrs, { mode, tools });
      await lab.machine.until(
        async () => (await lab.visit(node.pod.name, address, 7003, { udp: true, timeout: 0.05 })).intact === true,
        600,
        50,
      );
    },
  };
}

async function contendersIn(lab, count) {
  const { a, b, c, d, e, f, g } = lab;
  lab.nodes = [a, b, ...(VPP_BINARY ? [e] : [])];
  const { api } = await PolicyLab.start(lab, ["ebpf", "ebpf", "vpp"], {
    cluster: { ...CLUSTER, podCidrs: ["10.128.0.0/9", CLUSTER.podCidrs[1]] },
  });
  await api.send([c, d, f, g].map((node) => ["POST", "/api/v1/nodes", nodeObject(node)]));
  for (const node of lab.nodes) node.pod = await node.addPod(`${node.name}-pod`);
  for (const [node, peer] of [
    [c, d],
    [d, c],
    [f, g],
    [g, f],
  ]) {
    node.pod = await kernelNode(node, [peer]);
    await masqueradePods(node, CLUSTER.podCidrs);
  }
  b.backends = [b.pod, await b.addPod("b-two")];
  for (const far of [d, g]) far.backends = [far.pod, await kernelPod(far, `${far.name}-two`, { host: 3, link: "two" })];
  for (const { name } of [b, d, g].flatMap(({ backends }) => backends)) await lab.backend(name, 7003);
  const contenders = [
    ours(a, b, 1),
    theirs(c, d, api, "nftables"),
    theirs(f, g, api, "iptables"),
    ...(VPP_BINARY ? [ours(e, b, 2)] : []),
  ];
  for (const { forget } of contenders) await forget();
  await api.send([
    ...contenders.flatMap(({ node, address, backends }) =>
      service(node.name, address, PORTS, [backends[0].addresses[0]]),
    ),
    ...Array.from({ length: count }, (_, n) => filler(n)).flat(),
  ]);
  // The far nodes get their rules once, and then only forward.
  for (const [far, mode] of [
    [d, "nftables"],
    [g, "iptables"],
  ]) {
    await theirs(far, far, api, mode).start();
    await far.stop("KILL");
  }
  await b.ready(({ services }) => services.length > count, 120);
  await b.stop("KILL");
  return { api, contenders };
}

/** Compares one of ours with whichever mode of kube-proxy did better. `samples` are in the order of the contenders. */
function againstBest(work, samples, position, unit, target) {
  const nftablesIsLess = median(samples[1]) < median(samples[2]);
  const best = nftablesIsLess === Boolean(target.atMost) ? 1 : 2;
  const row = ratio(`${work} / kube-proxy`, [samples[position], samples[best]], unit, target);
  return { ...row, note: `${row.note}, in ${best === 1 ? "nftables" : "iptables"} mode` };
}

export const kubeProxy = () =>
  inLab({ nodes: NODES }, async (lab) => {
    const { api, contenders } = await contendersIn(lab, SERVICES);
    const [starts, changes] = [contenders.map(() => []), contenders.map(() => [])];
    for (let round = 0; round < 2; round++)
      for (const [position, { node, mode, forget, start, client, backends, address }] of contenders.entries()) {
        await forget();
        starts[position].push(await timed(start));
        await sleep(5000);
        for (const backend of [1, 0, 1, 0].map((which) => backends[which])) {
          // kube-proxy writes at most once a second, and that wait is not held against it.
          await sleep(2000);
          const change = [`${SLICES}/${node.name}`, { endpoints: [{ addresses: [backend.addresses[0]] }] }];
          changes[position].push(
            await untilAnswered(lab, api, change, { pod: client.name, address, port: 7003, backend: backend.name }),
          );
        }
        await sleep(2000);
        // What it has programmed goes on forwarding.
        await node.stop("KILL");
        if (mode) node.pid = undefined;
      }
    // The shortcut is open only while an agent runs.
    for (const node of [lab.a, lab.b]) await node.spawn().then(() => node.ready(undefined, 120));
    await api.down();
    const inKernel = contenders.slice(0, 3);
    const trips = await Promise.all(
      inKernel.map(({ client, backends, address }) =>
        roundTrips(lab, client, backends[0], { address, port: 7001, backendPort: 7001 }),
      ),
    );
    const connections = inKernel.map(
      ({ client, backends, address }) =>
        () =>
          lab.machine.call("connection_rate", {
            source: client.name,
            sink: backends[0].name,
            address,
            port: 7002,
            backend_port: 7002,
            seconds: 0.2,
          }),
    );
    const named = Object.entries({ ...(VPP_BINARY && { VPP: 3 }), eBPF: 0 });
    return [
      ...named.flatMap(([name, position]) => [
        againstBest(`${name}: from a changed EndpointSlice to traffic`, changes, position, "ms", { atMost: 0.5 }),
        againstBest(`${name}: from a cold start to 10,000 served`, starts, position, "s", { atMost: 1 }),
      ]),
      againstBest("eBPF: a round trip to a cluster IP", await inTurns(41, ...trips), 0, "µs", { atMost: 0.8 }),
      againstBest("eBPF: new connections, 10,000 services", await inTurns(41, ...connections), 0, "/s", {
        atLeast: 1.25,
      }),
    ];
  });

/** The packets of an open flow cost the same with any number of services, so this group has few, and is quick. */
export const kubeProxyPackets = () =>
  inLab({ nodes: NODES }, async (lab) => {
    const inKernel = (await contendersIn(lab, 10)).contenders.slice(0, 3);
    for (const { start } of inKernel) await start();
    await lab.b.spawn().then(() => lab.b.ready());
    const rates = inKernel.map(
      ({ client, backends, address }) =>
        () =>
          packetRate(lab, client.name, backends[0].name, address),
    );
    return [
      againstBest("eBPF: small packets to a cluster IP", await inTurns(41, ...rates), 0, "kpps", { atLeast: 1.5 }),
    ];
  });
