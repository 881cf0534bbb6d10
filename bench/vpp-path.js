import { cluster } from "../test/rig/kernel-node.js";
import { Lab } from "../test/rig/lab.js";
import { inLab, inTurns, pairsOf, ratio, throughput } from "./measure.js";

const ROUNDS = 15;
const PODS = ["10.244.2.2", "10.244.2.3"];
const RINGS = "rx-size 67584 tx-size 67584";

/**
 * Gives node b the spec's host path and two pods, with `vppctl` alone. VPP starts as node a's did. Without vhost-net, the best
 * port that stock VPP has is a veth.
 */
async function byHand(lab, ports) {
  const { a, b, machine } = lab;
  const folder = `${b.runDir}/vpp`;
  await machine.sh(`
    mkdir -p ${folder}; sed 's|${a.runDir}|${b.runDir}|g; s|prefix [^ ]*|prefix by-hand|' ${a.runDir}/vpp/startup.conf >${folder}/startup.conf
    for name in vpp hand0 hand1; do ip netns add $name; done
    ip netns exec vpp sysctl -qw net.ipv6.conf.default.disable_ipv6=1
    ip -n b link set eth0 netns vpp name nic; ip -n vpp link set nic up`);
  await lab.daemon("vpp", ["vpp", "-c", `${folder}/startup.conf`], `${folder}/log`);
  await lab.until(() => b.vppctl("show version"));
  const ready = async (name, ...more) => {
    for (const command of [`set interface state ${name} up`, `set interface rx-mode ${name} interrupt`, ...more]) {
      const complaint = await b.vppctl(command);
      if (complaint) throw new Error(`${command}: ${complaint}`);
    }
  };
  const afPacket = async (link, mac) =>
    (
      await b.vppctl(`create host-interface v2 name ${link} hw-addr ${mac} ${RINGS} rx-per-block 512 tx-per-block 512`)
    ).trim();
  const port = async (id, namespace, mac) => {
    const own = "02:00:00:00:00:fe";
    if (ports === "tap")
      return (
        await b.vppctl(
          `create tap id ${id} gso hw-addr ${own} host-ns ${namespace} host-if-name eth0 host-mac-addr ${mac}`,
        )
      ).trim();
    await machine.sh(`ip -n vpp link add port${id} up type veth peer name eth0 address ${mac} netns ${namespace}`);
    return afPacket(`port${id}`, own);
  };
  const wire = await afPacket("nic", b.nicMac);
  await ready(wire, `set interface ip address ${wire} ${b.addresses[0]}/24`, "set punt tcp");
  const hosts = [
    ["b", b.addresses[0], b.nicMac],
    ...PODS.map((address, n) => [`hand${n}`, address, `02:00:00:00:00:0${n}`]),
  ];
  for (const [id, [namespace, address, mac]] of hosts.entries()) {
    const name = await port(id, namespace, mac);
    const hop = id === 0 ? "169.254.0.1" : address;
    const way =
      id === 0 ? `ip punt redirect add rx all via ${hop} ${name}` : `ip route add ${address}/32 via ${hop} ${name}`;
    await ready(
      name,
      `set interface unnumbered ${name} use ${wire}`,
      `set ip neighbor ${name} ${hop} ${mac} static no-fib-entry`,
      way,
    );
    await lab.sh(
      namespace,
      `
      ip link set eth0 mtu ${id === 0 ? 1500 : 1450} up; ip address add ${address} dev eth0
      ip neigh add 169.254.0.2 lladdr 02:00:00:00:00:fe dev eth0; ip route add default via 169.254.0.2 dev eth0 onlink`,
    );
  }
}

export const handMade = () =>
  inLab({ nodes: ["a", "b"] }, async (lab) => {
    const { a } = lab;
    await a.configure({ nodes: [a.entry] });
    const { ports } = (await a.start()).vpp;
    const pods = [await a.addPod("one"), await a.addPod("other")];
    await byHand(lab, ports);
    const compared = async (work, ...paths) =>
      ratio(
        `${work} / set up by hand (${ports})`,
        await inTurns(ROUNDS, ...paths.map((path) => () => throughput(lab, ...path))),
        "Gbit/s",
        { atLeast: 0.95 },
      );
    return [
      await compared("VPP host TCP, out", ["a", "rtr", Lab.RTR[0]], ["b", "rtr", Lab.RTR[0]]),
      await compared("VPP host TCP, in", ["rtr", "a", a.addresses[0]], ["rtr", "b", lab.b.addresses[0]]),
      await compared("VPP pod to pod TCP", ["one", "other", pods[1].addresses[0]], ["hand0", "hand1", PODS[1]]),
    ];
  });

/** Two VPP nodes against two of plain Linux, on one wire. */
export const overlayVpp = () =>
  inLab({ nodes: ["a", "b", "c", "d"] }, async (lab) => {
    const pairs = pairsOf(lab);
    for (const [position, kind] of ["vpp", "kernel"].entries()) {
      lab.nodes = pairs[position];
      await cluster(lab, [kind, kind]);
    }
    const rows = [];
    for (const family of [0, 1]) {
      const contenders = pairs.map(
        ([{ pod: one }, { pod: other }]) =>
          () =>
            throughput(lab, one.name, other.name, other.addresses[family]),
      );
      const work = `VPP: pod TCP through the overlay, IPv${family ? 6 : 4} / bare kernel VXLAN`;
      rows.push(ratio(work, await inTurns(ROUNDS, ...contenders), "Gbit/s", { atLeast: 0.2 }));
    }
    return rows;
  });
