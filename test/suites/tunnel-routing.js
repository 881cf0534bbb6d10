/** The host's routes and `ip rule` entries decide how packets go to a peer. An eBPF node is the oracle. */
import { afterEach, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { giveKey, keyFileOf } from "../rig/keys.js";
import { joinAs } from "../rig/networks.js";
import { addProvider, PROVIDER } from "../rig/provider.js";

/** Node b is a second gateway on the wire, by which node a can reach its peer c. */
const GATEWAYS = ["192.168.0.2", "fe80::2"];
const ABSENT_GATEWAYS = ["192.168.0.99", "fe80::99"];
const NETWORK = { name: "blue", vni: 56 };
const SIZE = 777;

async function layOut(lab, dataplane, family) {
  const { a, b, c } = lab;
  await addProvider(lab);
  await lab.forgetPodRoutes();
  await b.sh(`sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
    sysctl -qw net.ipv6.conf.all.forwarding=1; ip address add ${GATEWAYS[1]}/64 dev eth0 nodad
    ip route add ${c.podCidrs[family]} via ${c.addresses[family]}`);
  await a.sh(`sysctl -qw net.ipv6.conf.eth0.accept_redirects=0
    ip route add default via ${GATEWAYS[family]} dev eth0 table 77; ip route add default via ${PROVIDER[family]} table 52`);
  for (const node of [a, c]) await giveKey(node);
  const nodes = [a, c].map(({ entry, addresses, publicKey }) => ({
    ...entry,
    addresses: addresses.slice(family),
    publicKey,
  }));
  await Promise.all(
    [a, c].map(async (node) => {
      await node.configure({ dataplane, nodes, networks: [NETWORK] });
      await node.start();
      node.pod = await node.addPod(`${node.name}-pod`);
    }),
  );
  return { a, c };
}

/** The last two tests change the nodes' paths, so the tests must run in order. */
export function tunnelRoutingSuite(boot, dataplane, { family = 0, canEncrypt = dataplane === "vpp" } = {}) {
  const shared = sharedLab(boot, { nodes: ["a", "b", "c"], periodicPass: false }, (lab) =>
    layOut(lab, dataplane, family),
  );
  const [ipRule, gateway] = [`ip -${4 + 2 * family} rule`, GATEWAYS[family]];
  const rule = (text) => shared.a.sh(`${ipRule} add priority 50 ${text}`);
  const isDelivered = (address = shared.c.pod.addresses[family]) =>
    shared.lab.delivers("a-pod", "c-pod", address, [SIZE]).catch(() => false);
  const problem = (pattern) => shared.a.ready(({ problems }) => problems.some((each) => pattern.test(each)));

  /** Whether a datagram that arrives has come by node b. */
  async function passesGateway(address) {
    const frames = await shared.lab.capture("b", "eth0");
    await shared.lab.until(() => isDelivered(address));
    return (await frames()).some((frame) => frame.length > SIZE);
  }

  async function expectLedByGateway(text, address = shared.c.pod.addresses[family]) {
    const { lab, a } = shared;
    await lab.until(async () => !(await passesGateway(address)));
    await rule(text);
    await lab.until(() => passesGateway(address));
    await lab.tcp("a-pod", "c-pod", address);
    expect(await a.status()).toMatchObject({ problems: [] });
  }

  afterEach(async () => {
    await shared.a.sh(`while ${ipRule} delete priority 50; do :; done`);
    await shared.lab.eventually(async () => expect((await shared.a.status()).problems).toEqual([]));
  });

  it("sends the tunnel by the gateway that a rule gives its destination", () =>
    expectLedByGateway(`to ${shared.c.addresses[family]} lookup 77`));

  it("follows a rule by the tunnel's source and port, which leaves the host's other packets alone", async () => {
    const { lab, a, c } = shared;
    await expectLedByGateway(`from ${a.addresses[family]} ipproto udp dport 4789 lookup 77`);
    const frames = await lab.capture("b", "eth0");
    expect(await lab.delivers("a", "c", c.addresses[family], [SIZE])).toBe(true);
    expect((await frames()).filter((frame) => frame.length > SIZE)).toEqual([]);
  });

  it("follows the main table once that has a route which a rule prefers", async () => {
    const { lab, a, c } = shared;
    await a.sh(`${ipRule} add priority 49 lookup main suppress_prefixlength ${[24, 64][family]}`);
    await expectLedByGateway("not fwmark 9 lookup 77");
    await a.sh(`ip route add ${c.addresses[family]} dev eth0`);
    await lab.until(async () => !(await passesGateway()));
    await a.sh(`ip route delete ${c.addresses[family]}; ${ipRule} delete priority 49`);
  });

  it("follows a rule that is replaced by one for another port", async () => {
    const { lab, a } = shared;
    await expectLedByGateway("ipproto udp dport 4789 lookup 77");
    await a.signal("STOP");
    await a.sh(`${ipRule} delete priority 50; ${ipRule} add priority 50 ipproto udp dport 53 lookup 77`);
    await a.signal("CONT");
    await lab.until(async () => !(await passesGateway()));
  });

  it("keeps to a gateway that becomes a static neighbour", async () => {
    const { lab, a, c } = shared;
    await expectLedByGateway(`to ${c.addresses[family]} lookup 77`);
    await a.sh(`ip neighbour replace ${gateway} lladdr ${lab.b.nicMac} dev eth0 nud permanent protocol static`);
    await a.resyncAndWait();
    expect(await passesGateway()).toBe(true);
    await a.sh(`ip neighbour delete ${gateway} dev eth0`);
  });

  it("reaches a peer again when the carrier is back, for which routes have no event", async () => {
    const { lab, a, c } = shared;
    await a.sh(`sysctl -qw net.ipv${4 + 2 * family}.conf.all.ignore_routes_with_linkdown=1`);
    await lab.sh("wire", "ip link set to-a down");
    await lab.until(async () => (await a.sh("ip route")).includes("linkdown"));
    await rule(`to ${c.addresses[family]} lookup 77`);
    await lab.until(async () => (await a.status()).problems.join().includes("peer c is cut off"));
    await lab.sh("wire", "ip link set to-a up");
    await lab.until(passesGateway);
  });

  it("leads the frames of a further network the same way", async () => {
    const { lab, a, c } = shared;
    await joinAs(a, "a-pod", NETWORK.name, 1);
    await joinAs(c, "c-pod", NETWORK.name, 3);
    await expectLedByGateway(`from ${a.addresses[family]} lookup 77`, "10.1.0.3");
    await lab.tcp("c-pod", "a-pod", "10.1.0.1");
  });

  it("sends nothing to a peer that a rule prohibits, and names it", async () => {
    const { lab, c } = shared;
    await lab.until(isDelivered);
    await rule(`to ${c.addresses[family]} prohibit`);
    await problem(/peer c is cut off: the host's routes or rules refuse packets to/);
    await lab.until(async () => !(await isDelivered()));
  });

  it.runIf(dataplane === "vpp")("names a peer that a rule or a route puts behind another NIC", async () => {
    const { lab, a, c } = shared;
    await lab.until(isDelivered);
    await rule(`to ${c.addresses[family]} lookup 52`);
    await problem(/peer c is cut off: .* by eth1/);
    await lab.until(async () => !(await isDelivered()));
    await a.sh(`${ipRule} delete priority 50`);
    await a.ready(({ problems }) => problems.length === 0);
    await a.sh(`ip route add ${c.addresses[family]} via ${PROVIDER[family]}`);
    await problem(/peer c is cut off: .* by eth1/);
    await a.sh(`ip route delete ${c.addresses[family]}`);
  });

  it("leads a direct path that has no next hop of its own", async () => {
    const { a, c } = shared;
    await a.sh(`ip route replace ${c.podCidrs[family]} via ${c.addresses[family]} metric 5`);
    for (const node of [a, c]) await node.reload({ overlay: { mode: "direct" } });
    await expectLedByGateway(`to ${c.podCidrs[family]} lookup 77`);
    await a.sh(`ip route delete ${c.podCidrs[family]} metric 5`);
  });

  it.runIf(canEncrypt)("leads WireGuard's handshakes and data, also where the main table leads nowhere", async () => {
    const { lab, a, c } = shared;
    await rule(`to ${c.addresses[family]} lookup 77`);
    await a.sh(`ip route add ${c.addresses[family]} via ${ABSENT_GATEWAYS[family]} dev eth0`);
    for (const node of [a, c]) await node.reload({ wireguard: { enabled: true, privateKeyFile: keyFileOf(node) } });
    await lab.until(passesGateway, 30);
    await a.sh(`ip route delete ${c.addresses[family]}; ${ipRule} delete priority 50`);
    await expectLedByGateway("ipproto udp sport 51820 dport 51820 lookup 77");
  });
}
