import { createHash } from "node:crypto";

export const derivedMac = (name) =>
  ["66", ...createHash("sha256").update(name).digest("hex").slice(0, 10).match(/../g)].join(":");

const first = (cidr, n) => cidr.replace(/0?\/\d+$/, n);

/**
 * Makes a lab node a plain Linux router with one pod, and returns the pod. With `peers` it joins the overlay through
 * a fixed-VNI device; `underlay` is the family of the tunnels, 0 or 1.
 */
export async function kernelNode(
  node,
  peers = [],
  { underlay = 0, mac = derivedMac(node.name), mtu = underlay ? 1430 : 1450 } = {},
) {
  const own = node.podCidrs.map((cidr) => first(cidr, 1));
  const toPeer = (peer) => `
    bridge fdb add ${peer.mac ?? derivedMac(peer.name)} dev overlay dst ${peer.addresses[underlay]}
    ${peer.podCidrs
      .map(
        (cidr, family) => `ip neigh add ${first(cidr, 1)} lladdr ${peer.mac ?? derivedMac(peer.name)} dev overlay
    ip route add ${cidr} via ${first(cidr, 1)} dev overlay onlink src ${own[family]}`,
      )
      .join("\n")}`;
  const overlay = `
    ip link add overlay address ${mac} mtu ${mtu} up type vxlan id 4096 dstport 4789 local ${node.addresses[underlay]} nolearning
    ip address add ${own[0]} dev overlay
    ip address add ${own[1]} dev overlay nodad
    until ! ip address show tentative | grep -q .; do sleep 0.05; done
    ${peers.map(toPeer).join("\n")}`;
  await node.sh(`
    sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
    ${peers.length > 0 ? overlay : ""}`);
  return kernelPod(node, `${node.name}-pod`, { mtu });
}

/** Gives a plain Linux node a pod, whose addresses end in `host`. */
export async function kernelPod(node, name, { host = 2, link = "pod", mtu = 1450 } = {}) {
  const pod = { name, addresses: node.podCidrs.map((cidr) => first(cidr, host)) };
  await node.machine.sh(`ip netns add ${name}`);
  await node.sh(`
    ip link add ${link} address 02:00:00:00:00:01 arp off mtu ${mtu} up type veth peer name eth0 address 02:00:00:00:00:01 arp off mtu ${mtu} netns ${name}
    ip -n ${name} -batch - <<END
link set lo up
link set eth0 up
address add ${pod.addresses[0]} dev eth0
address add ${pod.addresses[1]} dev eth0 nodad
route add default dev eth0
route add ::/0 dev eth0
END
    for address in ${pod.addresses.join(" ")}; do ip route add $address dev ${link}; done`);
  return pod;
}

/** Makes a lab node a plain Linux router with one pod and a route to each peer's pods, and returns the pod. */
async function kernelRouter(node, peers) {
  const pod = await kernelNode(node, [], { mtu: 1500 });
  const routes = peers.flatMap((peer) =>
    peer.podCidrs.map((cidr, family) => `ip route add ${cidr} via ${peer.addresses[family]}`),
  );
  await node.sh(routes.join("\n"));
  return pod;
}

/**
 * Starts a lab's nodes as one cluster. `kinds` gives each node's: vpp, ebpf or kernel. Each gets a `pod`.
 * `own` gives the settings that a node has for itself.
 */
export async function cluster(lab, kinds, { underlay = 0, own = () => ({}), ...changes } = {}) {
  lab.nodes.forEach((node, position) => {
    node.kind = kinds[position];
    if (node.kind === "kernel") node.mac = `02:00:00:00:99:0${position}`;
  });
  const nodes = lab.nodes.map(({ entry, mac, publicKey }) => ({
    ...entry,
    addresses: entry.addresses.slice(underlay),
    mac,
    publicKey,
  }));
  await Promise.all(
    lab.nodes.map(async (node) => {
      if (node.kind === "kernel") {
        const peers = lab.nodes.filter((other) => other !== node);
        const isDirect = (changes.overlay?.mode ?? "vxlan") !== "vxlan";
        node.pod = await (isDirect ? kernelRouter(node, peers) : kernelNode(node, peers, { underlay, mac: node.mac }));
        return;
      }
      await node.configure({ dataplane: node.kind, nodes, ...changes, ...own(node) });
      await node.start();
      node.pod = await node.addPod(`${node.name}-pod`);
    }),
  );
  return lab.nodes;
}
