/** What a cluster needs of this computer. All of it is checked before anything starts. */
import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { CACHE, folderWith, KUBERNETES, NO_VPP, VPP_BINARY } from "../announce.js";

/** Where scripts/setup.sh unpacks containerd and the loopback plugin. Installing them would start a service. */
export const RUNTIME = `${CACHE}/runtime`;

const PROGRAMS = {
  "util-linux": ["unshare", "nsenter", "setpriv", "flock"],
  iproute2: ["ip"],
  procps: ["pgrep", "sysctl"],
  "busybox-static": ["busybox"],
  "dnsmasq-base": ["dnsmasq"],
  nftables: ["nft"],
  iptables: ["iptables"],
  buildah: ["buildah"],
  debootstrap: ["debootstrap"],
  runc: ["runc"],
};
const KUBERNETES_PROGRAMS = ["kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "coredns"];

export function missingKubernetes() {
  const lacking = KUBERNETES
    ? KUBERNETES_PROGRAMS.filter((name) => !existsSync(`${KUBERNETES}/${name}`))
    : ["kube-apiserver", "etcd", "kubectl", ...KUBERNETES_PROGRAMS];
  const remedy =
    "Put Kubernetes' programs, etcd and coredns in one folder on PATH, or install micromamba to fetch them.";
  return lacking.length > 0 ? [`missing: ${lacking.join(", ")}. ${remedy}`] : [];
}

function missingPrograms() {
  const path = process.env.PATH.split(":");
  const absent = Object.entries(PROGRAMS).flatMap(([source, names]) =>
    names.filter((name) => !folderWith(path, name)).map((name) => `${name} is not on PATH. Install ${source}.`),
  );
  const unpacked = ["usr/bin/containerd", "usr/lib/cni/loopback"].every((file) => existsSync(`${RUNTIME}/${file}`));
  return [
    ...absent,
    ...missingKubernetes(),
    ...(unpacked ? [] : [`containerd is not in ${RUNTIME}. Run: sh scripts/setup.sh cluster`]),
  ];
}

/** Each is tried in namespaces that end with the attempt. */
const KERNEL_FEATURES = {
  "namespaces for the network, mounts, processes and cgroups": "true",
  veth: "ip link add one type veth peer name two",
  bridges: "ip link add one type bridge",
  VXLAN: "ip link add one type vxlan external",
  nftables: "nft add table inet trial",
  overlayfs: "mount -t tmpfs trial /run; cd /run; mkdir a b c; mount -t overlay -o lowerdir=a:b trial c",
  "the BPF filesystem": "mount -t bpf trial /run",
};

function missingKernelFeatures() {
  const namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork"];
  const features = Object.entries(KERNEL_FEATURES).flatMap(([feature, script]) => {
    const { status, stderr } = spawnSync("unshare", [...namespaces, "sh", "-ec", script], { encoding: "utf8" });
    return status === 0 ? [] : `this kernel does not offer ${feature}: ${stderr.trim()}`;
  });
  // In version 2, a cgroup gets only the controllers that its parent hands down.
  const unified = "/sys/fs/cgroup/cgroup.subtree_control";
  const offered = readFileSync(existsSync(unified) ? unified : "/proc/self/cgroup", "utf8").split(/[\s:,]/);
  const controllers = ["cpu", "cpuset", "memory", "pids"].filter((name) => !offered.includes(name));
  const remedy = (name) => (existsSync(unified) ? ` Try: echo +${name} >${unified}` : "");
  return [...features, ...controllers.map((name) => `the cgroup controller ${name} is not available.${remedy(name)}`)];
}

/** Every reason why this computer cannot run a cluster of these dataplanes. */
export function clusterProblems(dataplanes) {
  if (process.getuid() !== 0) return ["run this as root: the nodes are namespaces."];
  const programs = missingPrograms();
  const vpp = dataplanes.includes("vpp") && !VPP_BINARY ? [`a node is to run VPP, but there is ${NO_VPP}.`] : [];
  // Trying the kernel takes some of those programs.
  return [...vpp, ...(programs.length > 0 ? programs : missingKernelFeatures())];
}
