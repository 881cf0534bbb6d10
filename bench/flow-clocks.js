/** What a flow's packets cost inside VPP: against a bare VPP, against stock cnat, and in a large cluster. */

import { cluster, kernelPod } from "../test/rig/kernel-node.js";
import { serviceObjects } from "../test/rig/kubernetes.js";
import { PolicyLab, policyObject, policyPath } from "../test/rig/policy-lab.js";
import { TWO_WORKERS } from "../test/rig/workers.js";
import { afPacket, bareVpp } from "./bare-vpp.js";
import { clocks, POD_MAC, ROUNDS, vppOf } from "./clocks.js";
import { inLab, inTurns, ratio } from "./measure.js";
import { filler } from "./service-requests.js";

const VIP = "10.96.1.1";
const [ONE, MANY] = [
  { clients: "4000", ports: [80], count: 50_000 },
  { clients: "10000-59999", ports: [80, 81], count: 50_000 },
];
const NEW_FLOWS = 2560;
const range = (count) => Array.from({ length: count }, (_, n) => n);
const addressOf = (node, host) => node.podCidrs[0].replace("0/24", host);

/** Datagrams whose ports may be ranges, which the generator goes through. */
const stream = (from, to, sourcePort, port) =>
  `IP4: 02:00:00:00:00:09 -> ${POD_MAC} UDP: ${from} -> ${to} UDP: ${sourcePort} -> ${port} incrementing 18`;

const mean = (measures) => async () => {
  let sum = 0;
  for (const measure of measures) sum += await measure();
  return sum / measures.length;
};

/** Gives what measures requests to a service, and then their answers. The ports are those of the client and the backend. */
function exchange(lab, vppctl, node, [near, far], { clients, ports, count }) {
  const [client, backend] = [2, 3].map((host) => addressOf(node, host));
  const each = (from, to, make) => mean(ports.map((port) => clocks(lab, vppctl, { from, to }, make(port), count)));
  return [
    each(near, far, (port) => stream(client, VIP, clients, port)),
    each(far, near, (port) => stream(backend, client, 8000 + port, clients)),
  ];
}

/** A VPP with two pods on the same kind of port as ours, and nothing but their routes. */
async function bareNode(lab, node, plugins) {
  await node.sh("ip address flush dev eth0");
  const vppctl = await bareVpp(lab, node.name, plugins);
  for (const host of [2, 3]) {
    const [link, address] = [`pod${host}`, addressOf(node, host)];
    await kernelPod(node, `${node.name}-${link}`, { host, link });
    await vppctl(
      ...afPacket(link, POD_MAC),
      `set interface ip address host-${link} 169.254.${host}.1/32`,
      `set ip neighbor host-${link} ${address} 02:00:00:00:00:01 static no-fib-entry`,
      `ip route add ${address}/32 via ${address} host-${link}`,
    );
  }
  return vppctl;
}

async function cnatNode(lab, node) {
  const vppctl = await bareNode(lab, node, ["cnat", "urpf"]);
  await vppctl(
    ...MANY.ports.map(
      (port) => `cnat translation add proto udp vip ${VIP} ${port} to ->${addressOf(node, 3)} ${8000 + port}`,
    ),
    ...[2, 3].flatMap((host) => [
      `set urpf ip4 rx strict host-pod${host}`,
      `set interface feature host-pod${host} cnat-lookup-ip4 arc ip4-unicast`,
      `set interface feature host-pod${host} cnat-input-ip4 arc ip4-unicast`,
      `set interface feature host-pod${host} cnat-output-ip4 arc ip4-output`,
      `set interface feature host-pod${host} cnat-writeback-ip4 arc ip4-output`,
    ]),
  );
  return vppctl;
}

export const flowClocks = () =>
  inLab({ nodes: ["a", "b", "c"] }, async (lab) => {
    const { a, b, c } = lab;
    const ports = MANY.ports.map((port) => ({ protocol: "udp", port, backends: [`10.244.1.3:${8000 + port}`] }));
    lab.nodes = [a];
    await cluster(lab, ["vpp"], { services: [{ name: "one", clusterIPs: [VIP], ports }] });
    await a.addPod("backend");
    const [ours, bare, cnat] = [await vppOf(a), await bareNode(lab, b), await cnatNode(lab, c)];
    const [tuns, veths] = [
      ["tun1", "tun2"],
      ["host-pod2", "host-pod3"],
    ];
    const between = (vppctl, node, [from, to]) =>
      clocks(lab, vppctl, { from, to }, stream(addressOf(node, 2), addressOf(node, 3), 4001, 5000));
    const both = (flows) => [...exchange(lab, ours, a, tuns, flows), ...exchange(lab, cnat, c, veths, flows)];
    const [base, pods, ...one] = await inTurns(ROUNDS, between(bare, b, veths), between(ours, a, tuns), ...both(ONE));
    const many = await inTurns(ROUNDS, ...both(MANY));
    const ways = ["a request", "an answer"];
    const toCnat = (flows, samples) =>
      ways.map((way, n) =>
        ratio(`VPP: ${way}, ${flows} / stock cnat with uRPF`, [samples[n], samples[2 + n]], "clocks", { atMost: 0.65 }),
      );
    return [
      ratio("VPP: between pods / a bare VPP", [pods, base], "clocks", { atMost: 1.8 }),
      ...ways.map((way, n) => ratio(`VPP: ${way} / a bare VPP`, [one[n], base], "clocks", { atMost: 1.8 })),
      ...toCnat("one flow", one),
      ...toCnat("100,000 flows", many),
    ];
  });

/** Node a knows one service and one policy, and node b 10,000 and 1,000. Each packet opens a flow between isolated pods. */
export const firstPacketClocks = () =>
  inLab({ nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const { a, b } = lab;
    const cluster = await PolicyLab.start(lab, ["vpp", "vpp"]);
    const { api } = cluster;
    const app = (name) => ({ matchLabels: { app: name } });
    const admitting = (name, client) =>
      policyObject("default", name, { podSelector: app("server"), ingress: [{ from: [client] }] });
    await api.apply(admitting("server", { podSelector: app("client") }));
    const services = new Map();
    for (const [number, node] of [a, b].entries()) {
      const run = (name) =>
        cluster.run(node, { namespace: "default", name: `${name}-${node.name}`, labels: { app: name } }, { ports: [] });
      await run("client");
      const objects = serviceObjects(`web-${node.name}`, 1 + number, [await run("server")]);
      services.set(node, objects[0].spec.clusterIP);
      await api.apply(...objects);
    }
    await a.ready(({ services: known }) => known.some(({ name }) => name.endsWith("web-a")));
    const small = await vppOf(a);
    const block = (n) => ({ ipBlock: { cidr: `172.${16 + (n >> 8)}.${n & 255}.0/24` } });
    await api.send(range(999).map((n) => ["POST", policyPath("default"), admitting(`p-${n}`, block(n))]));
    await api.send(range(9998).flatMap(filler));
    await b.ready(({ services: known }) => known.length >= 10_000, 120);
    const large = await vppOf(b);
    await api.down();
    const opening = (vppctl, node) => {
      let first = 1024;
      return () => {
        first += NEW_FLOWS;
        const ports = `${first - NEW_FLOWS}-${first - 1}`;
        return clocks(
          lab,
          vppctl,
          { from: "tun1", to: "tun2" },
          stream(addressOf(node, 2), services.get(node), ports, 80),
          NEW_FLOWS,
        )();
      };
    };
    const samples = await inTurns(ROUNDS, opening(large, b), opening(small, a));
    return [
      ratio("VPP: a flow's first packet, 10,000 services and 1,000 policies / one of each", samples, "clocks", {
        atMost: 1.1,
      }),
    ];
  });

/**
 * Node a has two workers that forward at once, each a flow of its own. Nodes b and c have one each. Run together, those two
 * share nothing but the machine, which shows what a second busy core costs here in any case.
 */
export const workerClocks = () =>
  inLab({ nodes: ["a", "b", "c"] }, async (lab) => {
    const contenders = [];
    for (const node of [lab.a, lab.b, lab.c]) {
      const workers = node === lab.a ? 2 : 1;
      const ports = [{ protocol: "udp", port: 80, backends: [`${addressOf(node, 3)}:8080`] }];
      lab.nodes = [node];
      await cluster(lab, ["vpp"], {
        vpp: { ...TWO_WORKERS, workers },
        services: [{ name: "one", clusterIPs: [VIP], ports }],
      });
      await node.addPod(`${node.name}-backend`);
      const streams = range(workers).map((worker) => stream(addressOf(node, 2), VIP, 4000 + worker, 80));
      const measure = clocks(lab, await vppOf(node), { from: "tun1", to: "tun2" }, streams, workers * 50_000);
      // A worker polls without pause, so a VPP is stopped between its turns. The guard would take that for a hang.
      for (const guard of await node.guardPids()) await node.signal("KILL", guard);
      const [pid] = await node.vppPids();
      await node.signal("STOP", pid);
      contenders.push(async () => {
        await node.signal("CONT", pid);
        return measure().finally(() => node.signal("STOP", pid));
      });
    }
    const [ofTwo, ofOne, ofOther] = contenders;
    const ofBoth = () => Promise.all([ofOne(), ofOther()]).then(([one, other]) => (one + other) / 2);
    const [two, one, both] = await inTurns(2 * ROUNDS - 1, ofTwo, ofOne, ofBoth);
    return [
      ratio("VPP: a request with two workers / one", [two, one], "clocks", { atMost: 1.15 }),
      ratio("VPP: the limit, two VPPs of one worker at once / one", [both, one], "clocks"),
      ratio("VPP: a request with two workers / those two VPPs", [two, both], "clocks"),
    ];
  });
