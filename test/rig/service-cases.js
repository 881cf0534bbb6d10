/** Seeded Services and EndpointSlices for a lab of the nodes a and b, and what each kind of client gets from them. */
import { setTimeout as sleep } from "node:timers/promises";
import { Lab } from "./lab.js";
import { Random } from "./random.js";

export const CLUSTER = {
  podCidrs: ["10.244.0.0/16", "fd10:244::/48"],
  serviceCidrs: ["10.96.0.0/16", "fd10:96::/108"],
};
export const BALANCERS = ["198.51.100.0/24", "2001:db8:100::/64"];
export const PORT = 8080;

/** The pods, by their network namespaces. The first is only ever a client. */
export const PODS = {
  "a-pod": { node: "a", addresses: ["10.244.1.2", "fd10:244:0:1::2"] },
  "a-two": { node: "a", addresses: ["10.244.1.3", "fd10:244:0:1::3"] },
  "b-pod": { node: "b", addresses: ["10.244.2.2", "fd10:244:0:2::2"] },
  "b-two": { node: "b", addresses: ["10.244.2.3", "fd10:244:0:2::3"] },
};
export const CLIENTS = {
  ...PODS,
  a: { node: "a", addresses: ["192.168.0.1", "fd00::1"] },
  b: { node: "b", addresses: ["192.168.0.2", "fd00::2"] },
  ext: { addresses: Lab.EXT },
};

const CONDITIONS = {
  ready: { ready: true },
  terminating: { ready: false, serving: true, terminating: true },
  gone: { ready: false, serving: false, terminating: true },
};

export function generatedServices(seed, count) {
  const random = new Random(seed);
  const policy = () => random.pick(["Cluster", "Cluster", "Local"]);
  return Array.from({ length: count }, (_, position) => {
    const number = position + 1;
    const backends = ["a-two", "b-pod", "b-two"].filter(() => !random.oneIn(3));
    return {
      name: `s${number}`,
      clusterIPs: [`10.96.1.${number}`, `fd10:96::1:${number}`],
      balancerIPs: [`198.51.100.${number}`, `2001:db8:100::${number}`],
      nodePort: 30_000 + number,
      protocol: random.pick(["TCP", "UDP"]),
      external: policy(),
      internal: policy(),
      ranges: random.pick([undefined, undefined, ["203.0.113.0/24", "2001:db8::/64"], ["192.168.0.0/24", "fd00::/64"]]),
      backends: Object.fromEntries(
        backends.map((name) => [name, random.pick(["ready", "ready", "terminating", "gone"])]),
      ),
    };
  });
}

export async function createServices(api, services) {
  const path = "/api/v1/namespaces/default/services";
  const objects = services.flatMap(({ name, clusterIPs, nodePort, protocol, external, internal, ranges, backends }) => {
    const spec = {
      type: "LoadBalancer",
      clusterIP: clusterIPs[0],
      clusterIPs,
      ipFamilyPolicy: "RequireDualStack",
      ports: [{ protocol, port: 80, nodePort }],
      externalTrafficPolicy: external,
      internalTrafficPolicy: internal,
      loadBalancerSourceRanges: ranges,
      ...(external === "Local" && { healthCheckNodePort: nodePort + 1000 }),
    };
    const slices = ["IPv4", "IPv6"].map((addressType, family) => ({
      metadata: { name: `${name}-${family}`, labels: { "kubernetes.io/service-name": name } },
      addressType,
      ports: [{ name: "", protocol, port: PORT }],
      endpoints: Object.entries(backends).map(([pod, state]) => ({
        addresses: [PODS[pod].addresses[family]],
        nodeName: PODS[pod].node,
        conditions: CONDITIONS[state],
      })),
    }));
    return [
      ["POST", path, { metadata: { name }, spec }],
      ...slices.map((slice) => ["POST", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", slice]),
    ];
  });
  await api.send(objects);
  const status = ({ balancerIPs }) => ({ loadBalancer: { ingress: balancerIPs.map((ip) => ({ ip })) } });
  await api.send(services.map((service) => ["PATCH", `${path}/${service.name}/status`, { status: status(service) }]));
}

/** Has the router send the balancers' addresses to node a, and the nodes learn their neighbours. */
export async function prepareNetwork(lab) {
  await lab.sh(
    "rtr",
    BALANCERS.map((range, family) => `ip route add ${range} via ${lab.a.addresses[family]}`).join("\n"),
  );
  // VPP drops the packet that makes it ask for a neighbour.
  for (const [node, peer] of [lab.nodes, lab.nodes.toReversed()])
    for (const address of [...peer.addresses, ...Lab.RTR]) await lab.pings(node.name, address);
}

/** Every client tries the cluster IP, node a's NodePort and the balancer's address, in both families. */
export const visitsTo = (services) =>
  services.flatMap((service) =>
    ["a-pod", "a-two", "a", "b-pod", "b", "ext"].flatMap((from) =>
      [0, 1].flatMap((family) =>
        [
          ...(from === "ext" ? [] : [["cluster IP", service.clusterIPs[family], 80]]),
          ["NodePort", CLIENTS.a.addresses[family], service.nodePort],
          ["balancer", service.balancerIPs[family], 80],
        ].map(([kind, address, port]) => ({ service, from, family, kind, address, port })),
      ),
    ),
  );

/** A visit that is answered is made this often, so that each of three backends is all but sure to be seen. */
const TRIES = 40;

/** Gives `{ backends, keepsSource }` where backends answer, and otherwise `{ failure }`, as "refused" or "silence". */
export async function observe(lab, { service, from, family, address, port }) {
  const options = { udp: service.protocol === "UDP", timeout: 1.5 };
  const answers = await lab.machine.call("visits", { source: from, address, port, count: TRIES, ...options });
  const [{ error }] = answers;
  // Linux tells a local sender the same of a datagram that it drops and of one that it rejects.
  if (error === "EPERM") return { failure: "either" };
  if (error)
    return {
      failure: ["ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH"].includes(error) ? "refused" : "silence",
    };
  const keeps = (backend) =>
    answers.every((each) => each.backend !== backend || each.client === CLIENTS[from].addresses[family]);
  const backends = [...new Set(answers.map(({ backend, error: late }) => backend ?? late))].sort((one, other) =>
    one.localeCompare(other),
  );
  return { backends, keepsSource: backends.filter(keeps) };
}

/** Observes some visits at once. One client's refusals are kept apart, since Linux and the dataplanes limit their rate. */
export async function observeAll(lab, visits) {
  const results = new Map();
  const lanes = Object.keys(CLIENTS).map((client) => visits.filter(({ from }) => from === client));
  await Promise.all(
    lanes.map(async (lane) => {
      const pending = [];
      for (const visit of lane) {
        const observed = observe(lab, visit).then((result) => results.set(visit, result));
        pending.push(observed);
        await Promise.race([observed, sleep(150)]);
      }
      await Promise.all(pending);
    }),
  );
  return visits.map((visit) => results.get(visit));
}
