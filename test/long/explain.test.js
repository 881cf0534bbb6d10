/** What `explain` says of generated services and policies is compared with what real traffic does. */
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { generatedCase, PORTS } from "../rig/policy-cases.js";
import { PolicyLab, policyPath } from "../rig/policy-lab.js";
import { Random } from "../rig/random.js";
import { describeWithKubernetes, describeWithVpp } from "../rig/requirements.js";
import {
  CLIENTS,
  createServices,
  generatedServices,
  observe,
  PODS,
  PORT,
  prepareNetwork,
  visitsTo,
} from "../rig/service-cases.js";

const SEED = Number(process.env.TAPWRIGHT_CHAOS_SEED ?? 19);
const QUESTIONS = 40;
const POLICY = [
  { action: "deny", protocol: "udp", from: ["203.0.113.0/24", "2001:db8::/64"], to: PODS["a-two"].addresses },
];

/** The generated policies speak of the ports 80 and 81, and here of the backends' port in place of the first. */
const onBackendsPort = (object) => JSON.parse(JSON.stringify(object).replace(/(ort":)80\b/g, `$1${PORT}`));

async function compare(lab, dataplanes) {
  const random = new Random(SEED);
  const cluster = await PolicyLab.start(lab, dataplanes, { policy: POLICY });
  const { api } = cluster;
  const { world, policies } = generatedCase(SEED, 6).steps.at(-1);
  await api.send(
    Object.entries(world.namespaces).map(([name, labels]) => [
      "POST",
      "/api/v1/namespaces",
      { metadata: { name, labels } },
    ]),
  );
  const names = { a: "a", b: "b" };
  for (const [position, [name, { node }]] of Object.entries(PODS).entries()) {
    const pod = { ...world.pods[position * 2], ports: onBackendsPort(PORTS) };
    await cluster.run(lab[node], pod, { ports: [], netns: name });
    await lab.backend(name, PORT);
    names[name] = `${pod.namespace}/${pod.name}`;
  }
  const services = generatedServices(SEED, 12);
  await createServices(api, services);
  await api.send(policies.map((policy) => ["POST", policyPath(policy.metadata.namespace), onBackendsPort(policy)]));
  await prepareNetwork(lab);
  await sleep(3000);
  const direct = Object.keys(CLIENTS).flatMap((from) =>
    Object.entries(PODS).flatMap(([to, { addresses }]) =>
      to === from || from === "ext"
        ? []
        : addresses.map((address, family) => ({ service: random.pick(services), from, family, address, port: PORT })),
    ),
  );
  const visits = [direct, visitsTo(services)].flatMap((all) => random.shuffled(all).slice(0, QUESTIONS));
  const seen = new Set();
  for (const visit of visits) {
    const { service, from, family, address, port } = visit;
    const args = [
      names[from] ?? CLIENTS[from].addresses[family],
      `[${address}]:${port}`,
      "--protocol",
      service.protocol,
    ];
    const node = lab[CLIENTS[from].node ?? "a"];
    const [{ code, stdout }, { failure, backends = [] }] = await Promise.all([
      node.cli("explain", ...args),
      observe(lab, visit),
    ]);
    const arrives = !failure && backends.every((name) => name in PODS);
    expect(code, `on ${node.name}, traffic gave ${failure ?? backends.join()}:\n${stdout}`).toBe(arrives ? 0 : 1);
    expect(stdout, await node.log()).not.toContain("DIFFERS");
    seen.add(arrives ? "arrives" : /^STOP (\w+)/m.exec(stdout)[1]);
  }
  expect([...seen]).toEqual(expect.arrayContaining(["arrives", "service", "ingress", "egress"]));
}

describeWithKubernetes("explain agrees with real traffic", () => {
  const build = labPerTest();
  it("on eBPF", async () => compare(await build({ nodes: ["a", "b"] }), ["ebpf", "ebpf"]));
  describeWithVpp("with VPP", () => {
    it("on a mixed cluster", async () => compare(await build({ nodes: ["a", "b"] }), ["vpp", "ebpf"]));
  });
});
