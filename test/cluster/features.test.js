/** Rollouts under load, WireGuard and the memif example, on real clusters. */
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, beforeAll, expect, it } from "vitest";
import { Cluster } from "../rig/cluster/cluster.js";
import { labPod } from "../rig/cluster/workload.js";
import { TAPWRIGHT_IMAGE, TOOLS_IMAGE } from "../rig/images.js";
import { ROOT } from "../rig/machine.js";
import { carriagesDuring } from "../rig/paths.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const ROLLOUTS = 20;
const REQUEST_SECONDS = 20;

/** It answers after a long time. On being stopped, it lasts until its requests are done. */
const SLOW_SERVER = `
  mkdir -p /tmp/www/cgi-bin; cd /tmp/www; echo ok >index.html
  printf '#!/bin/sh\\nsleep ${REQUEST_SECONDS}; echo; hostname\\n' >cgi-bin/slow; chmod +x cgi-bin/slow
  trap 'sleep ${REQUEST_SECONDS + 5}; exit' TERM; httpd -f -p 8080 & wait`;

/** Fetches a page again and again until it is ended, and prints "ok" or the error for each time. */
const QUICK_CLIENT = `import sys, time, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(30000):
    try:
        print(opener.open(sys.argv[1], timeout=5).read().decode().strip(), flush=True)
    except OSError as error:
        print(error, flush=True)
    time.sleep(0.02)`;

function slowService() {
  const labels = { app: "slow" };
  const readinessProbe = { tcpSocket: { port: 8080 }, periodSeconds: 1 };
  const containers = [
    { name: "main", image: TOOLS_IMAGE, imagePullPolicy: "Never", args: [SLOW_SERVER], readinessProbe },
  ];
  const template = { metadata: { labels }, spec: { terminationGracePeriodSeconds: 60, containers } };
  const strategy = { rollingUpdate: { maxSurge: 2, maxUnavailable: 0 } };
  const ports = [{ port: 80, targetPort: 8080, nodePort: 30_081 }];
  return [
    {
      apiVersion: "apps/v1",
      kind: "Deployment",
      metadata: { name: "slow" },
      spec: { replicas: 2, strategy, selector: { matchLabels: labels }, template },
    },
    {
      apiVersion: "v1",
      kind: "Service",
      metadata: { name: "slow" },
      spec: { type: "NodePort", selector: labels, ports },
    },
  ];
}

function story(dataplanes) {
  let cluster, pods;
  beforeAll(async () => {
    cluster = new Cluster({ dataplanes });
    await cluster.start({ install: () => cluster.install({ memif: { namespaces: ["default"] } }) });
    pods = await Promise.all(cluster.nodes.map((node) => labPod(cluster, `on-${node.name}`, node)));
  });
  afterAll(() => cluster?.stop());

  const rolledOut = () => cluster.kubectl("rollout", "status", "deployment/slow", "--timeout=55s");

  /** Returns the clients, each with its target. */
  async function deploy() {
    await cluster.api.apply(...slowService());
    await rolledOut();
    const { clusterIP } = (await cluster.get("service/slow")).spec;
    return [
      ...pods.map(({ name }) => [name, clusterIP]),
      ...cluster.nodes.map(({ host }) => ["ext", `${host.addresses[0]}:30081`]),
    ];
  }

  async function rollOut(times) {
    for (let rollout = 0; rollout < times; rollout++) {
      // Two restarts within a second would be one.
      await sleep(1100);
      await cluster.kubectl("rollout", "restart", "deployment/slow");
      await rolledOut();
    }
  }

  it("refuses and resets none of many short connections during rollouts", async () => {
    const { lab } = cluster;
    const clients = await deploy();
    for (const [name, target] of clients)
      await lab.until(() => lab.sh(name, `timeout 2 busybox wget -Y off -qO- http://${target}/`));
    const logOf = (place) => `${cluster.folder}/quick-${place}.log`;
    const pids = await Promise.all(
      clients.map(([name, target], place) =>
        lab.daemon(name, ["/usr/bin/python3", "-c", QUICK_CLIENT, `http://${target}/`], logOf(place)),
      ),
    );
    await rollOut(5).finally(() => lab.machine.sh(`kill ${pids.join(" ")}`));
    const lines = (await lab.machine.sh(`cat ${logOf("*")}`)).trim().split("\n");
    expect(lines.filter((line) => line !== "ok")).toEqual([]);
    expect(lines.length).toBeGreaterThan(500);
  });

  it(`fails no request of ${REQUEST_SECONDS} s during ${ROLLOUTS} rollouts`, async () => {
    const { lab } = cluster;
    const clients = await deploy();
    const requests = [];
    const load = setInterval(() => {
      const [name, target] = clients[requests.length % clients.length];
      const argv = [
        "busybox",
        "timeout",
        String(REQUEST_SECONDS + 15),
        "busybox",
        "wget",
        "-Y",
        "off",
        "-qO-",
        `http://${target}/cgi-bin/slow`,
      ];
      requests.push(lab.machine.run(argv, { name }).then((result) => ({ name, target, ...result })));
    }, 250);
    await rollOut(ROLLOUTS).finally(() => clearInterval(load));
    const results = await Promise.all(requests);
    expect(results.filter(({ code, stdout }) => code !== 0 || !stdout.startsWith("slow-"))).toEqual([]);
    expect(new Set(results.map(({ stdout }) => stdout)).size).toBeGreaterThan(ROLLOUTS);
    await cluster.kubectl("delete", "deployment/slow");
  });

  it.runIf(dataplanes.includes("vpp"))("runs the memif example", async () => {
    const { lab } = cluster;
    const example = readFileSync(`${ROOT}config/examples/memif-pod.yaml`, "utf8");
    await cluster.api.kubectl(
      ["apply", "-f", "-"],
      example.replace("image: tapwright", `image: ${TAPWRIGHT_IMAGE}\n      imagePullPolicy: Never`),
    );
    const vppctl = (...command) =>
      cluster.kubectl("exec", "memif-example", "--", "vppctl", "-s", "/run/vpp/cli.sock", ...command);
    await cluster.eventually(async () => expect(await vppctl("show", "memif")).toMatch(/flags.* connected/));
    const { podIP } = (await cluster.get("pod/memif-example")).status;
    for (const { name } of pods) await lab.sh(name, `bash -c 'echo x >/dev/udp/${podIP}/4444'`);
    expect(await vppctl("show", "interface", "memif1/0")).toMatch(/ip4 +2\b/);
    await cluster.kubectl("delete", "pod/memif-example", "--grace-period=1");
  });

  it.runIf(dataplanes.includes("vpp"))(
    "turns WireGuard on under a live connection, publishes the keys, and rotates one",
    async () => {
      const { lab, nodes } = cluster;
      const keys = async () =>
        (await cluster.get("nodes")).items.map(
          ({ metadata }) => metadata.annotations["tapwright.io/wireguard-public-key"],
        );
      const connection = await lab.connect(pods[0].name, pods[1].name, pods[1].addresses[0], { timeout: 60 });
      await cluster.install({ wireguard: { enabled: true } });
      for (const node of nodes)
        await cluster.eventually(
          async () => expect((await node.status()).peers).toMatchObject([{ path: "wireguard" }]),
          180,
        );
      expect(await carriagesDuring(lab, nodes, () => connection.exchange())).toEqual(["wireguard"]);
      const before = await keys();
      const printed = await cluster.kubectl(
        "exec",
        "--namespace=kube-system",
        "daemonset/tapwright",
        "--",
        "tapwright",
        "key",
        "--rotate",
      );
      await cluster.eventually(
        async () => expect((await keys()).filter((key) => !before.includes(key))).toEqual([printed.trim()]),
        20,
      );
      expect(await carriagesDuring(lab, nodes, () => connection.exchange())).toEqual(["wireguard"]);
    },
  );
}

describeInOrder("on an eBPF cluster", () => story(["ebpf", "ebpf"]));
describeWithVpp("with VPP", () => describeInOrder("on a VPP cluster", () => story(["vpp", "vpp"])));
