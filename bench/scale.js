/** One node of each dataplane in a cluster that grows, from nothing, to a tenth of the full size and then to all of it. */
import { setTimeout as sleep } from "node:timers/promises";
import { VPP_BINARY } from "../test/rig/announce.js";
import { ApiServer, nodeObject } from "../test/rig/kubernetes.js";
import { Lab } from "../test/rig/lab.js";
import { ROOT } from "../test/rig/machine.js";
import { timeAdd } from "./cni.js";
import { inLab, inTurns, median, ratio, timed } from "./measure.js";

const FULL = { pods: 250, peers: 5000, services: 10_000 };
const SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const CLUSTER = { podCidrs: ["10.128.0.0/9"], serviceCidrs: ["10.96.0.0/16"] };
/** Long enough to hold a full pass, however rare. */
const IDLE_SECONDS = 300;
const ROUNDS = 15;

const range = (from, to) => Array.from({ length: to - from }, (_, n) => from + n);
const pair = (n) => `${n >> 8}.${n & 255}`;
const endpoints = (n) => [0, 1].map((host) => ({ addresses: [`10.${128 + (n >> 8)}.${n & 255}.${2 + host}`] }));

const addNode = (node) => ["POST", "/api/v1/nodes", nodeObject(node)];
const addPeer = (n) =>
  addNode({
    name: `peer-${n}`,
    addresses: [`172.16.${pair(n + 1)}`],
    podCidrs: [`10.${128 + (n >> 8)}.${n & 255}.0/24`],
  });

function addService(n) {
  const metadata = { name: `service-${n}`, labels: { "kubernetes.io/service-name": `service-${n}` } };
  return [
    [
      "POST",
      "/api/v1/namespaces/default/services",
      { metadata, spec: { clusterIP: `10.96.${pair(n + 256)}`, ports: [{ port: 80 }] } },
    ],
    ["POST", SLICES, { metadata, addressType: "IPv4", ports: [{ name: "", port: 8080 }], endpoints: endpoints(n) }],
  ];
}

/** In milliseconds, of all the agent's threads. */
async function cpuOf({ machine, pid }) {
  const lines = (await machine.sh(`cat /proc/${pid}/task/*/schedstat`)).trim().split("\n");
  return lines.reduce((sum, line) => sum + Number(line.split(" ")[0]), 0) / 1e6;
}

/** For each node, the CPU time that its agent spends on `action`. */
async function cpuDuring(nodes, action) {
  const before = await Promise.all(nodes.map(cpuOf));
  await action();
  return (await Promise.all(nodes.map(cpuOf))).map((after, position) => after - before[position]);
}

/** By node, the samples of what one more of each thing costs. */
async function costs(api, nodes) {
  let n = 20_000;
  const settled = (action) => () => cpuDuring(nodes, () => action().then(() => sleep(100)));
  const [peer, service, route] = await inTurns(
    ROUNDS,
    async () => {
      const cost = await settled(() => api.send([addPeer(++n)]))();
      await settled(() => api.send([["DELETE", `/api/v1/nodes/peer-${n}`, {}]]))();
      return cost;
    },
    settled(() => api.send([["PATCH", `${SLICES}/service-0`, { endpoints: endpoints(n) }]])),
    settled(() => Promise.all(nodes.map((node) => node.sh(`ip route replace 100.64.${pair(n)} via ${Lab.RTR[0]}`)))),
  );
  const found = [];
  for (const [position, node] of nodes.entries()) {
    await node.sh("ip route flush root 100.64.0.0/16");
    const [pod] = await inTurns(ROUNDS, () => timeAdd(node));
    const own = (samples) => samples.map((each) => each[position]);
    found.push({ pod, peer: own(peer), service: own(service), route: own(route) });
  }
  return found;
}

async function stage(api, nodes, from, to) {
  await api.send([
    ...range(from.peers, to.peers).map(addPeer),
    ...range(from.services, to.services).flatMap(addService),
  ]);
  const seconds = [];
  for (const node of nodes) {
    await node.start();
    for (const n of range(from.pods, to.pods)) await node.addPod(`${node.name}-${n}`);
    await node.cli("release");
    await node.machine.sh(`rm ${node.runDir}/cluster.json`);
    seconds.push(await timed(() => node.spawn().then(() => node.ready(() => true, 600))));
  }
  await sleep(15_000);
  return (await costs(api, nodes)).map((each, position) => ({ ...each, seconds: [seconds[position]] }));
}

export const scale = () =>
  inLab({ nodes: ["a", "b"] }, async (lab) => {
    const api = await ApiServer.start(lab);
    await api.kubectl(["apply", "-k", `${ROOT}config/kubernetes/base`]);
    await api.mountToken();
    const nodes = lab.nodes.slice(0, VPP_BINARY ? 2 : 1);
    for (const [position, node] of nodes.entries()) {
      await api.send([addNode({ ...node.entry, podCidrs: node.podCidrs.slice(0, 1) })]);
      const dataplane = position ? "vpp" : "ebpf";
      await node.configure({
        dataplane,
        nodes: undefined,
        kubernetes: {},
        cluster: CLUSTER,
        masquerade: {},
        maxPods: FULL.pods + 1,
      });
      node.environment = api.environment;
    }
    const sizes = [
      { pods: 0, peers: 0, services: 0 },
      { pods: 0, peers: 1, services: 10 },
    ];
    sizes.push({ pods: FULL.pods / 10, peers: FULL.peers / 10, services: FULL.services / 10 }, FULL);
    const stages = [];
    for (const [position, size] of sizes.slice(1).entries()) {
      if (position > 0) for (const node of nodes) await node.cli("release");
      stages.push(await stage(api, nodes, sizes[position], size));
    }
    const idle = await cpuDuring(nodes, () => sleep(IDLE_SECONDS * 1000));
    const rows = [];
    for (const [position, { config, pid }] of nodes.entries()) {
      const [empty, tenth, full] = stages.map((each) => each[position]);
      const [, peak, now] = /VmHWM:\s+(\d+)\s+kB\s+VmRSS:\s+(\d+)/.exec(
        await lab.machine.sh(`cat /proc/${pid}/status`),
      );
      const title = `${config.dataplane}, full size`;
      const more = (what, key, unit, atMost) =>
        ratio(`${title}: ${what} / when empty`, [full[key], full[key].map(() => median(empty[key]))], unit, { atMost });
      rows.push(
        {
          work: `${title}: the agent's memory`,
          samples: [now / 1000],
          unit: " MB",
          atMost: 200,
        },
        { work: `${title}: its peak`, samples: [peak / 1000], unit: " MB", atMost: 200 },
        {
          work: `${title}: the idle agent's share of a core`,
          samples: [idle[position] / IDLE_SECONDS / 10],
          unit: "%",
          atMost: 1,
        },
        more("adding a pod", "pod", "ms", 1.5),
        more("adding a peer", "peer", "ms of CPU", 1.5),
        more("adding a route", "route", "ms of CPU", 1.5),
        more("changing a service", "service", "ms of CPU", 2),
        ratio(`${title}: converging / a tenth of it`, [full.seconds, tenth.seconds], "s", { atMost: 12 }),
      );
    }
    return rows;
  });
