/**
 * A real Kubernetes cluster on the lab's network, with tapwright installed from the shipped image and manifests.
 * The control plane runs as plain processes in the first node's network namespace.
 */
import { execFile } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { basename } from "node:path";
import { pipeline } from "node:stream";
import { promisify } from "node:util";
import { CHART_TOOLS, KUBERNETES } from "../announce.js";
import { clusterImages, tapwrightImage } from "../images.js";
import { ApiServer, flagsOf } from "../kubernetes.js";
import { Lab } from "../lab.js";
import { Machine, ROOT } from "../machine.js";
import { COREDNS, writeManifests } from "./manifests.js";
import { ClusterNode } from "./node.js";
import { clusterProblems } from "./requirements.js";

const POD_CIDRS = ["10.244.0.0/16", "fd10:244::/48"];
const SERVICE_CIDRS = ["10.96.0.0/12", "fd10:96::/108"];
const START_SECONDS = 240;

/** The name that the DNS server outside the cluster has for itself. */
export const OUTSIDE_NAME = "outside.example";

export class Cluster {
  /** The path of a kubeconfig that works outside the cluster's namespaces, and of one that works inside. */
  kubeconfig;
  innerKubeconfig;
  /** Holds the nodes' disks and the edited manifests, and goes with the cluster. */
  folder;
  lab;
  api;
  nodes = [];
  #options;
  #machine;
  #relay = createServer();
  #stopped = false;

  /**
   * `dataplanes` has one entry for each node. `kubeProxy` is a mode of kube-proxy, if it is to run. `images` are
   * further archives for every node, `apiFlags` further flags of the API server, and `kubelet` further keys of each
   * kubelet's config. `report` is told of each step.
   */
  constructor({
    dataplanes,
    dualStack = false,
    kubeProxy,
    images = [],
    apiFlags = {},
    kubelet = {},
    report = () => {},
  }) {
    this.#options = { dataplanes, families: dualStack ? 2 : 1, kubeProxy, images, apiFlags, kubelet, report };
  }

  /**
   * Throws before anything has started if this computer lacks something. In any case `stop` cleans up.
   * `beforeInstall` is called with each node while it has no tapwright yet. `install` stands in for the shipped manifests.
   */
  async start({ beforeInstall = async () => {}, install = () => this.install() } = {}) {
    const { dataplanes, families, kubeProxy, kubelet, report } = this.#options;
    const problems = clusterProblems(dataplanes);
    if (problems.length > 0) throw new Error(problems.join("\n"));
    const common = [...(await clusterImages()), ...this.#options.images];
    const images = {};
    for (const dataplane of new Set(dataplanes)) images[dataplane] = await tapwrightImage({ vpp: dataplane === "vpp" });
    if (this.#stopped) throw new Error("interrupted");

    report("starting the nodes and the control plane");
    this.folder = mkdtempSync(`${tmpdir()}/tapwright-cluster-`);
    const keeper = ["sh", `${ROOT}test/rig/cluster/keeper.sh`, basename(this.folder), this.folder];
    this.#machine = Machine.namespaces({ cgroups: true, keeper });
    this.lab = await Lab.build(this.#machine, { nodes: ["a", "b", "c"].slice(0, dataplanes.length) });
    await this.lab.forgetPodRoutes();
    const podCidrs = POD_CIDRS.slice(0, families);
    const serviceCidrs = SERVICE_CIDRS.slice(0, families);
    for (const [position, host] of this.lab.nodes.entries()) {
      const dataplane = dataplanes[position];
      const settings = { dataplane, images: [...common, images[dataplane]], families, kubeProxy, kubelet, podCidrs };
      this.nodes.push(new ClusterNode(host, `${this.folder}/${host.name}`, settings));
    }
    for (const node of this.nodes) await node.boot();
    await this.#startOutsideDns();
    await this.#startControlPlane(podCidrs, serviceCidrs);

    for (const node of this.nodes) await beforeInstall(node);
    report("installing tapwright and CoreDNS");
    await install();
    await this.api.apply(...COREDNS);
    await this.settled();
    return this;
  }

  helm(...argv) {
    const env = { HOME: this.folder, KUBECONFIG: this.kubeconfig };
    return promisify(execFile)(`${CHART_TOOLS}/helm`, [...argv, "--namespace", "kube-system"], { env });
  }

  /** What an operator would write into the ConfigMap. The service ranges are left for the agents to find. */
  get settings() {
    const { dataplanes, families, kubeProxy } = this.#options;
    return {
      // One ConfigMap serves all nodes. In a mixed cluster `auto` finds VPP in some nodes' images and not in others'.
      ...(new Set(dataplanes).size === 1 && { dataplane: dataplanes[0] }),
      uplinks: [{ name: "eth0" }],
      cluster: { podCidrs: POD_CIDRS.slice(0, families) },
      kubernetes: kubeProxy ? {} : { server: this.api.url },
    };
  }

  /** Applies the shipped manifests, with `changes` laid over the settings. */
  install(changes = {}) {
    writeManifests(`${this.folder}/manifests`, { ...this.settings, ...changes });
    return this.kubectl("apply", "-k", `${this.folder}/manifests/base`);
  }

  kubectl(...args) {
    return this.api.kubectl(args);
  }

  async get(...args) {
    return JSON.parse(await this.kubectl("get", ...args, "--output=json"));
  }

  /** Repeats a check of the cluster until it passes. It pauses long enough to leave the processors to the cluster. */
  eventually(check, seconds = 120) {
    return this.#machine.eventually(check, seconds, 500);
  }

  /** Waits until each node's agent is ready on the dataplane that it was meant to have, and CoreDNS is too. */
  async settled() {
    const fatal = (message) => Object.assign(new Error(message), { final: true });
    const check = async () => {
      for (const node of this.nodes) if (!(await node.isRunning())) throw fatal(`node ${node.name} has ended`);
      for (const node of this.nodes) {
        const { ready, dataplane, reason } = await node.status();
        if (!ready) throw new Error(`the agent on node ${node.name} is not ready: ${reason}`);
        if (dataplane !== node.dataplane) throw fatal(`node ${node.name} runs ${dataplane}: ${reason}`);
      }
      const { items } = await this.get("nodes,pods", "--namespace=kube-system");
      const isReady = ({ status }) =>
        status.conditions?.some((each) => each.type === "Ready" && each.status === "True");
      // A node loses these taints some time after it is ready. Until then, new pods would all go to the others.
      const isTainted = ({ spec }) => spec.taints?.some(({ key }) => /\/(not-ready|network-unavailable)$/.test(key));
      const waiting = items
        .filter((item) => !isReady(item) || isTainted(item))
        .map(({ kind, metadata }) => `${kind} ${metadata.name}`);
      if (!items.some(({ metadata }) => metadata.name.startsWith("coredns"))) waiting.push("CoreDNS");
      if (waiting.length > 0) throw new Error(`not ready: ${waiting.join(", ")}`);
    };
    await this.eventually(check, START_SECONDS).catch(async (cause) => {
      if (this.#stopped) throw cause;
      const logs = await Promise.all(this.nodes.map(async (node) => `--- node ${node.name}\n${await node.logs()}`));
      throw new Error([`the cluster did not settle: ${cause.message}`, ...logs].join("\n"), { cause });
    });
  }

  async stop() {
    this.#stopped = true;
    this.#relay.close();
    await this.#machine?.stop();
  }

  #startOutsideDns() {
    const records = Lab.EXT.map((address) => `--host-record=${OUTSIDE_NAME},${address}`);
    // It says that every other name does not exist, as a real resolver would of the cluster's.
    const argv = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--address=/#/"];
    return this.lab.daemon("ext", [...argv, ...records], `${this.folder}/dnsmasq.log`);
  }

  async #startControlPlane(podCidrs, serviceCidrs) {
    const [{ name: host, addresses }] = this.nodes;
    const services = { "service-cluster-ip-range": serviceCidrs.join() };
    const flags = { ...services, "kubelet-preferred-address-types": "InternalIP", ...this.#options.apiFlags };
    this.api = await ApiServer.start(this.lab, { host, address: addresses[0], flags });
    const kubeconfig = await this.api.kubeconfig();
    this.innerKubeconfig = `${this.folder}/inner-kubeconfig`;
    writeFileSync(this.innerKubeconfig, kubeconfig);
    const run = (program, more) => {
      const all = flagsOf({ kubeconfig: this.innerKubeconfig, "leader-elect": false, "secure-port": 0, ...more });
      return this.lab.daemon(host, [`${KUBERNETES}/${program}`, ...all], `${this.folder}/${program}.log`);
    };
    await run("kube-scheduler", {});
    await run("kube-controller-manager", {
      ...services,
      "allocate-node-cidrs": true,
      "cluster-cidr": podCidrs.join(),
      "root-ca-file": ApiServer.CERTIFICATE,
      "service-account-private-key-file": ApiServer.SIGNING_KEY,
    });
    for (const node of this.nodes) node.join(kubeconfig);
    await this.#openRelay(host);
  }

  /** No interface joins the cluster to this computer. A port on its loopback leads in through a Unix socket. */
  async #openRelay(host) {
    const path = `${this.folder}/api.sock`;
    await this.#machine.call("relay", { path, name: host, port: 6443 });
    this.#relay.on("connection", (client) => pipeline(client, connect(path), client, () => {}));
    await once(this.#relay.listen(0, "127.0.0.1"), "listening");
    this.kubeconfig = `${this.folder}/kubeconfig`;
    writeFileSync(this.kubeconfig, await this.api.kubeconfig(`https://127.0.0.1:${this.#relay.address().port}`));
  }
}
