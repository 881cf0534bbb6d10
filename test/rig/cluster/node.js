/** A Kubernetes node in namespaces: a real kubelet and containerd, and kube-proxy if it is wanted. */
import { cpSync, mkdirSync, renameSync, symlinkSync, writeFileSync } from "node:fs";
import { KUBERNETES } from "../announce.js";
import { PAUSE_IMAGE } from "../images.js";
import { kubeProxyConfig } from "../kube-proxy.js";
import { Lab } from "../lab.js";
import { ROOT } from "../machine.js";
import { DNS_ADDRESS } from "./manifests.js";
import { RUNTIME } from "./requirements.js";

const HERE = `${ROOT}test/rig/cluster`;

const CONTAINERD = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "${PAUSE_IMAGE}"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
`;

const KUBELET = {
  apiVersion: "kubelet.config.k8s.io/v1beta1",
  kind: "KubeletConfiguration",
  // Only the lab's own namespaces can reach it.
  authentication: { anonymous: { enabled: true }, webhook: { enabled: false } },
  authorization: { mode: "AlwaysAllow" },
  containerRuntimeEndpoint: "unix:///run/containerd/containerd.sock",
  clusterDNS: [DNS_ADDRESS],
  clusterDomain: "cluster.local",
  cgroupDriver: "cgroupfs",
  failCgroupV1: false,
  failSwapOn: false,
  // These keep it from changing the machine.
  protectKernelDefaults: true,
  featureGates: { KubeletInUserNamespace: true },
  oomScoreAdj: 0,
  maxOpenFiles: 20_000,
  // The disk is this computer's, and no image could be pulled again.
  evictionHard: { "memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%" },
  imageGCHighThresholdPercent: 100,
};

export class ClusterNode {
  #lab;
  #disk;
  #boots = 0;
  /** Of the process that made the node's namespaces. Its child is the node's first process. */
  #pid;

  /** Lays out the node's disk. `host` is its node in the lab, and `images` are archives. */
  constructor(host, disk, { dataplane, images, families, kubeProxy, kubelet, podCidrs }) {
    this.#lab = host.lab;
    this.#disk = disk;
    this.host = host;
    this.name = host.name;
    this.dataplane = dataplane;
    this.addresses = host.addresses.slice(0, families);
    for (const folder of ["config/bin", "etc", "work", "var/lib", "var/log", "opt/cni/bin"])
      mkdirSync(`${disk}/${folder}`, { recursive: true });
    for (const name of ["kubelet", "kube-proxy"]) symlinkSync(`${KUBERNETES}/${name}`, `${disk}/config/bin/${name}`);
    for (const name of ["containerd", "containerd-shim-runc-v2", "ctr"])
      symlinkSync(`${RUNTIME}/usr/bin/${name}`, `${disk}/config/bin/${name}`);
    cpSync(`${RUNTIME}/usr/lib/cni/loopback`, `${disk}/opt/cni/bin/loopback`);
    const files = {
      "etc/resolv.conf": `nameserver ${Lab.EXT[0]}\n`,
      "etc/hosts": `127.0.0.1 localhost\n::1 localhost\n${this.addresses[0]} ${this.name}\n`,
      "config/containerd.toml": CONTAINERD,
      "config/kubelet.json": JSON.stringify({
        ...KUBELET,
        ...kubelet,
        featureGates: { ...KUBELET.featureGates, ...kubelet.featureGates },
      }),
      "config/addresses": `${this.addresses.join()}\n`,
      "config/images": `${images.join("\n")}\n`,
    };
    if (kubeProxy)
      files["config/kube-proxy.json"] = JSON.stringify(
        kubeProxyConfig(kubeProxy, `${disk}/config/kubeconfig`, podCidrs),
      );
    for (const [path, text] of Object.entries(files)) writeFileSync(`${disk}/${path}`, text);
  }

  async boot() {
    // Images are unpacked in memory, which is quicker and leaves nothing to delete. It outlasts the node's reboots.
    if (this.#boots === 0) await this.#lab.machine.sh(`mount -t tmpfs -o mode=755 lib ${this.#disk}/var/lib`);
    // The parent that waits must stay outside the node's cgroup, which could otherwise not hand its controllers down.
    const argv = [
      ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"],
      ["sh", `${HERE}/join-cgroups.sh`, `${this.name}-${this.#boots++}`],
      ["unshare", "--cgroup", "bash", `${HERE}/node-init.sh`, this.name, this.#disk],
    ].flat();
    this.#pid = await this.#lab.daemon(this.name, argv, `${this.#disk}/var/log/init.log`);
  }

  /** The kubelet starts once it has this. */
  join(kubeconfig) {
    writeFileSync(`${this.#disk}/config/kubeconfig.new`, kubeconfig);
    renameSync(`${this.#disk}/config/kubeconfig.new`, `${this.#disk}/config/kubeconfig`);
  }

  async isRunning() {
    return (await this.#lab.machine.call("wait", { pid: this.#pid, timeout: 0 })) === null;
  }

  /** As by a cut in the power: every process is killed, and only the disk remains. */
  async reboot() {
    const { machine } = this.#lab;
    await machine.call("kill", { pid: await this.#firstProcess(), signal: "KILL" });
    await machine.until(async () => !(await this.isRunning()), 60);
    await this.#lab.renew(this.name);
    await this.boot();
  }

  /** Runs a script as root on the node. */
  async sh(script) {
    const argv = ["nsenter", "--all", `--target=${await this.#firstProcess()}`, "sh", "-ec", script];
    const { code, stdout, stderr } = await this.#lab.machine.run(argv);
    if (code !== 0) throw new Error(`${script}\nfailed on node ${this.name} with ${code}: ${stdout}${stderr}`);
    return stdout;
  }

  /** Its links, addresses and routes. */
  async nicState() {
    const text = await this.host.sh("ip -brief link; ip -brief address; ip -4 route; ip -6 route | sort");
    return text.replace(/@if\d+ +/g, " ");
  }

  /** The agent's own answer. */
  async status() {
    const path = `/proc/${await this.#firstProcess()}/root/run/tapwright/agent.sock`;
    return JSON.parse(await this.#lab.machine.call("ask", { path, request: "status" }));
  }

  /** The ends of its logs, for a failure's message. */
  logs() {
    const files = "init.log containerd.log kubelet.log pods/kube-system_tapwright*/*/*.log";
    return this.#lab.machine.sh(`cd ${this.#disk}/var/log; tail -n 12 ${files} 2>/dev/null | cut -c 1-300`);
  }

  async #firstProcess() {
    return Number(await this.#lab.machine.sh(`pgrep --parent ${this.#pid}`));
  }
}
