import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, it } from "vitest";
import { KUBERNETES } from "../rig/announce.js";
import { Cluster, OUTSIDE_NAME } from "../rig/cluster/cluster.js";
import { TOOLS_IMAGE } from "../rig/images.js";
import { Lab } from "../rig/lab.js";
import { describeInOrder } from "../rig/requirements.js";

const NODE_PORT = 30_080;
const BULK = 5_000_000;

/** Serves its name, and a file of random bytes that it also gives the hash of. */
const SERVER = `
  mkdir /tmp/www; cd /tmp/www; hostname >name; head -c ${BULK} /dev/urandom >bulk; sha256sum <bulk >hash
  echo "serving as $(cat name)"; exec httpd -f -p 8080`;

/** Answers each connection with the address that it came from. */
const WITNESS = `
import socket
server = socket.create_server(("::", 8000), family=socket.AF_INET6, dualstack_ipv6=True)
while True:
    client, peer = server.accept()
    client.sendall(peer[0].removeprefix("::ffff:").encode())
    client.close()`;

const container = (script, more) => ({
  name: "main",
  image: TOOLS_IMAGE,
  imagePullPolicy: "Never",
  args: [script],
  ...more,
});

function workloads(replicas) {
  const [web, client] = [{ app: "web" }, { app: "client" }];
  const template = (labels, spec) => ({
    selector: { matchLabels: labels },
    template: { metadata: { labels }, spec: { terminationGracePeriodSeconds: 1, ...spec } },
  });
  const readinessProbe = { httpGet: { path: "/hash", port: 8080 }, periodSeconds: 1 };
  const spread = { maxSkew: 1, topologyKey: "kubernetes.io/hostname", whenUnsatisfiable: "DoNotSchedule" };
  const server = {
    containers: [container(SERVER, { readinessProbe })],
    topologySpreadConstraints: [{ ...spread, nodeTaintsPolicy: "Honor", labelSelector: { matchLabels: web } }],
  };
  const ports = [{ port: 80, targetPort: 8080, nodePort: NODE_PORT }];
  return [
    {
      apiVersion: "apps/v1",
      kind: "Deployment",
      metadata: { name: "web" },
      spec: { replicas, ...template(web, server) },
    },
    {
      apiVersion: "apps/v1",
      kind: "DaemonSet",
      metadata: { name: "client" },
      spec: template(client, { containers: [container("exec sleep 86400")] }),
    },
    {
      apiVersion: "v1",
      kind: "Service",
      metadata: { name: "web" },
      spec: { type: "NodePort", ipFamilyPolicy: "PreferDualStack", selector: web, ports },
    },
  ];
}

const hostOf = (address) => (address.includes(":") ? `[${address}]` : address);

/**
 * What an operator does in the first hour, as one story on one cluster. `options` are the cluster's. A `short` pass
 * leaves out the drain and the reboot, and says so by skipping them.
 */
export const firstHourSuite = (options, { short = false } = {}) =>
  describeInOrder("in the first hour", () => story(options, short));

function story(options, short) {
  const cluster = new Cluster(options);
  const replicas = options.dataplanes.length;
  const originals = new Map();

  beforeAll(async () => {
    await cluster.start({ beforeInstall: async (node) => originals.set(node.name, await node.nicState()) });
    await cluster.lab.daemon("ext", ["/usr/bin/python3", "-c", WITNESS], "/dev/null");
    await cluster.api.apply(...workloads(replicas));
  });
  afterAll(() => cluster.stop());

  /** As the user would: outside every namespace, with the kubeconfig that is printed. */
  async function kubectl(...args) {
    const env = { KUBECONFIG: cluster.kubeconfig, HOME: cluster.folder };
    return (await promisify(execFile)(`${KUBERNETES}/kubectl`, args, { env, timeout: 200_000 })).stdout;
  }

  const inPod = ({ name }, script) => kubectl("exec", name, "--", "sh", "-ec", script);

  /** Waits until there is one ready pod of the app for each node, and none besides. */
  async function readyPods(app) {
    let pods;
    await cluster.eventually(async () => {
      const { items } = await cluster.get("pods", `--selector=app=${app}`);
      const ready = items.filter(
        ({ metadata, status }) => !metadata.deletionTimestamp && status.containerStatuses?.[0].ready,
      );
      expect([ready.length, items.length]).toEqual([replicas, replicas]);
      pods = ready.map(({ metadata, spec, status }) => ({
        name: metadata.name,
        node: spec.nodeName,
        addresses: status.podIPs.map(({ ip }) => ip),
      }));
    });
    return pods;
  }

  /** `run` runs a script somewhere. From there, the service leads to every server, and their files arrive whole. */
  async function expectServed(run, target, servers) {
    const get = `busybox wget -q -O - http://${target}`;
    const times = (count, script) => run(`for _ in $(seq ${count}); do timeout 5 ${script}; done`);
    const distinct = (text) => [...new Set(text.trim().split("\n"))].map(String).sort();
    // Endpoints reach a node a moment after their pod is ready.
    await cluster.eventually(async () => {
      expect(distinct(await times(40, `${get}/name`)), target).toEqual(servers.map(({ name }) => name).sort());
    }, 30);
    const hashes = await Promise.all(servers.map((server) => inPod(server, "cat /tmp/www/hash")));
    for (const hash of distinct(await times(4, `${get}/bulk | sha256sum`)))
      expect(hashes, target).toContain(`${hash}\n`);
  }

  async function expectServiceWorks() {
    const [servers, clients] = [await readyPods("web"), await readyPods("client")];
    const { clusterIPs } = (await cluster.get("service/web")).spec;
    expect(clusterIPs).toHaveLength(options.dualStack ? 2 : 1);
    for (const client of clients)
      for (const address of clusterIPs) await expectServed((script) => inPod(client, script), hostOf(address), servers);
    return servers;
  }

  it("serves a Deployment behind a Service to a pod on each node, and to each host", async () => {
    const servers = await expectServiceWorks();
    expect(servers.map(({ node }) => node).sort()).toEqual(cluster.nodes.map(({ name }) => name));
    const { clusterIP } = (await cluster.get("service/web")).spec;
    for (const node of cluster.nodes) await expectServed((script) => node.sh(script), clusterIP, servers);
  });

  it.runIf(options.dataplanes.includes("vpp"))(
    "can filter VPP's packet sockets from the agent's container",
    async () => {
      for (const node of cluster.nodes)
        expect((await node.status()).warnings.join()).not.toContain("cannot be filtered");
    },
  );

  it("answers DNS from a pod, for a Service and for a name outside", async () => {
    const { clusterIPs } = (await cluster.get("service/web")).spec;
    for (const client of await readyPods("client")) {
      const answers = await inPod(client, `nslookup web.default.svc.cluster.local; nslookup ${OUTSIDE_NAME}`);
      for (const address of [...clusterIPs, ...Lab.EXT]) expect(answers).toContain(`Address: ${address}\n`);
      expect(await inPod(client, "timeout 10 wget -q -O - http://web/name")).toMatch(/^web-/);
    }
  });

  it("takes an outside client in by every node's NodePort", async () => {
    const servers = await readyPods("web");
    for (const address of cluster.nodes.flatMap(({ addresses }) => addresses))
      await expectServed((script) => cluster.lab.sh("ext", script), `${hostOf(address)}:${NODE_PORT}`, servers);
  });

  it("lets pods out as their node", async () => {
    for (const client of await readyPods("client")) {
      const { addresses } = cluster.nodes.find(({ name }) => name === client.node);
      for (const [family, address] of addresses.entries())
        expect(await inPod(client, `sleep 1 | timeout 10 nc ${Lab.EXT[family]} 8000`)).toBe(address);
    }
  });

  it("runs kubectl exec and logs on every node", async () => {
    for (const server of await readyPods("web")) {
      expect(await kubectl("logs", server.name)).toBe(`serving as ${server.name}\n`);
      expect(await inPod(server, "ip -o address show eth0")).toContain(` ${server.addresses[0]}/`);
    }
    for (const { metadata } of (
      await cluster.get("pods", "-n", "kube-system", "-l", "app.kubernetes.io/name=tapwright")
    ).items) {
      const agent = ["-n", "kube-system", metadata.name];
      expect(await kubectl("logs", ...agent)).toContain("ready on");
      await cluster.eventually(() => kubectl("exec", ...agent, "--", "tapwright", "verify"), 20);
    }
  });

  it.skipIf(short)("moves the work off a node that is drained, and frees its addresses", async () => {
    const node = cluster.nodes.at(-1);
    await kubectl("drain", node.name, "--ignore-daemonsets", "--timeout=120s");
    const servers = await expectServiceWorks();
    expect(servers.map((server) => server.node)).not.toContain(node.name);
    await expectServed((script) => cluster.lab.sh("ext", script), `${node.addresses[0]}:${NODE_PORT}`, servers);
    // The DaemonSet's client remains.
    expect((await node.status()).pods).toHaveLength(1);
    await kubectl("uncordon", node.name);
    await kubectl("delete", "pods", "--selector=app=web");
    expect((await expectServiceWorks()).map((server) => server.node)).toContain(node.name);
  });

  it.skipIf(short)("comes back by itself after a node has lost power", async () => {
    const node = cluster.nodes.at(-1);
    await node.reboot();
    // Until the kubelet reports again, the API server shows the pods as they were.
    await cluster.eventually(async () => {
      const { items } = await cluster.get("pods", "--all-namespaces", `--field-selector=spec.nodeName=${node.name}`);
      const restarted = ({ status }) =>
        status.containerStatuses[0].restartCount > 0 && status.containerStatuses[0].ready;
      const owners = items.map(({ metadata }) => metadata.ownerReferences[0].name);
      expect(owners).toEqual(expect.arrayContaining(["tapwright", "tapwright-vpp", "client"]));
      expect(items.filter((pod) => !restarted(pod)).map(({ metadata }) => metadata.name)).toEqual([]);
    }, 180);
    await cluster.settled();
    await expectServiceWorks();
  });

  it("uninstalls as the manual says, and leaves each NIC as it found it", async () => {
    await kubectl("apply", "-k", `${cluster.folder}/manifests/uninstall`);
    await kubectl("rollout", "status", "daemonset/tapwright", "-n", "kube-system", "--timeout=180s");
    await kubectl("delete", "-k", `${cluster.folder}/manifests/base`, "--cascade=foreground");
    // The pods are deleted only now, when no agent is left to answer for them.
    await kubectl("delete", "deployment/web", "daemonset/client", "service/web");
    await kubectl("delete", "deployment/coredns", "-n", "kube-system");
    await cluster.eventually(async () => {
      const { items } = await cluster.get("pods", "--all-namespaces");
      expect(items.filter(({ spec }) => !spec.hostNetwork)).toEqual([]);
    });
    for (const { status } of (await cluster.get("nodes")).items)
      expect(status.conditions.map(({ type }) => type)).not.toContain("NetworkUnavailable");
    for (const node of cluster.nodes) {
      expect(await node.sh("ls -A /run/tapwright")).toBe("");
      expect(await node.nicState()).toBe(originals.get(node.name));
      const left =
        "ls -A /etc/cni/net.d /opt/cni/bin; grep ' /run/tapwright/' /proc/mounts; nft list tables; ps -e -o comm";
      await cluster.eventually(async () => expect(await node.sh(`(${left}) || true`)).not.toMatch(/tapwright|vpp/), 20);
      for (const address of Lab.EXT) await cluster.lab.tcp(node.name, "ext", address);
    }
  });
}
