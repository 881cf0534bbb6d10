/** The host's `ip rule` entries, added while the node runs. An eBPF node leaves them to Linux, and so is the oracle. */
import { afterEach, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { addProvider, PROVIDER, PUBLIC, SECOND } from "../rig/provider.js";

/** Node b is a second gateway on the wire, and the only way to these addresses. */
const HIDDEN = ["198.19.0.9", "2001:db8:19::9"];
const GATEWAY = ["192.168.0.2", "fe80::2"];
const NODE_PORT = 30080;
const CLUSTER = { serviceCidrs: ["10.96.0.0/12", "fd10:96::/108"] };

async function layOut(lab, dataplane) {
  const { a, b, c } = lab;
  await addProvider(lab);
  await lab.forgetPodRoutes();
  await b.sh(`ip address add fe80::2/64 dev eth0 nodad; sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
    sysctl -qw net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
    ip link add far up type veth peer name eth0 netns $(ip netns add hidden; echo hidden)
    ip address add 198.19.0.1/24 dev far; ip address add 2001:db8:19::1/64 dev far nodad`);
  await lab.sh(
    "hidden",
    `ip link set eth0 up; ip address add ${HIDDEN[0]}/24 dev eth0; ip address add ${HIDDEN[1]}/64 dev eth0 nodad
    ip route add default via 198.19.0.1; ip route add default via 2001:db8:19::1`,
  );
  await a.sh(`for gateway in ${GATEWAY.join(" ")}; do ip route add default via $gateway dev eth0 table 77; done
    ip rule add fwmark 1 lookup 77`);
  const before = await a.state();
  const nodes = [a.entry, c.entry];
  await Promise.all(
    [a, c].map(async (node) => {
      await node.configure({ dataplane: node === a ? dataplane : "ebpf", nodes, cluster: CLUSTER });
      await node.start();
      node.pod = await node.addPod(`${node.name}-pod`);
    }),
  );
  const backends = [`${a.pod.addresses[0]}:8080`, `[${a.pod.addresses[1]}]:8080`];
  const ports = [{ port: 80, nodePort: NODE_PORT, backends }];
  await a.reload({ services: [{ name: "web", clusterIPs: ["10.96.0.1", "fd10:96::1"], ports }] });
  for (const name of ["a-pod", "hidden", "provider"]) await lab.backend(name, 8080);
  for (const address of HIDDEN) await lab.until(() => lab.pings("b", address));
  return { a, c, before };
}

/** The last test releases the node, so they must run in order. */
export function policyRoutingSuite(boot, dataplane) {
  const shared = sharedLab(boot, { nodes: ["a", "b", "c"], periodicPass: false }, (lab) => layOut(lab, dataplane));
  const rule = (family, text) => shared.a.sh(`ip -${4 + 2 * family} rule add priority 50 ${text}`);
  const visit = (source, address, options) =>
    shared.lab.visit(source, address, 8080, { timeout: 0.4 * shared.lab.machine.slow, ...options });

  async function expectReached(source, address, client, options) {
    await shared.lab.until(async () => (await visit(source, address, options)).intact === true);
    const size = options?.udp ? 1200 : 1_000_000;
    expect(await visit(source, address, { ...options, size, timeout: 5 })).toMatchObject({ intact: true, client });
  }

  afterEach(() => shared.a.sh("for family in 4 6; do while ip -$family rule delete priority 50; do :; done; done"));

  it.each([0, 1])("sends the host's marked packets by their gateway, and no others, in family %i", async (family) => {
    const { lab, a } = shared;
    await rule(family, "fwmark 7 lookup 77");
    await lab.until(() => lab.pings("a", HIDDEN[family], "-m 7"));
    expect(await a.sh(`ping -c 1 -w 3 -m 7 -s 4000 -t 2 ${HIDDEN[family]}`)).toContain("ttl=63");
    await a.sh(`ping -c 1 -w 3 -I eth0 ${GATEWAY[family]}`);
    for (const source of ["a", "a-pod"]) expect(await visit(source, HIDDEN[family])).toHaveProperty("error");
  });

  it.each([0, 1])("leads the host, pods and a NodePort's answers by a destination, in family %i", async (family) => {
    const { lab, a } = shared;
    await rule(family, `to ${HIDDEN[family]} lookup 77`);
    for (const source of ["a", "a-pod"])
      for (const udp of [false, true]) await expectReached(source, HIDDEN[family], a.addresses[family], { udp });
    expect(await lab.visit("hidden", a.addresses[family], NODE_PORT, { size: 1_000_000 })).toMatchObject({
      intact: true,
      client: HIDDEN[family],
    });
  });

  it("leads a pod's flows by their source and protocol, and keeps its open connections", async () => {
    const { lab, a, c } = shared;
    const open = await lab.connect("a-pod", "ext", Lab.EXT[0]);
    await rule(0, `from ${a.pod.addresses[0]} ipproto udp lookup 77`);
    await expectReached("a-pod", HIDDEN[0], a.addresses[0], { udp: true });
    expect(await visit("a-pod", HIDDEN[0])).toHaveProperty("error");
    await open.exchange();
    expect((await lab.tcp("a-pod", "ext", Lab.EXT[0])).peer).toBe(a.addresses[0]);
    expect((await lab.tcp("a-pod", "c-pod", c.pod.addresses[0])).peer).toBe(a.pod.addresses[0]);
  });

  it.each([0, 1])("lets pods use a table that leads to another link, as a VPN's does, in family %i", async (family) => {
    await shared.a.sh(`ip route add ${PUBLIC[family]} via ${PROVIDER[family]} table 52`);
    await rule(family, "lookup 52");
    await expectReached("a-pod", PUBLIC[family], SECOND[family]);
  });

  it("leads a pod that keeps its address, also through a service, and explain mentions the rule", async () => {
    const { a, b } = shared.lab;
    const { config } = a;
    const outside = {
      name: "outside",
      clusterIPs: ["10.96.0.2"],
      ports: ["tcp", "udp"].map((protocol) => ({ protocol, port: 8080, backends: [`${HIDDEN[0]}:8080`] })),
    };
    await a.sh(
      "nft 'add table ip wall; add chain ip wall strict { type filter hook forward priority 0; ct state invalid drop; }'",
    );
    await b.sh(`ip route add ${a.pod.addresses[0]} via ${a.addresses[0]}`);
    await rule(0, `to ${HIDDEN[0]} lookup 77`);
    expect(await a.reload({ masquerade: { except: [HIDDEN[0]] }, services: [outside] })).toContain("reloaded");
    for (const address of [HIDDEN[0], "10.96.0.2"])
      for (const udp of [false, true]) await expectReached("a-pod", address, a.pod.addresses[0], { udp });
    expect((await a.cli("explain", a.pod.addresses[0], `${HIDDEN[0]}:8080`)).stdout).toContain("ip rule");
    await a.sh("nft delete table ip wall");
    await a.reload({ masquerade: {}, services: config.services });
  });

  it("keeps pods from what a rule prohibits", async () => {
    const { lab } = shared;
    await lab.tcp("a-pod", "ext", Lab.EXT[0], 1000);
    await rule(0, `to ${Lab.EXT[0]} prohibit`);
    await lab.until(async () => (await visit("a-pod", Lab.EXT[0])).error === "EHOSTUNREACH");
  });

  it.runIf(dataplane === "vpp")("puts back a gateway's neighbour entry that is deleted", async () => {
    const { lab, a } = shared;
    await a.sh(`ip neighbour delete ${GATEWAY[0]} dev eth0`);
    await lab.until(() => lab.pings("a", HIDDEN[0], "-m 1"));
  });

  it.runIf(dataplane === "vpp")(
    "names an on-link route that only a mark leads to, and keeps other traffic off it",
    async () => {
      const { lab, a } = shared;
      await a.sh("ip route add 203.0.113.0/24 dev eth0 table 77");
      await a.ready(({ problems }) => problems.join().includes("table 77 has 203.0.113.0/24 on the link"));
      for (const source of ["a", "a-pod"]) await lab.tcp(source, "ext", Lab.EXT[0], 1000);
      await a.sh("ip route delete 203.0.113.0/24 table 77");
    },
  );

  it("keeps a pod's flows, and their source, when their rule goes", async () => {
    const { lab, a } = shared;
    await lab.backend("ext", 8080);
    await rule(0, "ipproto udp dport 8080 lookup 77");
    await expectReached("a-pod", HIDDEN[0], a.addresses[0], { udp: true });
    const flows = await Promise.all([false, true].map((udp) => lab.dial("a-pod", Lab.EXT[0], 8080, { udp })));
    const chat = () => Promise.all(flows.map((flow) => flow.chat()));
    const first = await chat();
    expect(first).toMatchObject(Array(2).fill({ intact: true, client: a.addresses[0] }));
    await a.sh("ip rule delete priority 50");
    await lab.until(async () => "error" in (await visit("a-pod", HIDDEN[0], { udp: true })));
    await a.resyncAndWait();
    expect(await chat()).toEqual(first);
  });

  it.runIf(dataplane === "vpp")(
    "follows the rules after a crash, and to a gateway that is a static neighbour",
    async () => {
      const { lab, a } = shared;
      await rule(1, `to ${HIDDEN[1]} lookup 77`);
      await a.sh(`ip address add 192.168.0.22/24 dev eth0; ip neighbour add 192.168.0.99 lladdr ${lab.b.nicMac} dev eth0
      ip route add default via 192.168.0.99 table 78`);
      await rule(0, "from 192.168.0.22 lookup 78");
      const { pid } = (await a.status()).vpp;
      await a.signal("KILL", pid);
      await a.ready(({ vpp }) => vpp.pid !== pid);
      await expectReached("a-pod", HIDDEN[1], a.addresses[1]);
      await lab.until(() => lab.pings("a", HIDDEN[0], "-I 192.168.0.22"));
      expect(await a.json("verify")).toMatchObject({ ok: true });
      await a.sh(
        "ip route flush table 78; ip neighbour delete 192.168.0.99 dev eth0; ip address delete 192.168.0.22/24 dev eth0",
      );
    },
  );

  it("leaves no neighbour of its own at release", async () => {
    const { lab, a, before } = shared;
    await a.sh("ip route flush table 52; ip -6 route flush table 52");
    await a.removePod(a.pod);
    expect(await a.cli("release")).toMatchObject({ code: 0 });
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    expect(await lab.pings("a", HIDDEN[0], "-m 1")).toBe(true);
  });
}
