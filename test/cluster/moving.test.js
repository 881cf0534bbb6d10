/** The steps of docs/upgrading.md: from a network that is made of flannel's parts, beside kube-proxy, and from kustomize. */
import { afterEach, expect, it } from "vitest";
import { VPP_BINARY } from "../rig/announce.js";
import { Cluster } from "../rig/cluster/cluster.js";
import { RUNTIME } from "../rig/cluster/requirements.js";
import { labPod } from "../rig/cluster/workload.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";

const CHART = `${ROOT}config/helm/tapwright`;
const CONFLIST = "/etc/cni/net.d/10-flannel.conflist";
const dataplanes = ["ebpf", VPP_BINARY ? "vpp" : "ebpf"];

let cluster;
afterEach(() => cluster.stop());

async function setUpOldNetwork(node, peer) {
  const rangeOf = ({ name }) =>
    cluster.lab.machine.until(async () => (await cluster.get(`node/${name}`)).spec.podCIDR ?? false, 120, 500);
  const [own, far] = [await rangeOf(node), await rangeOf(peer)];
  const ipam = { type: "host-local", subnet: own, routes: [{ dst: "0.0.0.0/0" }] };
  const conflist = {
    cniVersion: "0.3.1",
    name: "cbr0",
    plugins: [{ type: "bridge", bridge: "cni0", isGateway: true, mtu: 1450, ipam }],
  };
  await node.sh(`
    ip link add flannel.1 mtu 1450 up type vxlan id 1 dstport 8472 remote ${peer.addresses[0]}
    ip address add ${own.replace("/24", "/32")} dev flannel.1
    ip route add ${far} via ${far.split("/")[0]} dev flannel.1 onlink
    echo 1 >/proc/sys/net/ipv4/ip_forward
    cp ${RUNTIME}/usr/lib/cni/bridge ${RUNTIME}/usr/lib/cni/host-local /opt/cni/bin
    mkdir -p /etc/cni/net.d; echo '${JSON.stringify(conflist)}' >${CONFLIST}`);
}

async function expectPodsToTalk(generation) {
  const [one, other] = await Promise.all(
    cluster.nodes.map((node) => labPod(cluster, `${generation}-${node.name}`, node)),
  );
  expect((await cluster.lab.tcp(one.name, other.name, other.addresses[0], 5_000_000)).peer).toBe(one.addresses[0]);
}

/** These are the values of the README's command. The nodes already have the image. */
const values = () => ["--set", "uplink.match.defaultRoute=true", "--set", `apiServer=${cluster.api.url}`];

async function expectHelmToUninstall() {
  await cluster.helm("upgrade", "tapwright", CHART, "--reuse-values", "--set", "uninstall=true");
  await cluster.kubectl("rollout", "status", "daemonset/tapwright", "--namespace=kube-system", "--timeout=180s");
  await cluster.helm("uninstall", "tapwright");
  for (const node of cluster.nodes) {
    await cluster.eventually(async () =>
      expect(await node.sh("ip route show table all proto 119; ps -e -o comm")).not.toMatch(/ dev |vpp/),
    );
    await cluster.lab.tcp(node.name, "ext", Lab.EXT[0]);
  }
}

it("moves a cluster from flannel's parts to tapwright, and takes that off again, by Helm", async () => {
  cluster = new Cluster({ dataplanes, kubeProxy: "iptables" });
  async function install() {
    const { nodes } = cluster;
    for (const [node, peer] of [nodes, nodes.toReversed()]) await setUpOldNetwork(node, peer);
    await cluster.eventually(() => cluster.get("serviceaccount/default"));
    await expectPodsToTalk("old");
    for (const node of nodes) await node.sh(`rm ${CONFLIST}; ip link delete cni0; ip link delete flannel.1`);
    await cluster.helm("install", "tapwright", CHART, ...values());
  }
  await cluster.start({ install });
  await cluster.kubectl("delete", "pods", "--all", "--timeout=50s");
  await expectPodsToTalk("new");
  for (const node of cluster.nodes) expect((await node.status()).problems).toEqual([]);
  await expectHelmToUninstall();
});

it("hands what kustomize has installed to Helm, which can then take it off", async () => {
  cluster = new Cluster({ dataplanes });
  await cluster.start();
  await cluster.helm("install", "tapwright", CHART, "--take-ownership", "--server-side=false", ...values());
  await cluster.settled();
  await expectPodsToTalk("adopted");
  await expectHelmToUninstall();
});
