/** NetworkPolicy's truth tables with real TCP and UDP. TAPWRIGHT_POLICY_CASES adds the cases of a file. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { casesFromFile, generatedCase } from "../rig/policy-cases.js";
import { PolicyLab, policyPath } from "../rig/policy-lab.js";
import { describeWithKubernetes, describeWithVpp } from "../rig/requirements.js";

const keyOf = ({ namespace, name }) => `${namespace}/${name}`;
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const WANTED = ["TCP", "UDP"].flatMap((protocol) => [80, 81].map((port) => ({ protocol, port })));
/** A case's address blocks tell apart only the pods below this number in their range. */
const FIRST_FREE_HOST = 32;

/** Takes a lab from one step's world and policies to the next's. */
class Stage {
  #namespaces = new Map();
  #pods = new Map();
  #policies = new Map();
  #nextHost = { a: 2, b: 2 };

  constructor(cluster) {
    this.cluster = cluster;
  }

  podOf(pod) {
    return this.#pods.get(keyOf(pod)).running;
  }

  async set({ world, policies }) {
    const { api } = this.cluster;
    const relabel = (path, before, labels) => {
      const gone = Object.fromEntries(Object.keys(before).map((key) => [key, null]));
      return same(before, labels) ? [] : [["PATCH", path, { metadata: { labels: { ...gone, ...labels } } }]];
    };
    const requests = Object.entries(world.namespaces).flatMap(([name, labels]) => {
      const before = this.#namespaces.get(name);
      this.#namespaces.set(name, labels);
      return before
        ? relabel(`/api/v1/namespaces/${name}`, before, labels)
        : [["POST", "/api/v1/namespaces", { metadata: { name, labels } }]];
    });
    const wanted = new Map(policies.map((policy) => [keyOf(policy.metadata), policy]));
    for (const [key, { metadata }] of this.#policies)
      if (!same(this.#policies.get(key), wanted.get(key)))
        requests.push(["DELETE", policyPath(metadata.namespace, metadata.name), {}]);
    await api.send(requests.splice(0));
    for (const [key, policy] of wanted)
      if (!same(this.#policies.get(key), policy))
        requests.push(["POST", policyPath(policy.metadata.namespace), policy]);
    this.#policies = wanted;
    for (const pod of world.pods) {
      const known = this.#pods.get(keyOf(pod));
      if (known) requests.push(...relabel(known.running.path, known.labels, pod.labels));
      if (known) known.labels = pod.labels;
    }
    await api.send(requests);
    for (const pod of world.pods)
      if (!this.#pods.has(keyOf(pod)))
        this.#pods.set(keyOf(pod), { labels: pod.labels, running: await this.#run(pod) });
  }

  /** A node hands out its addresses in turn, so those before the pod's are used up first. */
  async #run(pod) {
    const [, , number, host] = pod.ips[0].split(".").map(Number);
    const node = this.cluster.lab.nodes[number - 1];
    for (; this.#nextHost[node.name] < host; this.#nextHost[node.name]++)
      await node.removePod(await node.addPod("filler"));
    this.#nextHost[node.name]++;
    const running = await this.cluster.run(node, pod);
    if (host < FIRST_FREE_HOST) expect(running.addresses).toEqual(pod.ips);
    return running;
  }
}

async function expectTables(lab, dataplanes, cases) {
  const stage = new Stage(await PolicyLab.start(lab, dataplanes));
  for (const { id, families, steps } of cases)
    for (const [number, step] of steps.entries()) {
      await stage.set(step);
      const pods = step.world.pods.map((pod) => stage.podOf(pod));
      const pairs = pods
        .flatMap((_, client) => pods.map((_pod, server) => [client, server]))
        .filter(([client, server]) => client !== server);
      const probes = pairs.flatMap(([client, server]) =>
        WANTED.flatMap((wanted) =>
          families.map((family) => ({
            from: pods[client].name,
            address: pods[server].addresses[family === 4 ? 0 : 1],
            port: wanted.port,
            udp: wanted.protocol === "UDP",
            allowed: step.allowed(client, server, wanted, family),
          })),
        ),
      );
      // A busy machine may be late with a change or an answer, so what is wrong gets one more try.
      const wrongOf = async (some, seconds) => {
        const reached = await lab.reach(some, seconds);
        return some.filter(({ allowed }, position) => reached[position] !== allowed);
      };
      for (const node of lab.nodes) await node.cni("CHECK", "nobody");
      expect(await wrongOf(await wrongOf(probes, 0.4), 1.5), `case ${id}, step ${number}`).toEqual([]);
    }
  for (const node of lab.nodes) expect(await node.log()).not.toContain('"level":"error"');
}

function tablesSuite(dataplanes) {
  const build = labPerTest();
  const fromFile = casesFromFile();
  const run = async (cases) => expectTables(await build({ nodes: ["a", "b"] }), dataplanes, cases);

  it("holds for a generated case", () => run([generatedCase(17, 20)]));
  it.skipIf(fromFile.length === 0)("holds for the cases of TAPWRIGHT_POLICY_CASES", () => run(fromFile), 1_800_000);
}

describeWithKubernetes("the truth table", () => {
  describe("on eBPF", () => tablesSuite(["ebpf", "ebpf"]));
  describeWithVpp("on VPP", () => tablesSuite(["vpp", "vpp"]));
  describeWithVpp("on a mixed cluster", () => tablesSuite(["vpp", "ebpf"]));
});
