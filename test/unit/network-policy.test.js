import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { describe, expect, it, onTestFinished } from "vitest";
import { RULING } from "../../src/flow/generated/layouts.ts";
import { slimClusterPolicy } from "../../src/kube/cluster-policy.ts";
import { slimPod, slimPolicy } from "../../src/kube/policy-objects.ts";
import { fromNumber, hostPrefix, toNumber } from "../../src/model/address.ts";
import { DIRECTIONS, MAX_PAIRS_OF_POD } from "../../src/model/network-policy.ts";
import { NodeModel } from "../../src/model/node.ts";
import { AddressSet, covering, excluding } from "../../src/model/prefixes.ts";
import { Isolations } from "../../src/policy/isolation.ts";
import { isolationResources } from "../../src/policy/isolation-tables.ts";
import { IsolationKeeper } from "../../src/policy/keeper.ts";
import { PermitTable } from "../../src/policy/permit-table.ts";
import { rulingFor } from "../../src/policy/verdict.ts";
import { RecordStore } from "../../src/store/records.ts";
import { casesFromFile, generatedCase, PORTS, podObject } from "../rig/policy-cases.js";
import { Random } from "../rig/random.js";

const NUMBERS = { TCP: 6, UDP: 17, SCTP: 132 };
const keyOf = ({ namespace, name }) => `${namespace}/${name}`;

function objectOf(pod, uid = keyOf(pod), created = 0) {
  const { metadata, spec } = podObject(pod);
  const status = { podIPs: pod.ips.map((ip) => ({ ip })) };
  return slimPod({ metadata: { ...metadata, uid, creationTimestamp: created }, spec, status });
}

/** Looks a flow up as the flow core does. */
function tableAllows(rows, { peer, protocol, port }, otherwise = false) {
  const within = (value, [start, length], bits) =>
    value >> BigInt(bits - length) === BigInt(start) >> BigInt(bits - length);
  const address = toNumber(peer) + (peer.includes(":") ? 0n : 0xffff_0000_0000n);
  const [longest] = rows.filter(({ block }) => within(address, block, 128)).sort((a, b) => b.block[1] - a.block[1]);
  const found = longest?.set.blocks.find((block) => within(BigInt((protocol << 16) + port), block, 24));
  return found ? found[2] === RULING.RULING_ALLOW : otherwise;
}

const rowsOf = (grants) => new PermitTable().update(grants).written;

/** Tells one `Isolations` only of what changes from step to step, and returns the flows that it gets wrong. */
function mistakesIn({ id, families, steps }) {
  const isolations = new Isolations();
  const [results, told, mistakes] = [new Map(), new Map(), []];
  const tell = (sort, rows, write) => {
    const before = told.get(sort) ?? {};
    for (const key of new Set([...Object.keys(before), ...Object.keys(rows)]))
      if (JSON.stringify(before[key]) !== JSON.stringify(rows[key])) write(key, rows[key]);
    told.set(sort, rows);
  };
  for (const [number, { world, policies, clusterPolicies = [], allowed }] of steps.entries()) {
    tell("pods", Object.fromEntries(world.pods.map((pod) => [keyOf(pod), pod])), (key, pod) => {
      isolations.setPeer(key, pod && objectOf(pod));
      isolations.setLocal(key, pod && { namespace: pod.namespace, object: objectOf(pod) });
    });
    tell("namespaces", world.namespaces, (name, labels) => isolations.setNamespace(name, labels));
    tell("policies", Object.fromEntries(policies.map((each) => [keyOf(each.metadata), each])), (key, policy) =>
      isolations.setPolicy(key, policy && slimPolicy(policy)),
    );
    tell("tiers", Object.fromEntries(clusterPolicies.map((each) => [each.metadata.name, each])), (name, policy) =>
      isolations.setClusterPolicy(name, policy && slimClusterPolicy(policy)),
    );
    for (const [key, isolation] of isolations.takeChanges()) results.set(key, isolation);
    // Pods share the tables that have one id.
    const [tables, sides] = [new Map(), new Map()];
    for (const [key, isolation] of results) {
      if (!isolation) continue;
      const pod = { containerId: key, ifName: "eth0", addresses: ["10.0.0.1"] };
      const specs = isolationResources(pod, isolation).map(({ spec }) => spec);
      const { admin, permits, baseline } = specs.pop().value;
      for (const { id: table, grants } of specs) if (!tables.has(table)) tables.set(table, rowsOf(grants));
      for (const [place, direction] of DIRECTIONS.entries())
        sides.set(
          `${key} ${direction}`,
          [admin, permits, baseline].map((ids) => tables.get(ids[place])),
        );
    }
    const byTiers = ([admin = [], own, baseline = []], opening) =>
      tableAllows(admin, opening, tableAllows(own ?? [], opening, tableAllows(baseline, opening, !own)));
    const readers = {
      permits: (side, opening) => rulingFor(side, "ingress", opening)?.verdict !== "denied",
      table: (_side, opening, name) => byTiers(sides.get(name), opening),
    };
    const flows = world.pods.flatMap((_, client) =>
      world.pods.flatMap((_pod, server) =>
        PORTS.flatMap(({ protocol, containerPort: port }) =>
          families.map((family) => ({ client, server, protocol, port, family })),
        ),
      ),
    );
    for (const { client, server, family, ...wanted } of flows) {
      const should = allowed(client, server, wanted, family);
      for (const [name, read] of Object.entries(readers)) {
        const passes = (own, direction, other) => {
          const side = results.get(keyOf(world.pods[own]))?.[direction];
          const peer = world.pods[other].ips[family === 4 ? 0 : 1];
          return (
            !side ||
            read(
              side,
              { peer, protocol: NUMBERS[wanted.protocol], port: wanted.port },
              `${keyOf(world.pods[own])} ${direction}`,
            )
          );
        };
        if ((passes(client, "egress", server) && passes(server, "ingress", client)) !== should)
          mistakes.push({ id, number, name, client, server, family, should, ...wanted });
      }
    }
  }
  return mistakes.slice(0, 3);
}

describe("what policies come to", () => {
  it.each([1, 2, 3, 4, 5, 6])("agrees with a naive evaluator through a run of changes, with seed %i", (seed) => {
    expect(mistakesIn(generatedCase(seed, 20))).toEqual([]);
  });

  it.each([1, 2, 3, 4, 5, 6])("agrees with it beside ClusterNetworkPolicies, with seed %i", (seed) => {
    const made = generatedCase(seed, 20, { tiers: true });
    expect(mistakesIn(made)).toEqual([]);
    expect(made.steps.at(-1).clusterPolicies.length).toBeGreaterThan(2);
  });

  it.runIf(casesFromFile().length > 0)("agrees with the truth tables of TAPWRIGHT_POLICY_CASES", () => {
    expect(casesFromFile().flatMap(mistakesIn)).toEqual([]);
  });

  it("changes a table's rows one by one, and no step is wrong by both the old and the new peers", () => {
    const random = new Random("permits");
    const addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.1.9", "fd00::1", "fd00::2", "2001:db8::1"];
    const blocks = ["10.0.0.2/31", "10.0.0.0/24", "10.0.0.0/8", "0.0.0.0/0", "fd00::/126", "fd00::/8", "::/0"];
    const openings = addresses.flatMap((peer) => [1, 2, 3].map((port) => ({ peer, protocol: 6, port })));
    const draw = () =>
      [1, 2, 3].map((port) => ({
        peers: [...addresses.map(hostPrefix), ...blocks].filter(() => random.oneIn(6)),
        ports: [{ protocol: 6, first: port, last: port }],
      }));
    const oracle = (permits) =>
      openings.map((opening) => rulingFor({ permits, policies: [] }, "ingress", opening).verdict === "allowed");
    const [table, rows, sets] = [new PermitTable(), new Map(), new Set()];
    let before = oracle([]);
    for (let round = 0; round < 300; round++) {
      const grants = draw();
      const [after, { newSets, written, deleted, oldSets }] = [oracle(grants), table.update(grants)];
      const read = () => openings.map((opening) => tableAllows([...rows.values()], opening));
      const expectOldOrNew = () => expect(read().filter((is, n) => is !== before[n] && is !== after[n])).toEqual([]);
      for (const { id } of newSets) sets.add(id);
      for (const row of written) expectOldOrNew(rows.set(String(row.block), row));
      for (const block of deleted) expectOldOrNew(rows.delete(String(block)));
      for (const { id } of oldSets) sets.delete(id);
      expect([read(), new Set(rows.values()), sets]).toEqual([
        after,
        new Set(rowsOf(grants)),
        new Set(table.sets.map(({ id }) => id)),
      ]);
      before = after;
    }
  });

  it("keeps a changing set of addresses as the fewest prefixes", () => {
    const [random, set, members] = [new Random("addresses"), new AddressSet(), new Set()];
    for (let step = 0; step < 1000; step++) {
      const address = random.pick([`10.0.0.${random.below(16)}`, `fd00::1:${random.below(8)}`]);
      if (members.delete(address)) set.delete(address);
      else set.add([...members.add(address)].at(-1));
      expect(new Set(set.prefixes)).toEqual(new Set(covering([...members])));
    }
  });

  it("writes sets of addresses exactly", () => {
    expect(covering(["10.0.0.3", "10.0.0.2", "10.0.0.4", "fd00::1"])).toEqual([
      "10.0.0.2/31",
      "10.0.0.4/32",
      "fd00::1/128",
    ]);
    expect(excluding("10.0.0.0/24", ["10.0.0.0/26", "10.0.0.128/25", "11.0.0.0/8"])).toEqual(["10.0.0.64/26"]);
    expect([excluding("0.0.0.0/0", []), excluding("10.0.0.0/24", ["10.0.0.0/8"])]).toEqual([["0.0.0.0/0"], []]);
  });
});

describe("the keeper of a node's isolations", () => {
  const server = { namespace: "x", name: "server", labels: { role: "server" }, ips: [] };
  const client = { namespace: "x", name: "client", labels: { role: "client" }, ips: ["10.244.2.2"] };
  const policy = slimPolicy({
    spec: {
      podSelector: { matchLabels: server.labels },
      ingress: [{ from: [{ podSelector: { matchLabels: client.labels } }] }],
    },
  });

  function node(root) {
    const model = new NodeModel({ node: "a", kubernetes: { networkPolicy: true }, overlay: {}, wireguard: {} });
    model.setNode("a", { name: "a", addresses: [], podCidrs: ["10.244.1.0/24"], mac: "" });
    const workload = { namespace: "x", name: "server", uid: "x/server" };
    model.pods.set("s/eth0", { containerId: "s", ifName: "eth0", workload, addresses: ["10.244.1.2"] });
    const keeper = new IsolationKeeper(model, new RecordStore({ root }));
    const peers = async () => {
      await keeper.update();
      return model.isolations.get("s/eth0")?.ingress.permits.flatMap((permit) => permit.peers);
    };
    return { model, keeper, peers };
  }

  function informedNode() {
    const root = mkdtempSync(`${tmpdir()}/isolation-`);
    onTestFinished(() => rmSync(root, { recursive: true }));
    const made = node(root);
    made.model.policyKnowledge = { extent: "all", problems: [] };
    made.model.networkPolicies.set("x/p", policy);
    for (const pod of [server, client]) made.model.clusterPods.set(keyOf(pod), objectOf(pod));
    return { ...made, root };
  }

  it("keeps them over a restart without the API server, and closes all if their record is damaged", async () => {
    const { peers, root } = informedNode();
    expect([await peers(), await node(root).peers()]).toEqual([["10.244.2.2/32"], ["10.244.2.2/32"]]);
    writeFileSync(`${root}/isolation.json`, "{");
    expect(await node(root).peers()).toEqual([]);
  });

  it("gives an address to its latest holder, and starts an epoch so that no flow is inherited", async () => {
    const { model, peers } = informedNode();
    await peers();
    model.clusterPods.set("x/other", objectOf({ ...client, labels: {} }, "other", 1000));
    expect([await peers(), model.isolations.get("s/eth0").epoch]).toEqual([[], 1]);
  });

  it("believes no Pod object about the node's own addresses", async () => {
    const { model, peers } = informedNode();
    model.clusterPods.set("x/client", objectOf({ ...client, ips: ["10.244.1.9"] }));
    expect(await peers()).toEqual([]);
  });

  it("keeps the labels of a running pod whose object has gone, and takes no successor's", async () => {
    const { model, peers } = informedNode();
    await peers();
    model.clusterPods.set("x/server", objectOf({ ...server, labels: {} }, "successor"));
    expect(await peers()).toEqual(["10.244.2.2/32"]);
  });

  it("closes a pod that passes the limit, and names the policy", async () => {
    const { model, keeper, peers } = informedNode();
    const ips = Array.from({ length: MAX_PAIRS_OF_POD + 1 }, (_, n) => fromNumber(0x0b000000n + 2n * BigInt(n), 4));
    model.clusterPods.set("x/client", objectOf({ ...client, ips }));
    expect(await peers()).toEqual([]);
    expect(keeper.faults(true)).toMatchObject([
      { subject: { namespace: "x", name: "p" }, message: expect.stringMatching(/x\/server has no ingress/) },
    ]);
  });

  it("knows the policy of a new pod only if it knows all that bears on it", async () => {
    const { keeper } = informedNode();
    await keeper.update();
    const isKnown = (namespace, name, away) => keeper.unknownPolicy({ namespace, name }, away) === undefined;
    expect([isKnown("x", "client", true), isKnown("y", "new", false)]).toEqual([true, true]);
    expect([isKnown("x", "new", false), isKnown("y", "new", true)]).toEqual([false, false]);
  });
});
