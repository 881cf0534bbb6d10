/** A lab whose nodes follow a real API server, with the test in the place of the kubelet and the controllers. */
import { ApiServer, nodeObject } from "./kubernetes.js";
import { ROOT } from "./machine.js";
import { podObject } from "./policy-cases.js";
import { CLUSTER } from "./service-cases.js";

/** No controller runs to make the service accounts that this plugin asks for. */
const FLAGS = { "disable-admission-plugins": "ServiceAccount" };

export const policyObject = (namespace, name, spec) => ({
  apiVersion: "networking.k8s.io/v1",
  kind: "NetworkPolicy",
  metadata: { namespace, name },
  spec,
});

export const policyPath = (namespace, name = "") =>
  `/apis/networking.k8s.io/v1/namespaces/${namespace}/networkpolicies/${name}`.replace(/\/$/, "");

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

  async end(pod) {
    await pod.node.removePod(pod);
    await this.api.send([["DELETE", `${pod.path}?gracePeriodSeconds=0`, {}]]);
  }
}
