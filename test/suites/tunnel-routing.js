/** The host's routes and `ip rule` entries decide how packets go to a peer. An eBPF node is the oracle. */
import { afterEach, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { giveKey, keyFileOf } from "../rig/keys.js";
import { joinAs } from "../rig/networks.js";
import { addProvider, PROVIDER } from "../rig/provider.js";

/** Node b is a second gateway on the wire, by which node a can reach its peer c. */
const GATEWAY = "192.168.0.2";
const C_RANGE = "10.244.3.0/24";
const NETWORK = { name: "blue", vni: 56 };
const SIZE = 777;

async function layOut(lab, dataplane) {
  const { a, b, c } = lab;
  await addProvider(lab);
  await lab.forgetPodRoutes();
  await b.sh(`sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
    ip route add ${C_RANGE} via ${c.addresses[0]}`);
  await a.sh(`ip route add default via ${GATEWAY} table 77; ip route add default via ${PROVIDER[0]} table 52`);
  for (const node of [a, c]) await giveKey(node);
  const nodes = [a, c].map(({ entry, publicKey }) => ({ ...entry, publicKey }));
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
export function tunnelRoutingSuite(boot, dataplane, { canEncrypt = dataplane === "vpp" } = {}) {
  const shared = sharedLab(boot, { nodes: ["a", "b", "c"], periodicPass: false }, (lab) => layOut(lab, dataplane));
  const rule = (text) => shared.a.sh(`ip rule add priority 50 ${text}`);
  const isDelivered = (address = shared.c.pod.addresses[0]) =>
    shared.lab.delivers("a-pod", "c-pod", address, [SIZE]).catch(() => false);
  const problem = (pattern) => shared.a.ready(({ problems }) => problems.some((each) => pattern.test(each)));

  /** Whether a datagram that arrives has come by node b. */
  async function passesGateway(address) {
    const frames = await shared.lab.capture("b", "eth0");
    await shared.lab.until(() => isDelivered(address));
    return (await frames()).some((frame) => frame.length > SIZE);
  }

  async function expectLedByGateway(text, address = shared.c.pod.addresses[0]) {
    const { lab, a } = shared;
    await lab.until(async () => !(await passesGateway(address)));
    await rule(text);
    await lab.until(() => passesGateway(address));
    await lab.tcp("a-pod", "c-pod", address);
    expect(await a.status()).toMatchObject({ problems: [] });
  }

  afterEach(async () => {
    await shared.a.sh("while ip rule delete priority 50; do :; done");
    await shared.lab.eventually(async () => expect((await shared.a.status()).problems).toEqual([]));
  });

  it("sends the tunnel by the gateway that a rule gives its destination", () =>
    expectLedByGateway(`to ${shared.c.addresses[0]} lookup 77`));

  it("follows a rule by the tunnel's source and port, which leaves the host's other packets alone", async () => {
    const { lab, a, c } = shared;
    await expectLedByGateway(`from ${a.addresses[0]} ipproto udp dport 4789 lookup 77`);
    const frames = await lab.capture("b", "eth0");
    expect(await lab.delivers("a", "c", c.addresses[0], [SIZE])).toBe(true);
    expect((await frames()).filter((frame) => frame.length > SIZE)).toEqual([]);
  });

  it("follows the main table once that has a route which a rule prefers", async () => {
    const { lab, a, c } = shared;
    await a.sh("ip rule add priority 49 lookup main suppress_prefixlength 24");
    await expectLedByGateway("not fwmark 9 lookup 77");
    await a.sh(`ip route add ${c.addresses[0]} dev eth0`);
    await lab.until(async () => !(await passesGateway()));
    await a.sh(`ip route delete ${c.addresses[0]}; ip rule delete priority 49`);
  });

  it("leads the frames of a further network the same way", async () => {
    const { lab, a, c } = shared;
    await joinAs(a, "a-pod", NETWORK.name, 1);
    await joinAs(c, "c-pod", NETWORK.name, 3);
    await expectLedByGateway(`from ${a.addresses[0]} lookup 77`, "10.1.0.3");
    await lab.tcp("c-pod", "a-pod", "10.1.0.1");
  });

  it("sends nothing to a peer that a rule prohibits, and names it", async () => {
    const { lab, c } = shared;
    await lab.until(isDelivered);
    await rule(`to ${c.addresses[0]} prohibit`);
    await problem(/peer c is cut off: the host's routes or rules refuse packets to 192\.168\.0\.3/);
    await lab.until(async () => !(await isDelivered()));
  });

  it.runIf(dataplane === "vpp")("names a peer that a rule or a route puts behind another NIC", async () => {
    const { lab, a, c } = shared;
    await lab.until(isDelivered);
    await rule(`to ${c.addresses[0]} lookup 52`);
    await problem(/peer c is cut off: .* by eth1/);
    await lab.until(async () => !(await isDelivered()));
    await a.sh("ip rule delete priority 50");
    await a.ready(({ problems }) => problems.length === 0);
    await a.sh(`ip route add ${c.addresses[0]} via ${PROVIDER[0]}`);
    await problem(/peer c is cut off: .* by eth1/);
    await a.sh(`ip route delete ${c.addresses[0]}`);
  });

  it("leads a direct path that has no next hop of its own", async () => {
    const { a, c } = shared;
    await a.sh(`ip route replace ${C_RANGE} via ${c.addresses[0]} metric 5`);
    for (const node of [a, c]) await node.reload({ overlay: { mode: "direct" } });
    await expectLedByGateway(`to ${C_RANGE} lookup 77`);
    await a.sh(`ip route delete ${C_RANGE} metric 5`);
  });

  it.runIf(canEncrypt)("leads WireGuard's handshakes and data, also where the main table has no way", async () => {
    const { lab, a, c } = shared;
    await rule(`to ${c.addresses[0]} lookup 77`);
    await a.sh(`ip route add unreachable ${c.addresses[0]}`);
    for (const node of [a, c]) await node.reload({ wireguard: { enabled: true, privateKeyFile: keyFileOf(node) } });
    await lab.until(passesGateway, 30);
    await a.sh(`ip route delete unreachable ${c.addresses[0]}; ip rule delete priority 50`);
    await expectLedByGateway("ipproto udp dport 51820 lookup 77");
  });
}
