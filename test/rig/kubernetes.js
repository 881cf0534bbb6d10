import { generateKeyPairSync, randomUUID } from "node:crypto";
import { KUBERNETES } from "./announce.js";
import { Lab } from "./lab.js";
import { ROOT } from "./machine.js";

const FOLDER = "/run/lab/kube";
const SECRETS = "/run/secrets/kubernetes.io/serviceaccount";

/** A real kube-apiserver and etcd, behind the lab's router. No controller runs, so tests write what those would. */
export class ApiServer {
  /** What a kubelet gives each pod. */
  environment = { KUBERNETES_SERVICE_HOST: Lab.EXT[0], KUBERNETES_SERVICE_PORT: "6443" };
  #lab;
  #token = randomUUID();
  #pid;

  static async start(lab) {
    const server = new ApiServer();
    const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
    server.#lab = lab;
    await lab.machine.call("write", {
      path: `${FOLDER}/key`,
      text: privateKey.export({ type: "pkcs1", format: "pem" }),
    });
    await lab.machine.call("write", { path: `${FOLDER}/tokens`, text: `${server.#token},admin,0,system:masters\n` });
    await lab.daemon("ext", [`${KUBERNETES}/etcd`, `--data-dir=${FOLDER}/etcd`], `${FOLDER}/etcd.log`);
    await server.up();
    return server;
  }

  async up() {
    const flags = {
      "etcd-servers": "http://127.0.0.1:2379",
      "advertise-address": Lab.EXT[0],
      "cert-dir": FOLDER,
      "token-auth-file": `${FOLDER}/tokens`,
      "authorization-mode": "RBAC",
      "allow-privileged": true,
      "service-account-issuer": "https://kubernetes.default.svc",
      "service-account-key-file": `${FOLDER}/key`,
      "service-account-signing-key-file": `${FOLDER}/key`,
      "service-cluster-ip-range": "10.96.0.0/16,fd10:96::/108",
    };
    const argv = Object.entries(flags).map(([name, value]) => `--${name}=${value}`);
    this.#pid = await this.#lab.daemon("ext", [`${KUBERNETES}/kube-apiserver`, ...argv], `${FOLDER}/api.log`);
    await this.#lab.until(() => this.kubectl(["get", "--raw=/readyz"]), 90);
  }

  async down() {
    await this.#lab.machine.call("kill", { pid: this.#pid, signal: "KILL" });
    await this.#lab.machine.call("wait", { pid: this.#pid, timeout: 10 });
  }

  async kubectl(args, stdin = "") {
    const { code, stdout, stderr } = await this.#lab.machine.run(
      [
        ["nsenter", "--net=/run/netns/ext", `${KUBERNETES}/kubectl`, "--kubeconfig=/dev/null"],
        [`--server=https://${Lab.EXT[0]}:6443`, `--token=${this.#token}`, `--cache-dir=${FOLDER}/cache`],
        [`--certificate-authority=${FOLDER}/apiserver.crt`, ...args],
      ].flat(),
      { stdin },
    );
    if (code !== 0) throw new Error(`kubectl ${args.join(" ")}: ${stdout}${stderr}`);
    return stdout;
  }

  apply(...items) {
    return this.kubectl(
      ["apply", "--validate=false", "-f", "-"],
      JSON.stringify({ apiVersion: "v1", kind: "List", items }),
    );
  }

  /** Each is [method, path, body]. Much faster than kubectl. */
  async send(requests) {
    const argv = [
      "/usr/bin/python3",
      `${ROOT}test/rig/kube_requests.py`,
      `${Lab.EXT[0]}:6443`,
      `${FOLDER}/apiserver.crt`,
      this.#token,
    ];
    const { code, stderr } = await this.#lab.machine.run(argv, {
      name: "ext",
      stdin: JSON.stringify(requests),
      timeout: 900,
    });
    if (code !== 0) throw new Error(stderr);
  }

  /** Mounts the shipped service account's token where a pod finds it. */
  async mountToken() {
    const token = await this.kubectl(["create", "token", "tapwright", "--namespace=kube-system"]);
    await this.#lab.machine.call("write", { path: `${SECRETS}/token`, text: token.trim() });
    await this.#lab.machine.sh(`cp ${FOLDER}/apiserver.crt ${SECRETS}/ca.crt`);
  }
}

export const nodeObject = ({ name, addresses, podCidrs }) => ({
  apiVersion: "v1",
  kind: "Node",
  metadata: { name },
  spec: { podCIDR: podCidrs[0], podCIDRs: podCidrs },
  status: { addresses: addresses.map((address) => ({ type: "InternalIP", address })) },
});

/** A dual-stack NodePort service on port 80, and its slices. */
export function serviceObjects(name, number, pods, conditions = {}) {
  const ports = (more) => ["TCP", "UDP"].map((protocol) => ({ name: protocol.toLowerCase(), protocol, ...more }));
  const clusterIPs = [`10.96.1.${number}`, `fd10:96::1:${number}`];
  const spec = { type: "NodePort", clusterIP: clusterIPs[0], clusterIPs, ipFamilyPolicy: "RequireDualStack" };
  const slices = ["IPv4", "IPv6"].map((addressType, family) => ({
    apiVersion: "discovery.k8s.io/v1",
    kind: "EndpointSlice",
    metadata: { name: `${name}-${family}`, labels: { "kubernetes.io/service-name": name } },
    addressType,
    ports: ports({ port: 8080 }),
    endpoints: pods.map(({ addresses }) => ({ addresses: [addresses[family]], conditions })),
  }));
  const service = { ...spec, ports: ports({ port: 80, nodePort: 30000 + number }) };
  return [{ apiVersion: "v1", kind: "Service", metadata: { name }, spec: service }, ...slices];
}
