/** A lab whose nodes follow a real API server, with the test in the place of the kubelet and the controllers. */
import { KUBERNETES } from "./announce.js";
import { ApiServer, nodeObject, serviceObjects } from "./kubernetes.js";
import { ROOT } from "./machine.js";
import { podObject } from "./policy-cases.js";
import { CLUSTER } from "./service-cases.js";

/** No controller runs to make the service accounts that this plugin asks for. */
const FLAGS = { "disable-admission-plugins": "ServiceAccount" };

export const DNS = ["10.96.1.53", "fd10:96::1:53"];

export const policyObject = (namespace, name, spec) => ({
  apiVersion: "networking.k8s.io/v1",
  kind: "NetworkPolicy",
  metadata: { namespace, name },
  spec,
});

export const policyPath = (namespace, name = "") =>
  `/apis/networking.k8s.io/v1/namespaces/${namespace}/networkpolicies/${name}`.replace(/\/$/, "");

/** A stand-in for upstream's CRD. It keeps every field, as a newer version of that would. */
export const CLUSTER_POLICY_DEFINITION = {
  apiVersion: "apiextensions.k8s.io/v1",
  kind: "CustomResourceDefinition",
  metadata: {
    name: "clusternetworkpolicies.policy.networking.k8s.io",
    annotations: { "api-approved.kubernetes.io": "unapproved, for tests" },
  },
  spec: {
    group: "policy.networking.k8s.io",
    scope: "Cluster",
    names: { kind: "ClusterNetworkPolicy", plural: "clusternetworkpolicies" },
    versions: [
      {
        name: "v1alpha2",
        served: true,
        storage: true,
        schema: { openAPIV3Schema: { type: "object", "x-kubernetes-preserve-unknown-fields": true } },
      },
    ],
  },
};

export const CLUSTER_POLICIES = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";

export class PolicyLab {
  /** `dataplanes` has one for each of the lab's nodes. They run with the shipped service account. */
  static async start(lab, dataplanes, config = {}) {
    const api = await ApiServer.start(lab, { flags: FLAGS });
    await api.kubectl(["apply", "-k", `${ROOT}config/kubernetes/base`]);
    await api.apply(...lab.nodes.map(nodeObject));
    await api.mountToken("a");
    await lab.forgetPodRoutes();
    for (const [position, node] of lab.nodes.entries()) {
      const own = { dataplane: dataplanes[position], node: undefined, nodes: undefined, maxPods: 32 };
      await node.configure({ ...own, kubernetes: {}, cluster: CLUSTER, ...config });
      node.environment = { ...api.environment, NODENAME: node.name };
      await node.start();
    }
    return Object.assign(new PolicyLab(), { lab, api });
  }

  /** Makes the Pod, connects it, and reports its addresses. Its network namespace is `netns`, or `NAMESPACE-NAME`. */
  async run(node, pod, { ports = [80, 81], netns, ...cni } = {}) {
    const { namespace, name } = pod;
    const path = `/api/v1/namespaces/${namespace}/pods`;
    await this.api.send([["POST", path, podObject(pod, node.name)]]);
    const env = { CNI_ARGS: `K8S_POD_NAMESPACE=${namespace};K8S_POD_NAME=${name}` };
    const added = await node.addPod(netns ?? `${namespace}-${name}`, { env, ...cni });
    const status = { podIP: added.addresses[0], podIPs: added.addresses.map((ip) => ({ ip })) };
    await this.api.send([["PATCH", `${path}/${name}/status`, { status }]]);
    for (const port of ports) await this.lab.backend(added.name, port);
    return { ...added, node, path: `${path}/${name}` };
  }

  async defineClusterPolicies() {
    await this.api.apply(CLUSTER_POLICY_DEFINITION);
    await this.api.kubectl(["wait", "--for=condition=Established", "crd", CLUSTER_POLICY_DEFINITION.metadata.name]);
  }

  /** Runs CoreDNS in a pod's or a host's namespace, with the records of a zone `test`. */
  async serveZone(name, records) {
    const folder = `/run/lab/dns-${name}`;
    const zone = ["$TTL 1", "@ SOA ns admin 1 60 60 60 1", ...records, ""].join("\n");
    await this.lab.machine.call("write", { path: `${folder}/zone`, text: zone });
    await this.lab.machine.call("write", { path: `${folder}/Corefile`, text: `test {\nfile ${folder}/zone\n}\n` });
    await this.lab.daemon(name, [`${KUBERNETES}/coredns`, "-conf", `${folder}/Corefile`], `${folder}/log`);
  }

  /** Starts the cluster's DNS on a node, behind the Service kube-dns at `DNS`, and returns its pod. */
  async runDns(node, records) {
    const pod = await this.run(node, { namespace: "kube-system", name: "dns", labels: {} }, { ports: [] });
    await this.serveZone(pod.name, records);
    const objects = serviceObjects("kube-dns", 53, [pod]);
    for (const each of objects) {
      each.metadata.namespace = "kube-system";
      for (const port of each.ports ?? each.spec.ports) port.port = 53;
    }
    await this.api.apply(...objects);
    return pod;
  }

  async end(pod) {
    await pod.node.removePod(pod);
    await this.api.send([["DELETE", `${pod.path}?gracePeriodSeconds=0`, {}]]);
  }
}
