/** `npm run cluster`: a real Kubernetes cluster on tapwright, until Ctrl-C. */
import { Command, Option } from "commander";
import { KUBERNETES, VPP_BINARY } from "../rig/announce.js";
import { Cluster } from "../rig/cluster/cluster.js";
import { kubeProxyOption, onInterrupt, parseDataplanes } from "../rig/cluster/options.js";
import { TOOLS_IMAGE } from "../rig/images.js";

const { nodes, dualStack, kubeProxy } = new Command("npm run cluster --")
  .description("Runs a Kubernetes cluster on tapwright, in namespaces, until Ctrl-C.")
  .addOption(
    new Option("--nodes <dataplanes>", "each node's dataplane, such as vpp,ebpf,ebpf")
      .argParser(parseDataplanes)
      .default(VPP_BINARY ? ["vpp", "ebpf"] : ["ebpf", "ebpf"]),
  )
  .option("--dual-stack", "give pods and services IPv6 too")
  .addOption(kubeProxyOption())
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse()
  .opts();

const report = (step) => console.error(`[${process.uptime().toFixed(0).padStart(3)} s] ${step}`);
const cluster = new Cluster({ dataplanes: nodes, dualStack, kubeProxy, report });
const interrupted = onInterrupt(() => {
  report("cleaning up");
  void cluster.stop().then(() => process.exit(0));
});

try {
  await cluster.start();
  report(`ready: ${cluster.nodes.map(({ name, dataplane }) => `node ${name} runs ${dataplane}`).join(", ")}`);
  console.log(`KUBECONFIG=${cluster.kubeconfig}`);
  console.error(`
In another shell, as root:
  export KUBECONFIG=${cluster.kubeconfig} PATH=$PATH:${KUBERNETES}
  kubectl get pods --all-namespaces --output wide
  kubectl run try --rm -it --image ${TOOLS_IMAGE} --image-pull-policy Never -- sh

The nodes cannot reach a registry. Ctrl-C removes the cluster.`);
} catch (error) {
  if (!interrupted()) {
    console.error(`cluster: ${error.message}`);
    await cluster.stop();
    process.exit(1);
  }
}
