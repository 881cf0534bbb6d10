import { generateKeyPairSync, randomUUID } from "node:crypto";
import { KUBERNETES } from "./announce.js";
import { Lab } from "./lab.js";
import { ROOT } from "./machine.js";

const FOLDER = "/run/lab/kube";
const SECRETS = "/run/secrets/kubernetes.io/serviceaccount";

export const flagsOf = (flags) => Object.entries(flags).map(([name, value]) => `--${name}=${value}`);

/**
 * A real kube-apiserver and etcd, by default behind the lab's router. It starts no controller, so a test either
 * writes what those would or runs them itself.
 */
export class ApiServer {
  static CERTIFICATE = `${FOLDER}/apiserver.crt`;
  static SIGNING_KEY = `${FOLDER}/key`;

  #lab;
  #host;
  #address;
  #flags;
  #token = randomUUID();
  #pid;

  /** `host` is the namespace that it runs in, and `address` one of that namespace's. */
  static async start(lab, { host = "ext", address = Lab.EXT[0], flags = {} } = {}) {
    const server = new ApiServer();
    server.#host = host;
    server.#address = address;
    server.#flags = flags;
    const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
    server.#lab = lab;
    await lab.machine.call("write", {
      path: ApiServer.SIGNING_KEY,
      text: privateKey.export({ type: "pkcs1", format: "pem" }),
    });
    await lab.machine.call("write", { path: `${FOLDER}/tokens`, text: `${server.#token},admin,0,system:masters\n` });
    await lab.daemon(host, [`${KUBERNETES}/etcd`, `--data-dir=${FOLDER}/etcd`], `${FOLDER}/etcd.log`);
    await server.up();
    return server;
  }

  get url() {
    return `https://${this.#address}:6443`;
  }

  /** What a kubelet gives each pod. */
  get environment() {
    return { KUBERNETES_SERVICE_HOST: this.#address, KUBERNETES_SERVICE_PORT: "6443" };
  }

  /** The text of an administrator's kubeconfig. `server` may be a relay to the real address. */
  async kubeconfig(server = this.url) {
    const authority = await this.#lab.machine.call("read", { path: ApiServer.CERTIFICATE });
    const cluster = { server, "tls-server-name": "kubernetes", "certificate-authority-data": btoa(authority) };
    return JSON.stringify({
      apiVersion: "v1",
      kind: "Config",
      clusters: [{ name: "tapwright", cluster }],
      users: [{ name: "admin", user: { token: this.#token } }],
      contexts: [{ name: "tapwright", context: { cluster: "tapwright", user: "admin" } }],
      "current-context": "tapwright",
    });
  }

  async up() {
    const flags = {
      "etcd-servers": "http://127.0.0.1:2379",
      "advertise-address": this.#address,
      "cert-dir": FOLDER,
      "token-auth-file": `${FOLDER}/tokens`,
      "authorization-mode": "RBAC",
      "allow-privileged": true,
      "service-account-issuer": "https://kubernetes.default.svc",
      "service-account-key-file": ApiServer.SIGNING_KEY,
      "service-account-signing-key-file": ApiServer.SIGNING_KEY,
      "service-cluster-ip-range": "10.96.0.0/16,fd10:96::/108",
      ...this.#flags,
    };
    const argv = [`${KUBERNETES}/kube-apiserver`, ...flagsOf(flags)];
    this.#pid = await this.#lab.daemon(this.#host, argv, `${FOLDER}/api.log`);
    await this.#lab.machine.until(() => this.kubectl(["get", "--raw=/readyz"]), 90, 250);
  }

  async down() {
    await this.#lab.machine.call("kill", { pid: this.#pid, signal: "KILL" });
    await this.#lab.machine.call("wait", { pid: this.#pid, timeout: 10 });
  }

  async kubectl(args, stdin = "") {
    const { code, stdout, stderr } = await this.#lab.machine.run(
      [
        ["nsenter", `--net=/run/netns/${this.#host}`, `${KUBERNETES}/kubectl`, "--kubeconfig=/dev/null"],
        [`--server=${this.url}`, `--token=${this.#token}`, `--cache-dir=${FOLDER}/cache`],
        [`--certificate-authority=${ApiServer.CERTIFICATE}`, ...args],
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

  /** What a client needs: the server, its certificate's file, and an administrator's token. */
  get access() {
    return [`${this.#address}:6443`, ApiServer.CERTIFICATE, this.#token];
  }

  /** Each is [method, path, body]. Much faster than kubectl. */
  async send(requests) {
    const argv = ["/usr/bin/python3", `${ROOT}test/rig/kube_requests.py`, ...this.access];
    const { code, stderr } = await this.#lab.machine.run(argv, {
      name: this.#host,
      stdin: JSON.stringify(requests),
      timeout: 900,
    });
    if (code !== 0) throw new Error(stderr);
  }

  /** Mounts the shipped service account's token where a pod finds it. Given a Node, the token names it, as a pod's does. */
  async mountToken(node) {
    const bound = node ? ["--bound-object-kind=Node", `--bound-object-name=${node}`] : [];
    const token = await this.kubectl(["create", "token", "tapwright", "--namespace=kube-system", ...bound]);
    await this.#lab.machine.call("write", { path: `${SECRETS}/token`, text: token.trim() });
    await this.#lab.machine.sh(`cp ${ApiServer.CERTIFICATE} ${SECRETS}/ca.crt`);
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
