/** Runs in the guest: starts a cluster of one VPP node, freezes the cgroup of its pods, and prints what it has seen as JSON. */
import { Lab } from "../lab.js";
import { Cluster } from "./cluster.js";
import { labPod } from "./workload.js";

const report = (step) => console.error(`[${process.uptime().toFixed(0)} s] ${step}`);
const cluster = new Cluster({ dataplanes: ["vpp"], report });
try {
  await cluster.start();
  const {
    lab,
    nodes: [node],
  } = cluster;
  const pod = await labPod(cluster, "client", node);
  const { peer } = await lab.tcp(pod.name, "ext", Lab.EXT[0], 500_000);
  const cgroupOf = async (program) => (await node.sh(`cat /proc/$(pgrep ${program})/cgroup`)).trim();
  const [guard, vpp] = [await cgroupOf("tapwright-guard"), await cgroupOf("vpp_main")];
  report("freezing the pods");
  await node.sh("echo 1 >/sys/fs/cgroup/kubepods/cgroup.freeze");
  const log = await lab.until(() => node.sh("grep 'back to Linux' /run/tapwright/guard.log"), 60);
  await lab.tcp("ext", node.name, node.addresses[0], 500_000);
  await node.sh("echo 0 >/sys/fs/cgroup/kubepods/cgroup.freeze");
  console.log(JSON.stringify({ peer, guard, vpp, log }));
} finally {
  await cluster.stop();
}
