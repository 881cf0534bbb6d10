import { encode } from "dns-packet";
import { describe, expect, it } from "vitest";
import { POD_MAC } from "../../src/model/pod.ts";
import { VPP_BINARY } from "../rig/announce.js";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { derivedMac } from "../rig/kernel-node.js";
import { serviceObjects } from "../rig/kubernetes.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { fragments, frame, hashOf, ip, udp, vxlan } from "../rig/packets.js";
import { clusterPolicyObject } from "../rig/policy-cases.js";
import {
  CLUSTER_POLICIES,
  CLUSTER_POLICY_DEFINITION,
  DNS,
  PolicyLab,
  policyObject,
  policyPath,
} from "../rig/policy-lab.js";
import { describeInOrder, describeWithKubernetes } from "../rig/requirements.js";

const role = (name) => ({ pods: { namespaceSelector: {}, podSelector: { matchLabels: { role: name } } } });
const port = (number) => ["tcp", "udp"].map((protocol) => ({ [protocol]: { destinationPort: { number } } }));
const outside = (host) => [`203.0.113.${host}`, `2001:db8::${host}`];
const HOSTS = { edge: 11, stream: 12, other: 13, unasked: 14, forged: 15, late: 16, large: 17, shuffled: 18 };
const ZONE = [
  "www.good CNAME edge.cdn",
  // These make an answer too large for one packet.
  ...Array.from({ length: 100 }, (_, n) => [`large.good A 198.18.0.${n}`, `large.good AAAA 2001:db8:f::${n}`]).flat(),
  ...Object.entries(HOSTS).flatMap(([name, host]) => {
    const owner = { edge: "edge.cdn", other: "other" }[name] ?? `${name}.good`;
    return [`${owner} A ${outside(host)[0]}`, `${owner} AAAA ${outside(host)[1]}`];
  }),
];

/** Node a runs VPP where there is one, and node b eBPF. Each has a client and a server, so each test tries both. */
function story() {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const cluster = await PolicyLab.start(lab, [VPP_BINARY ? "vpp" : "ebpf", "ebpf"]);
    const onEach = async (name) => {
      const pods = [];
      for (const node of lab.nodes) {
        const pod = { namespace: "default", name: `${name}-${node.name}`, labels: { role: name } };
        pods.push(await cluster.run(node, pod, { ports: [8080, 8081, 8082] }));
      }
      return pods;
    };
    const [clients, servers] = [await onEach("client"), await onEach("server")];
    await cluster.api.apply(...servers.flatMap((pod, place) => serviceObjects(`web-${place}`, place + 1, [pod])));
    const dns = await cluster.runDns(lab.a, ZONE);
    await cluster.serveZone("rtr", ZONE);
    for (const [v4, v6] of Object.values(HOSTS).map(outside))
      await lab.sh("ext", `ip address add ${v4}/24 dev eth0; ip address add ${v6}/64 dev eth0 nodad`);
    for (const name of ["ext", "a", "b"]) await lab.backend(name, 7000);
    return { cluster, api: cluster.api, clients, servers, dns };
  });

  /** Each way is `[addresses, port, allowed]`, and is tried from both clients, with TCP and UDP. */
  async function expectWays(ways, kinds = [{ size: 100_000 }, { udp: true }]) {
    const probes = shared.clients.flatMap(({ name: from }) =>
      ways.flatMap(([addresses, number, allowed]) =>
        addresses.flatMap((address) => kinds.map((kind) => ({ from, address, port: number, allowed, ...kind }))),
      ),
    );
    await shared.lab.eventually(async () => {
      const reached = await shared.lab.reach(probes, 1);
      expect(probes.filter(({ allowed }, position) => reached[position] !== allowed)).toEqual([]);
    }, 20);
  }

  const toServers = (number, allowed) => [shared.servers.flatMap(({ addresses }) => addresses), number, allowed];
  const toServices = (allowed) => [["10.96.1.1", "fd10:96::1:2"], 80, allowed];
  const flowsOf = async (node, ...flags) =>
    (await node.cli("flows", "--json", ...flags)).stdout.split("\n").flatMap((line) => (line ? JSON.parse(line) : []));
  const TENANT = policyObject("default", "tenant", {
    podSelector: { matchLabels: { role: "server" } },
    ingress: [{ ports: ["TCP", "UDP"].map((protocol) => ({ protocol, port: 8080 })) }],
  });

  it("records an allowed flow with both pods, the service and its bytes", async () => {
    const { lab, clients } = shared;
    await expectWays([toServices(true)]);
    for (const [place, { name, node }] of clients.entries()) {
      expect(await lab.visit(name, `10.96.1.${2 - place}`, 80, { size: 1_000_000 })).toMatchObject({ intact: true });
      const flow = (await flowsOf(node, "--pod", `client-${node.name}`, "--port", "80")).at(-1);
      expect(flow).toMatchObject({
        verdict: "allowed",
        protocol: "tcp",
        source: { namespace: "default", pod: `client-${node.name}` },
        destination: { pod: `server-${"ba"[place]}`, port: 8080 },
        service: { name: expect.stringContaining(`default/web-${1 - place}`), port: 80 },
      });
      expect(flow.bytes).toSatisfy((bytes) => bytes > 2_000_000 && bytes < 2_400_000);
    }
  });

  it("takes up the CRD when it arrives, and puts the Admin tier before NetworkPolicy", async () => {
    const { api, cluster } = shared;
    await api.apply(TENANT);
    await expectWays([toServers(8080, true), toServers(8081, false)]);
    await cluster.defineClusterPolicies();
    const ingress = [
      { name: "closed", action: "Deny", from: [role("client")], protocols: port(8080) },
      { action: "Pass", from: [role("client")], protocols: port(8082) },
      { action: "Accept", from: [{ namespaces: {} }] },
    ];
    await api.apply(clusterPolicyObject("admin", { subject: role("server"), ingress }));
    await expectWays([toServers(8080, false), toServices(false), toServers(8081, true), toServers(8082, false)]);
  });

  it("names the tier, the policy and the rule in explain, flows and monitor", async () => {
    const { lab, clients, servers } = shared;
    const ruling = 'Admin ClusterNetworkPolicy admin, ingress[0] "closed"';
    for (const [place, { node, addresses }] of servers.entries()) {
      const [client, log] = [clients[1 - place], `/run/lab/monitor-${place}`];
      const explained = await node.cli("explain", client.addresses[0], `default/server-${node.name}:8080`);
      expect([explained.code, explained.stdout]).toEqual([1, expect.stringContaining(ruling)]);
      expect((await node.cli("flows", "--verdict", "denied", "--port", "8080")).stdout).toContain(ruling);
      const pid = await lab.daemon(node.name, [...node.command, "monitor", "--config", node.file], log);
      await lab.eventually(async () => {
        await lab.visit(client.name, addresses[0], 8080, { udp: true, timeout: 0.1 });
        expect(await lab.machine.call("read", { path: log })).toContain(ruling);
      });
      await node.stop("INT", pid);
    }
  });

  it("lets pass and records what an audited namespace's policy would deny, but not what the Admin tier does", async () => {
    const { api, lab } = shared;
    await api.kubectl(["annotate", "namespace", "default", "tapwright.io/policy-mode=audit"]);
    await expectWays([toServers(8080, false), toServers(8082, true)]);
    for (const node of lab.nodes) {
      expect((await node.cli("status")).stdout).toMatch(/audit.*default/);
      expect((await flowsOf(node, "--verdict", "audited")).at(-1)).toMatchObject({
        destination: { port: 8082 },
        policies: [{ verdict: "audited", policy: "default/tenant" }],
      });
    }
    await api.kubectl(["annotate", "namespace", "default", "tapwright.io/policy-mode-"]);
    await expectWays([toServers(8082, false)]);
  });

  it("applies the Baseline tier only to pods that no NetworkPolicy selects, and selects nodes", async () => {
    const { api, lab } = shared;
    await api.send([["DELETE", CLUSTER_POLICIES, {}]]);
    await api.kubectl(["label", "node", "b", "kind=closed"]);
    await api.apply(
      clusterPolicyObject("baseline", {
        tier: "Baseline",
        ingress: [{ action: "Deny", from: [role("client")], protocols: port(8080) }],
        egress: [{ action: "Deny", to: [{ nodes: { matchLabels: { kind: "closed" } } }] }],
      }),
    );
    await expectWays([toServers(8080, true), [lab.a.addresses, 7000, true], [lab.b.addresses, 7000, false]], [{}]);
    await api.send([["DELETE", policyPath("default"), {}]]);
    await expectWays([toServers(8080, false), toServers(8081, true)]);
  });

  it("fails closed for a field that it does not know, and says so in an Event", async () => {
    const { api } = shared;
    const ingress = [{ action: "Pass", from: [{ serviceAccounts: {} }] }];
    await api.apply(clusterPolicyObject("newer", { subject: role("server"), ingress }));
    await expectWays([toServers(8081, false)]);
    await shared.lab.eventually(async () =>
      expect(await api.kubectl(["get", "events", "-A", "--field-selector=involvedObject.name=newer"])).toContain(
        "serviceAccounts",
      ),
    );
    await api.send([["DELETE", CLUSTER_POLICIES, {}]]);
  });

  describe("rules by DNS name", { shuffle: false }, () => {
    /** Gives, for each client, whether its first packet to the answer's address has passed. */
    const lookUp = (server, transport, type, name) =>
      Promise.all(
        shared.clients.map(async (client) => {
          const argv = [process.execPath, `${ROOT}test/rig/look-up.js`, server, transport, type, name, "7000"];
          const { stdout, stderr } = await shared.lab.machine.run(argv, { name: client.name });
          return stdout ? JSON.parse(stdout).connected : stderr;
        }),
      );
    const expectHosts = (hosts) =>
      expectWays(
        Object.entries(hosts).map(([name, allowed]) => [outside(HOSTS[name]), 7000, allowed]),
        [{}],
      );

    it("lets the first packet through to what the cluster's DNS gives for an allowed name, and to nothing else", async () => {
      await expectHosts({ edge: true, other: true, unasked: true, forged: true });
      const egress = [
        { action: "Accept", to: [{ networks: ["0.0.0.0/0", "::/0"] }], protocols: port(53) },
        { action: "Accept", to: [{ domainNames: ["*.good.test"] }] },
        { action: "Deny", to: [{ networks: ["0.0.0.0/0", "::/0"] }] },
      ];
      await shared.api.apply(clusterPolicyObject("names", { subject: role("client"), egress }));
      await expectHosts({ edge: false });
      for (const [family, type] of ["A", "AAAA"].entries()) {
        expect(await lookUp(DNS[family], "udp", type, "www.good.test")).toEqual([true, true]);
        expect(await lookUp(DNS[family], "tcp", type, "stream.good.test")).toEqual([true, true]);
        expect(await lookUp(DNS[family], "udp", type, "large.good.test")).toEqual([true, true]);
      }
      expect(await lookUp(DNS[0], "udp", "A", "other.test")).toEqual([false, false]);
      expect(await lookUp(Lab.RTR[0], "udp", "A", "forged.good.test")).toEqual([false, false]);
      await expectHosts({ edge: true, other: false, unasked: false, forged: false });
    });

    it.each([0, 1])(
      "reads an answer whose fragments come in reverse, and delivers it, in family %i",
      async (family) => {
        const { lab, clients } = shared;
        const address = outside(HOSTS.shuffled)[family];
        const question = { type: family ? "AAAA" : "A", name: "shuffled.good.test" };
        const padding = { type: "TXT", name: question.name, data: Array(12).fill("x".repeat(250)) };
        const answer = encode({
          type: "response",
          questions: [question],
          answers: [padding, { ...question, data: address }],
        });
        // The server is on node a, and ignores a query that is no DNS. The answer is made up in its place.
        const server = shared.dns.addresses[family];
        const [client, { a, b }] = [clients[1].addresses[family], lab];
        const arrived = await lab.listen(clients[1].name, 7100 + family);
        const query = ip(udp({ from: client, to: server }, 7100 + family, 53, Buffer.of(0)));
        await lab.send(clients[1].name, "eth0", [frame(POD_MAC, query)]);
        const pieces = fragments(udp({ from: server, to: client }, 53, 7100 + family, answer), 1280).toReversed();
        const wrapped = (piece) => vxlan({ from: a.addresses[0], to: b.addresses[0] }, frame(derivedMac("b"), piece));
        await lab.send(
          "rtr",
          "eth0",
          pieces.map((piece) => frame(b.nicMac, wrapped(piece))),
        );
        const probes = clients.map(({ name }) => ({ from: name, address, port: 7000 }));
        await lab.eventually(async () => expect(await lab.reach(probes, 1)).toEqual([false, true]));
        expect(await arrived()).toMatchObject([{ hash: hashOf(answer) }]);
      },
    );

    it("answers DNS while no agent runs, and afterwards allows what the pods were told then and before", async () => {
      const { lab, api } = shared;
      expect(await lookUp(DNS[0], "udp", "A", "www.good.test")).toEqual([true, true]);
      for (const node of lab.nodes) await node.stop("KILL");
      await lab.eventually(async () =>
        expect(await lookUp(DNS[0], "udp", "A", "late.good.test")).toEqual([false, false]),
      );
      await api.down();
      await Promise.all(lab.nodes.map((node) => node.start()));
      await expectWays(
        [
          [outside(HOSTS.edge).slice(0, 1), 7000, true],
          [outside(HOSTS.late).slice(0, 1), 7000, true],
          [outside(HOSTS.late).slice(1), 7000, false],
        ],
        [{}],
      );
      await api.up();
    });
  });

  it("opens the pods when the CRD goes", async () => {
    const { api, lab } = shared;
    await api.kubectl(["delete", "crd", CLUSTER_POLICY_DEFINITION.metadata.name]);
    for (const node of lab.nodes)
      await node.ready(({ pods, problems }) => problems.length === 0 && pods.every(({ isolated }) => !isolated), 60);
    await expectWays([[outside(HOSTS.unasked), 7000, true]], [{}]);
    for (const node of lab.nodes) expect((await node.json("verify")).ok).toBe(true);
  });
}

describeWithKubernetes("ClusterNetworkPolicy, audit mode and the history of flows", () =>
  describeInOrder("on two nodes", story),
);
