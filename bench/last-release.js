/** Nodes of the working tree and of the last release, side by side. */
import { cluster } from "../test/rig/kernel-node.js";
import { builtRelease, LAST_RELEASE, usePackage } from "../test/rig/releases.js";
import { inLab, inTurns, packetRate, pairsOf, ratio, roundTrips, throughput, timeStart } from "./measure.js";
import { outage } from "./outages.js";

const PODS = 250;

/** `trialOn` sets a node up, and gives what takes one sample in seconds. */
const compared = (work, rounds, atMost, trialOn) =>
  inLab({ nodes: ["a", "b"], settings: { maxPods: 110 } }, async (lab) => {
    usePackage(lab.b, await builtRelease(LAST_RELEASE));
    const samples = await inTurns(rounds, await trialOn(lab.a, lab), await trialOn(lab.b, lab));
    return ratio(`VPP: ${work} / ${LAST_RELEASE}`, samples, "s", { atMost });
  });

async function crash(node, lab) {
  await node.configure({ nodes: [node.entry] });
  await node.start();
  const pod = await node.addPod(`${node.name}-pod`);
  return async () => {
    // An agent gives up on a VPP that dies too often.
    await node.stop();
    const { pid } = (await node.start()).vpp;
    return outage(lab, pod, () => node.signal("KILL", pid).then(() => node.ready(({ vpp }) => vpp.pid !== pid)));
  };
}

async function newManager(node, lab) {
  await node.configure({ nodes: [node.entry], vpp: { manager: "external" } });
  await node.startManager();
  await node.start();
  const pod = await node.addPod(`${node.name}-pod`);
  return async () => {
    await node.startManager();
    const seconds = await outage(lab, pod, () => node.stop("TERM", node.managers.at(-2)));
    await node.ready();
    return seconds;
  };
}

async function convergence(node) {
  await node.configure({ nodes: [node.entry], maxPods: PODS });
  await node.start();
  for (let n = 0; n < PODS; n++) await node.addPod(`${node.name}-${n}`);
  await node.cli("release");
  return async () => {
    const seconds = await timeStart(node);
    await node.cli("release");
    return seconds;
  };
}

export const podOutages = async () => [
  await compared("a pod's outage at a crash", 5, 0.5, crash),
  await compared("a pod's outage at a new manager", 3, 0.5, newManager),
];

export const converging = async () => [await compared(`converging with ${PODS} pods`, 3, 0.4, convergence)];

/** Each release has two eBPF nodes with ten policy rules. A pod on the first calls a service whose backend is on the second. */
export const ebpfSinceRelease = () =>
  inLab({ nodes: ["a", "b", "c", "d"] }, async (lab) => {
    const [pairs, address] = [pairsOf(lab), "10.96.0.1"];
    for (const node of pairs[1]) usePackage(node, await builtRelease(LAST_RELEASE));
    const policy = Array.from({ length: 10 }, (_, n) => ({ action: "deny", protocol: "udp", ports: [9990 + n] }));
    for (const pair of pairs) {
      const backend = pair[1].podCidrs[0].replace("0/24", "2");
      const ports = ["tcp", "udp"].flatMap((protocol) =>
        [5201, 7002].map((port) => ({ protocol, port, backends: [`${backend}:${port}`] })),
      );
      lab.nodes = pair;
      await cluster(lab, ["ebpf", "ebpf"], { policy, services: [{ name: "one", clusterIPs: [address], ports }] });
    }
    const row = async (work, unit, target, measureOf) => {
      const measures = await Promise.all(pairs.map(([near, far]) => measureOf(near.pod, far.pod)));
      return ratio(`eBPF: ${work} / ${LAST_RELEASE}`, await inTurns(61, ...measures), unit, target);
    };
    const connections = (client, server) => () =>
      lab.machine.call("connection_rate", {
        source: client.name,
        sink: server.name,
        address,
        port: 7002,
        backend_port: 7002,
        seconds: 0.2,
      });
    const asFast = { atLeast: 0.95 };
    return [
      await row("a UDP round trip between pods", "µs", { atMost: 1.05 }, (client, server) =>
        roundTrips(lab, client, server),
      ),
      await row(
        "64-byte packets to a service",
        "kpps",
        asFast,
        (client, server) => () => packetRate(lab, client.name, server.name, address),
      ),
      await row(
        "TCP between pods",
        "Gbit/s",
        asFast,
        (client, server) => () => throughput(lab, client.name, server.name, server.addresses[0]),
      ),
      await row("new connections to a service", "/s", asFast, connections),
    ];
  });
