/**
 * Cases for NetworkPolicy: a generator, and a naive evaluator that shares no code with the product. A case has steps,
 * and a step has a `world` of namespaces and pods, the `policies` in force, and the `expected` truth tables. A table has
 * a row for each client and a column for each server, with "." where the flow is allowed.
 */
import { readFileSync } from "node:fs";
import { BlockList } from "node:net";
import { Random } from "./random.js";

export const PORTS = [80, 81].flatMap((containerPort) =>
  ["TCP", "UDP", "SCTP"].map((protocol) => ({
    name: `serve-${containerPort}-${protocol.toLowerCase()}`,
    containerPort,
    protocol,
  })),
);

const OPERATORS = {
  In: (value, values) => values.includes(value),
  NotIn: (value, values) => !values.includes(value),
  Exists: (value) => value !== undefined,
  DoesNotExist: (value) => value === undefined,
};

const matches = ({ matchLabels = {}, matchExpressions = [] }, labels) =>
  Object.entries(matchLabels).every(([key, value]) => labels[key] === value) &&
  matchExpressions.every(({ key, operator, values }) => OPERATORS[operator](labels[key], values));

function holds(cidr, address) {
  const family = (text) => (text.includes(":") ? "ipv6" : "ipv4");
  const list = new BlockList();
  list.addSubnet(cidr.split("/")[0], Number(cidr.split("/")[1]), family(cidr));
  return family(cidr) === family(address) && list.check(address, family(address));
}

function isPeer({ ipBlock, podSelector = {}, namespaceSelector }, { world, home, pod, address }) {
  if (ipBlock) return holds(ipBlock.cidr, address) && !ipBlock.except?.some((hole) => holds(hole, address));
  const inNamespace = namespaceSelector
    ? matches(namespaceSelector, world.namespaces[pod.namespace])
    : pod.namespace === home;
  return inNamespace && matches(podSelector, pod.labels);
}

function isPort({ protocol = "TCP", port, endPort = port }, server, wanted) {
  if (protocol !== wanted.protocol) return false;
  if (typeof port !== "string") return port === undefined || (port <= wanted.port && wanted.port <= endPort);
  return (server.ports ?? PORTS).some(
    (each) => each.name === port && each.protocol === protocol && each.containerPort === wanted.port,
  );
}

export function allows({ world, policies }, client, server, wanted, family) {
  const side = (type, subject, other, rulesOf, peersOf) => {
    const selecting = policies.filter(
      ({ metadata, spec }) =>
        metadata.namespace === subject.namespace &&
        spec.policyTypes.includes(type) &&
        matches(spec.podSelector, subject.labels),
    );
    const context = { world, home: subject.namespace, pod: other, address: other.ips[family === 4 ? 0 : 1] };
    const permits = (rule) =>
      (!peersOf(rule)?.length || peersOf(rule).some((peer) => isPeer(peer, context))) &&
      (!rule.ports?.length || rule.ports.some((port) => isPort(port, server, wanted)));
    return selecting.length === 0 || selecting.some(({ spec }) => (rulesOf(spec) ?? []).some(permits));
  };
  return (
    side(
      "Egress",
      client,
      server,
      (spec) => spec.egress,
      (rule) => rule.to,
    ) &&
    side(
      "Ingress",
      server,
      client,
      (spec) => spec.ingress,
      (rule) => rule.from,
    )
  );
}

const NAMESPACES = ["x", "y", "z"];
const NAMES = ["a", "b", "c"];
/** Each pod's node, and the last part of its addresses. */
const PLACES = [
  [1, 2],
  [1, 3],
  [2, 2],
  [1, 4],
  [2, 3],
  [2, 4],
  [1, 5],
  [2, 18],
  [2, 19],
];

function randomWorld(random) {
  const labels = (key, values) => ({
    ...(random.oneIn(6) ? {} : { [key]: random.pick(values) }),
    ...(random.oneIn(2) ? { tier: random.pick(["front", "back"]) } : {}),
  });
  // A name may stand for another number in each pod, or for none.
  const swapped = PORTS.map((port) => ({ ...port, containerPort: 161 - port.containerPort }));
  const pods = PLACES.map(([node, host], position) => ({
    namespace: NAMESPACES[Math.floor(position / 3)],
    name: NAMES[position % 3],
    labels: labels("pod", NAMES),
    ports: random.pick([PORTS, PORTS, swapped, PORTS.slice(0, 2)]),
    ips: [`10.244.${node}.${host}`, `fd10:244:0:${node}::${host.toString(16)}`],
  }));
  return { namespaces: Object.fromEntries(NAMESPACES.map((name) => [name, labels("ns", NAMESPACES)])), pods };
}

function randomPolicy(random, name) {
  const some = (most, make) => Array.from({ length: random.below(most + 1) }, make);
  const selector = (key, values) => {
    const operator = random.pick(Object.keys(OPERATORS));
    const listed = operator.endsWith("In") ? { values: [random.pick(values), random.pick(values)] } : {};
    return random.pick([
      {},
      { matchLabels: { [key]: random.pick(values) } },
      { matchExpressions: [{ key, operator, ...listed }] },
      { matchLabels: { tier: "front" }, matchExpressions: [{ key, operator, ...listed }] },
    ]);
  };
  const peer = () =>
    random.pick([
      { podSelector: selector("pod", NAMES) },
      { namespaceSelector: selector("ns", NAMESPACES) },
      { podSelector: selector("pod", NAMES), namespaceSelector: selector("ns", NAMESPACES) },
      { ipBlock: { cidr: "10.244.0.0/16", except: ["10.244.2.16/28", "10.244.1.3/32"].slice(random.below(3)) } },
      { ipBlock: { cidr: random.pick(["::/0", "fd10:244::/48"]), except: ["fd10:244:0:2::10/124"] } },
    ]);
  const port = () => {
    const { name: named, protocol, containerPort } = random.pick(PORTS);
    const range = { port: random.pick([70, 81]), endPort: random.pick([81, 90]) };
    return { protocol, ...random.pick([{}, { port: containerPort }, { port: named }, range]) };
  };
  const rules = (key) => some(2, () => ({ [key]: some(2, peer), ports: some(2, port) }));
  return {
    apiVersion: "networking.k8s.io/v1",
    kind: "NetworkPolicy",
    metadata: { name, namespace: random.pick(NAMESPACES) },
    spec: {
      podSelector: selector("pod", NAMES),
      policyTypes: random.pick([["Ingress"], ["Egress"], ["Ingress", "Egress"]]),
      ingress: rules("from"),
      egress: rules("to"),
    },
  };
}

/** Each step changes a little of the one before. */
export function generatedCase(seed, length) {
  const random = new Random(seed);
  let [world, policies] = [randomWorld(random), []];
  const steps = Array.from({ length }, () => {
    const other = randomWorld(random);
    world = {
      namespaces: random.oneIn(4) ? other.namespaces : world.namespaces,
      pods: world.pods.map((pod, position) =>
        random.oneIn(6) ? { ...pod, labels: other.pods[position].labels } : pod,
      ),
    };
    const name = `p${random.below(5)}`;
    policies = [...policies.filter(({ metadata }) => metadata.name !== name), randomPolicy(random, name)];
    const step = { world, policies };
    return {
      ...step,
      allowed: (client, server, wanted, family) =>
        allows(step, step.world.pods[client], step.world.pods[server], wanted, family),
    };
  });
  return { id: `seed ${seed}`, families: [4, 6], steps };
}

/** TAPWRIGHT_POLICY_CASES may name a file of cases with truth tables, such as those of the cyclonus generator. */
export function casesFromFile() {
  if (!process.env.TAPWRIGHT_POLICY_CASES) return [];
  const file = JSON.parse(readFileSync(process.env.TAPWRIGHT_POLICY_CASES, "utf8"));
  return file.cases.map(({ id, families, steps }) => ({
    id,
    families,
    steps: steps.map(({ world = file.world, policies, expected }) => ({
      world,
      policies,
      allowed: (client, server, { protocol, port }) =>
        expected[`${protocol}/${port}`].split(" ")[client][server] === ".",
    })),
  }));
}

export const podObject = ({ namespace, name, labels, ports = PORTS }, nodeName) => ({
  apiVersion: "v1",
  kind: "Pod",
  metadata: { namespace, name, labels },
  spec: { nodeName, containers: [{ name: "main", image: "none", ports }] },
});
