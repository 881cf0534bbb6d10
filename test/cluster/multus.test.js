/** Further networks, as real Multus asks for them. Building Multus needs Go. */
import { afterAll, expect, it } from "vitest";
import { VPP_BINARY } from "../rig/announce.js";
import { runBuildStep } from "../rig/build-step.js";
import { Cluster } from "../rig/cluster/cluster.js";
import { RUNTIME } from "../rig/cluster/requirements.js";
import { labPod } from "../rig/cluster/workload.js";
import { ROOT } from "../rig/machine.js";
import { moveBulk } from "../rig/networks.js";

const VERSION = "v4.2.2";
const GROUP = "k8s.cni.cncf.io";
const PLURAL = "network-attachment-definitions";

const DEFINITION = {
  apiVersion: "apiextensions.k8s.io/v1",
  kind: "CustomResourceDefinition",
  metadata: { name: `${PLURAL}.${GROUP}` },
  spec: {
    group: GROUP,
    scope: "Namespaced",
    names: { plural: PLURAL, kind: "NetworkAttachmentDefinition" },
    versions: [
      {
        name: "v1",
        served: true,
        storage: true,
        schema: { openAPIV3Schema: { type: "object", "x-kubernetes-preserve-unknown-fields": true } },
      },
    ],
  },
};

const BLUE = {
  apiVersion: `${GROUP}/v1`,
  kind: "NetworkAttachmentDefinition",
  metadata: { name: "blue" },
  spec: {
    config: JSON.stringify({
      cniVersion: "1.0.0",
      type: "tapwright",
      network: "blue",
      capabilities: { mac: true, ips: true },
      ipam: { type: "static" },
    }),
  },
};

const cluster = new Cluster({ dataplanes: [VPP_BINARY ? "vpp" : "ebpf", "ebpf"] });
afterAll(() => cluster.stop());

it("gives pods on two nodes a second interface, with the MAC and the address that they ask for", async () => {
  const multus = (await runBuildStep(["sh", `${ROOT}test/cluster/build-multus.sh`, VERSION])).trim();
  await cluster.start({ install: () => cluster.install({ networks: [{ name: "blue", vni: 56 }] }) });
  await cluster.api.apply(DEFINITION);
  await cluster.eventually(() => cluster.api.apply(BLUE));
  const config = {
    cniVersion: "1.0.0",
    name: "multus",
    type: "multus",
    kubeconfig: cluster.innerKubeconfig,
    clusterNetwork: "/etc/cni/net.d/10-tapwright.conflist",
  };
  for (const node of cluster.nodes)
    await node.sh(`cp ${multus} ${RUNTIME}/usr/lib/cni/static /opt/cni/bin
      echo '${JSON.stringify(config)}' >/etc/cni/net.d/next; mv /etc/cni/net.d/next /etc/cni/net.d/00-multus.conf`);
  const pods = await Promise.all(
    cluster.nodes.map(async (node, place) => {
      const [address, mac] = [`10.1.0.${place + 1}`, `02:00:00:00:01:0${place + 1}`];
      const networks = JSON.stringify([{ name: "blue", ips: [`${address}/24`], mac }]);
      const first = await labPod(cluster, `on-${node.name}`, node, { "k8s.v1.cni.cncf.io/networks": networks });
      expect(await cluster.lab.ip(first.name, "link show net1")).toMatchObject([{ address: mac }]);
      return { first, second: { name: first.name, addresses: [address] } };
    }),
  );
  for (const which of ["first", "second"]) await moveBulk(cluster.lab, ...pods.map((pod) => pod[which]));
  await cluster.kubectl("delete", "pods", "--all", "--timeout=50s");
  for (const node of cluster.nodes)
    await cluster.eventually(async () =>
      expect(await node.status()).toMatchObject({ ready: true, networks: [{ name: "blue", interfaces: [] }] }),
    );
});
