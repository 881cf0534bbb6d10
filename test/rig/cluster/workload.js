/** Pods whose network namespaces the lab can use, and a steady stream of traffic from one of them. */
import { setTimeout as sleep } from "node:timers/promises";
import { TOOLS_IMAGE } from "../images.js";
import { Lab } from "../lab.js";

const PORT = 8080;

/** Starts a pod on that node. From then on the lab knows its network namespace by the pod's name. */
export async function labPod(cluster, name, node, annotations = {}) {
  const container = { name, image: TOOLS_IMAGE, imagePullPolicy: "Never", args: [`sleep 86400; : pod ${name}`] };
  await cluster.api.apply({
    apiVersion: "v1",
    kind: "Pod",
    metadata: { name, labels: { app: name }, annotations },
    spec: { nodeName: node.name, terminationGracePeriodSeconds: 0, containers: [container] },
  });
  await cluster.kubectl("wait", `pod/${name}`, "--for=condition=Ready", `--timeout=${100 * cluster.lab.machine.slow}s`);
  await cluster.lab.machine.sh(`ip netns attach ${name} "$(pgrep -f '^/bin/sh -c sleep.*: pod ${name}$')"`);
  return { name, addresses: (await cluster.get(`pod/${name}`)).status.podIPs.map(({ ip }) => ip) };
}

/** Makes a Service in front of a new pod on that node, and gives its address. */
async function labService(cluster, name, node) {
  await labPod(cluster, name, node);
  await cluster.lab.backend(name, PORT);
  const ports = ["TCP", "UDP"].map((protocol) => ({ name: protocol.toLowerCase(), protocol, port: PORT }));
  await cluster.api.apply({
    apiVersion: "v1",
    kind: "Service",
    metadata: { name },
    spec: { selector: { app: name }, ports },
  });
  return (await cluster.get(`service/${name}`)).spec.clusterIP;
}

/** A client pod on `node` talks to a Service on its own node, to one on `other`, and by masquerade to the outside. */
export class Workload {
  #lab;
  #targets;

  static async start(cluster, node, other) {
    const workload = new Workload();
    const addresses = [await labService(cluster, "near", node), await labService(cluster, "far", other), Lab.EXT[0]];
    await cluster.lab.backend("ext", PORT);
    workload.client = await labPod(cluster, "client", node);
    workload.#lab = cluster.lab;
    workload.#targets = addresses.flatMap((address) => [false, true].map((udp) => ({ address, udp })));
    await cluster.eventually(() => workload.expectServed());
    return workload;
  }

  /** Throws unless a new flow to each target gets its bytes back whole. */
  async expectServed() {
    for (const { address, udp } of this.#targets) {
      const result = await this.#lab.visit("client", address, PORT, { udp, size: udp ? 1000 : 1_000_000, timeout: 1 });
      if (!result.intact) throw new Error(`${udp ? "UDP" : "TCP"} to ${address}: ${JSON.stringify(result)}`);
    }
  }

  /** Keeps one flow to each target busy during `action`. Gives what failed, and how many datagrams were lost. */
  async during(action) {
    const lab = this.#lab;
    const outcome = { exchanges: 0, failures: [], lost: 0 };
    const ended = new AbortController();
    const keepBusy = async ({ address, udp }) => {
      const client = await lab.dial("client", address, PORT, { udp, timeout: 10 });
      for (; !ended.signal.aborted; await sleep(50)) {
        const result = await client.chat(udp ? 1000 : 20_000);
        if (result.intact) outcome.exchanges++;
        else outcome.failures.push({ address, udp, ...result });
      }
      await client.close();
    };
    const flows = this.#targets.map(keepBusy);
    const stop = await lab.stream("client", "ext", Lab.EXT[0], 200);
    try {
      await action();
    } finally {
      ended.abort();
      await Promise.all(flows);
      outcome.lost = (await stop()).lost;
    }
    return outcome;
  }
}
