/** Small packets between two pods by memif. One more VPP is the application of both, so that it and the node's have a core each. */
import { setTimeout as sleep } from "node:timers/promises";
import { busySeconds } from "../test/rig/busy.js";
import { ROOT } from "../test/rig/machine.js";
import { annotated, EXAMPLE_ANNOTATIONS } from "../test/rig/memif.js";
import { join, staticIpam } from "../test/rig/networks.js";
import { frame, ip, udp } from "../test/rig/packets.js";
import { bareVpp } from "./bare-vpp.js";
import { inLab, inTurns, ratio } from "./measure.js";

const ROUNDS = 15;
const [VIP, PORT] = ["10.96.1.1", 4444];
const [CLIENT, BACKEND] = ["10.244.1.2", "10.244.1.3"];
const MACS = ["02:00:00:00:01:01", "02:00:00:00:01:02"];

/** Starts an application that sends by the first socket without end. Gives what counts a second's packets at the second. */
async function flood(lab, namespace, sockets, to, forwarder, mode = "ip") {
  const datagram = (size) => ip(udp({ from: CLIENT, to }, PORT, PORT, Buffer.alloc(size)));
  const packet = mode === "ip" ? datagram(36) : frame(MACS[1], datagram(22), MACS[0]);
  const application = await bareVpp(lab, namespace, ["memif"]);
  await application(
    ...sockets.flatMap((socket, position) => [
      `create memif socket id ${position + 1} filename ${socket}`,
      `create interface memif socket-id ${position + 1} slave ${mode === "ip" ? "mode ip" : `hw-addr ${MACS[position]}`}`,
      `set interface state memif${position + 1}/0 up`,
    ]),
    `packet-generator new { name s size 64-64 node memif1/0-output tx-interface memif1/0 data { hex 0x${packet.toString("hex")} } }`,
  );
  await lab.until(async () => (await application("show memif")).match(/flags.* connected/g)?.length === 2, 20);
  await application("packet-generator enable-stream s");
  const polling = [application.pid, forwarder];
  for (const [core, pid] of polling.entries()) await lab.machine.sh(`taskset -cp ${core} ${pid}`);
  const signal = (name) => Promise.all(polling.map((pid) => lab.a.signal(name, pid)));
  const received = async () => Number(/rx packets +(\d+)/.exec(await application("show interface memif2/0"))?.[1] ?? 0);
  return {
    pause: () => signal("STOP"),
    count: async () => {
      await signal("CONT");
      const before = await received();
      await sleep(1000);
      const count = (await received()) - before;
      await signal("STOP");
      return count;
    },
  };
}

async function throughOurs(lab) {
  const { a } = lab;
  await a.configure({
    memif: { namespaces: ["*"] },
    services: [
      { name: "one", clusterIPs: [VIP], ports: [{ protocol: "udp", port: PORT, backends: [`${BACKEND}:${PORT}`] }] },
    ],
    policy: Array.from({ length: 10 }, (_, n) => ({ action: "deny", protocol: "udp", ports: [9990 + n] })),
  });
  const { vpp } = await a.start();
  const pods = ["one", "other"];
  for (const name of pods) await a.addPod(name, annotated(EXAMPLE_ANNOTATIONS));
  const { pause, count } = await flood(
    lab,
    "one",
    pods.map((name) => `abstract:vpp/memif-eth0,netns_name=${name}`),
    VIP,
    vpp.pid,
  );
  // The agent and the guard would take a VPP that is stopped for one that hangs.
  for (const pid of [a.pid, ...(await a.guardPids())]) await a.signal("STOP", pid);
  await pause();
  return count;
}

async function throughBareVpp(lab) {
  await lab.machine.sh("ip netns add application");
  const vppctl = await bareVpp(lab, "b", ["memif"]);
  const sockets = [1, 2].map((id) => `/run/lab/memif-${id}`);
  for (const [position, address] of [CLIENT, BACKEND].entries()) {
    const id = position + 1;
    await vppctl(
      `create memif socket id ${id} filename ${sockets[position]}`,
      `create interface memif socket-id ${id} master mode ip`,
      `set interface state memif${id}/0 up`,
      `set interface ip address memif${id}/0 169.254.${id}.1/32`,
      `ip route add ${address}/32 via memif${id}/0`,
    );
  }
  const { pause, count } = await flood(lab, "application", sockets, BACKEND, vppctl.pid);
  await pause();
  return count;
}

async function throughBridge({ machine }) {
  await machine.sh(`cc -O2 -o /run/lab/batches ${ROOT}bench/batches.c; ip -n b link add pods up type bridge
    for n in 1 2; do
      ip netns add bridged$n; ip -n b link add port$n up master pods type veth peer name eth0 netns bridged$n
      ip -n bridged$n address add 10.0.0.$n/24 dev eth0; ip -n bridged$n link set eth0 up
    done; ip netns exec b sysctl -qew net.bridge.bridge-nf-call-iptables=0`);
  return async () => Number(await machine.sh("/run/lab/batches /run/netns/bridged1 /run/netns/bridged2 10.0.0.2"));
}

const perCore = (count) => async () => {
  const before = busySeconds();
  return (await count()) / 1e6 / (busySeconds() - before);
};

export const memif = () =>
  inLab({ nodes: ["a", "b"] }, async (lab) => {
    const paths = [await throughOurs(lab), await throughBareVpp(lab), await throughBridge(lab)];
    const [ours, bare, bridged] = await inTurns(ROUNDS, ...paths.map(perCore));
    const work = "VPP: 64-byte packets by memif through a service";
    return [
      ratio(`${work} / a bare VPP`, [ours, bare], "Mpps a core", { atLeast: 0.6 }),
      ratio(`${work} / a Linux bridge`, [ours, bridged], "Mpps a core", { atLeast: 5 }),
    ];
  });

async function throughNetwork(lab) {
  const { a } = lab;
  await a.configure({ memif: { namespaces: ["*"] }, networks: [{ name: "blue", vni: 56 }] });
  const { vpp } = await a.start();
  const pods = ["one", "other"];
  for (const [place, name] of pods.entries())
    await join(a, name, "blue", {
      port: "memif",
      mac: MACS[place],
      ipam: staticIpam(`${[CLIENT, BACKEND][place]}/24`),
    });
  const sockets = pods.map((name) => `abstract:vpp/memif-net1,netns_name=${name}`);
  const { pause, count } = await flood(lab, "one", sockets, BACKEND, vpp.pid, "ethernet");
  for (const pid of [a.pid, ...(await a.guardPids())]) await a.signal("STOP", pid);
  await pause();
  return count;
}

async function throughVppBridge(lab) {
  await lab.machine.sh("ip netns add application");
  const vppctl = await bareVpp(lab, "b", ["memif"]);
  const sockets = [1, 2].map((id) => `/run/lab/memif-${id}`);
  for (const id of [1, 2])
    await vppctl(
      `create memif socket id ${id} filename ${sockets[id - 1]}`,
      `create interface memif socket-id ${id} master`,
      `set interface state memif${id}/0 up`,
      `set interface l2 bridge memif${id}/0 1`,
    );
  await vppctl(`l2fib add ${MACS[1]} 1 memif2/0 static`);
  const { pause, count } = await flood(lab, "application", sockets, BACKEND, vppctl.pid, "ethernet");
  await pause();
  return count;
}

export const memifNetwork = () =>
  inLab({ nodes: ["a", "b"] }, async (lab) => {
    const samples = await inTurns(ROUNDS, ...[await throughNetwork(lab), await throughVppBridge(lab)].map(perCore));
    const work = "VPP: 64-byte frames by memif on a further network / a bare VPP's bridge";
    return [ratio(work, samples, "Mpps a core", { atLeast: 0.9 })];
  });
