/** What an operator does to tapwright's DaemonSets, and sees of a node. */
export const AGENT = "tapwright";
export const MANAGER = "tapwright-vpp";

export class Operator {
  #cluster;

  constructor(cluster) {
    this.#cluster = cluster;
  }

  kubectl(...args) {
    return this.#cluster.kubectl("--namespace=kube-system", ...args);
  }

  rolledOut(name) {
    return this.kubectl("rollout", "status", `daemonset/${name}`, "--timeout=110s");
  }

  async restart(name) {
    await this.kubectl("rollout", "restart", `daemonset/${name}`);
    await this.rolledOut(name);
  }

  deletePod(name, node, ...flags) {
    const selectors = [`--selector=app.kubernetes.io/name=${name}`, `--field-selector=spec.nodeName=${node.name}`];
    return this.kubectl("delete", "pods", ...selectors, "--wait=false", ...flags);
  }

  /** Waits until the node's condition, and the taint that follows from it, say whether it may get new pods. */
  async expectUnavailable(node, unavailable) {
    await this.#cluster.eventually(async () => {
      const { spec, status } = await this.#cluster.get(`node/${node.name}`);
      const condition = status.conditions.find(({ type }) => type === "NetworkUnavailable");
      const tainted = spec.taints?.some(({ key }) => key === "node.kubernetes.io/network-unavailable") ?? false;
      if (condition?.status !== (unavailable ? "True" : "False") || tainted !== unavailable)
        throw new Error(`node ${node.name} has ${JSON.stringify({ condition, tainted })}`);
    }, 60);
  }
}
