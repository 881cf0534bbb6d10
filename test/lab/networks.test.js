import { describe, expect, it } from "vitest";
import { VPP_BINARY } from "../rig/announce.js";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { startApplication } from "../rig/memif.js";
import { callFor, join, joinAs, moveBulk, staticIpam } from "../rig/networks.js";
import { frame, icmp, ip, tagged, udp, vxlan } from "../rig/packets.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { encryptedNetworkSuite } from "../suites/encrypted-network.js";

const NETWORKS = [
  { name: "blue", vni: 56 },
  { name: "red", vni: 57, namespaces: ["nfv"] },
  { name: "routed", vni: 58, routers: true },
  { name: "beyond", vni: 59, routers: true },
  { name: "front", uplink: "eth0", vlan: 100 },
];
const EVERYONE = "ff:ff:ff:ff:ff:ff";
const LEASES = "/run/lab/leases";
const hostLocal = { type: "host-local", dataDir: LEASES, subnet: "10.2.0.0/24", routes: [{ dst: "10.3.0.0/16" }] };

const saying = (word, from, to = "10.1.0.255") => ip(udp({ from, to }, 1, 2, Buffer.from(`<${word}>`)));
const wordsIn = (frames) =>
  frames.flatMap((each) => each.toString("latin1").match(/(?<=<)[a-z-]{3,}(?=>)/g) ?? []).sort();

describeInOrder("further networks across two nodes", () => {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const settings = { networks: NETWORKS, memif: { namespaces: ["nfv"] } };
    const [a, b] = await cluster(lab, [VPP_BINARY ? "vpp" : "ebpf", "ebpf"], settings);
    const members = async (network) => [
      await joinAs(a, `${network}1`, network, 1),
      await joinAs(a, `${network}2`, network, 2),
      await joinAs(b, `${network}3`, network, 3),
      await joinAs(b, `${network}4`, network, 4),
    ];
    return { a, b, blue: await members("blue"), red: await members("red") };
  });

  /** Gives the words that each of the `[namespace, link]` has received while `action` ran. */
  async function heardDuring(places, action) {
    const captures = await Promise.all(places.map((place) => shared.lab.capture(...place)));
    await action();
    return (await Promise.all(captures.map((stop) => stop(0.2)))).map(wordsIn);
  }

  const inside = (pods) => pods.map(({ name }) => [name, "net1"]);

  async function expectBlueWorks() {
    const { lab, blue } = shared;
    for (const [from, to] of [
      [0, 1],
      [0, 2],
      [3, 1],
      [2, 3],
    ])
      await moveBulk(lab, blue[from], blue[to], 1_000_000);
  }

  it("moves TCP and UDP within each of two networks that have the same addresses", async () => {
    const { lab, red, blue } = shared;
    expect((await lab.ip(blue[0].name, "link show net1"))[0].mtu).toBe(1450);
    await expectBlueWorks();
    await moveBulk(lab, red[0], red[2]);
  });

  it("floods a broadcast once to its own network, and to no other, no pod of the cluster and no host", async () => {
    const { lab, a, b, red, blue } = shared;
    const others = [...inside(red), [a.pod.name, "eth0"], [b.pod.name, "eth0"], ["a", "lo"]];
    const heard = await heardDuring([...inside([blue[1], blue[3]]), ...others], async () => {
      for (const [pod, word] of [
        [blue[0], "from-a"],
        [blue[2], "from-b"],
      ])
        await lab.send(pod.name, "net1", [
          frame(EVERYONE, saying(word, pod.addresses[0]), pod.mac),
          ...[red[1], red[3]].map(({ mac }) => frame(mac, saying("stray", pod.addresses[0]), pod.mac)),
        ]);
    });
    const own = ["from-a", "from-b", "stray", "stray", "stray", "stray"];
    expect(heard).toEqual([own, own, ...others.map(() => [])]);
    for (const [pod, node] of [
      [blue[0], a],
      [blue[2], b],
    ]) {
      const drain = await lab.listen(node.name, 2);
      const toHost = saying("host", pod.addresses[0], node.addresses[0]);
      await lab.send(
        pod.name,
        "net1",
        [EVERYONE, node.nicMac, "02:ca:11:c0:fe:02"].map((mac) => frame(mac, toHost, pod.mac)),
      );
      await lab.sendRaw("rtr", [saying("control", "192.168.0.254", node.addresses[0])]);
      expect(await drain()).toHaveLength(1);
    }
  });

  it.each([
    [0, 1],
    [2, 3],
  ])("lets pod %i send only from its own MAC and addresses", async (from, to) => {
    const { lab, blue } = shared;
    const [{ name, mac, addresses }, other] = [blue[from], blue[to]];
    const arp = (word, sender) =>
      Buffer.concat([
        Buffer.from(`${EVERYONE}${mac}0806000108000604 0002${mac}`.replace(/[: ]/g, ""), "hex"),
        Buffer.from(sender.split(".")),
        Buffer.alloc(10),
        Buffer.from(`<${word}>`),
      ]);
    const discovery = (word, type, target, options) => {
      const body = Buffer.concat([Buffer.from(`fd01${"0".repeat(27)}${target}`, "hex"), Buffer.from(`<${word}>`)]);
      return frame(
        EVERYONE,
        ip(icmp({ from: addresses[1], to: "ff02::1" }, type, 0, body), { ttl: 255, options }),
        mac,
      );
    };
    const [heard] = await heardDuring(inside([other]), () =>
      lab.send(name, "net1", [
        frame(EVERYONE, saying("honest", addresses[0]), mac),
        arp("honest-arp", addresses[0]),
        discovery("honest-advertisement", 136, from + 1),
        frame(EVERYONE, saying("mac", addresses[0]), "02:00:00:00:00:99"),
        frame(EVERYONE, saying("address", "10.1.0.99"), mac),
        frame(EVERYONE, saying("six", "fd01::99", "ff02::1"), mac),
        tagged(frame(EVERYONE, saying("tag", "10.1.0.99"), mac), [0x8100, 0]),
        arp("arp", "10.1.0.99"),
        discovery("advertisement", 136, 9),
        discovery("hidden", 136, 9, 1),
        discovery("router", 134, from + 1),
        frame("01:80:c2:00:00:00", saying("spanning-tree", addresses[0]), mac),
      ]),
    );
    expect(heard).toEqual(["honest", "honest-advertisement", "honest-arp"]);
  });

  it("takes a network's frames from no one but a peer", async () => {
    const { lab, a, b, blue } = shared;
    for (const [node, peer, pod] of [
      [a, b, blue[0]],
      [b, a, blue[2]],
    ]) {
      const wrapped = (word, from) =>
        vxlan({ from, to: node.addresses[0] }, frame(EVERYONE, saying(word, "10.1.0.9")), 56);
      const [heard] = await heardDuring(inside([pod]), async () => {
        await lab.send(
          "rtr",
          "eth0",
          [wrapped("peer", peer.addresses[0]), wrapped("stranger", "192.168.0.254")].map((each) =>
            frame(node.nicMac, each),
          ),
        );
        for (const sender of [a.pod, b.pod]) await lab.sendRaw(sender.name, [wrapped("pod", sender.addresses[0])]);
      });
      expect(heard).toEqual(["peer"]);
    }
  });

  it("bridges a network to a VLAN of the uplink", async () => {
    const { lab, a, b } = shared;
    const pods = [await joinAs(a, "front1", "front", 1), await joinAs(b, "front2", "front", 2)];
    expect((await lab.ip("front1", "link show net1"))[0].mtu).toBe(1500);
    await moveBulk(lab, ...pods);
    const onWire = await lab.capture("rtr", "eth0");
    const heard = await heardDuring(inside(pods), async () => {
      for (const { name, mac, addresses } of pods)
        await lab.send(name, "net1", [frame(EVERYONE, saying("out", addresses[0]), mac)]);
      const inward = (word) => frame(EVERYONE, saying(word, "10.1.0.9"));
      await lab.send("rtr", "eth0", [
        tagged(inward("ours"), [0x8100, 100]),
        tagged(inward("other"), [0x8100, 101]),
        inward("untagged"),
      ]);
    });
    expect(heard).toEqual([
      ["ours", "out"],
      ["ours", "out"],
    ]);
    expect(wordsIn(await onWire())).toEqual(["out", "out"]);
    await lab.sh("front1", "ip link set net1 mtu 9000");
    const giant = Buffer.concat([frame(EVERYONE, saying("giant", "10.1.0.1"), pods[0].mac), Buffer.alloc(8000)]);
    const sendGiant = () => lab.send("front1", "net1", [giant]);
    if (VPP_BINARY) expect((await a.dropsDuring(sendGiant)).too_big).toBeGreaterThan(0);
    await lab.tcp("ext", "a", a.addresses[0]);
  });

  it("routes between two networks by a pod that may be a router", async () => {
    const { lab, a, b } = shared;
    const via = (address, dst, gw) => ({ ipam: { ...staticIpam(address), routes: [{ dst, gw }] } });
    await join(b, "router", "routed", { ipam: staticIpam("10.5.0.1/24") });
    await join(b, "router", "beyond", { ifName: "net2", ipam: staticIpam("10.6.0.1/24") });
    await lab.sh("router", "sysctl -qw net.ipv4.ip_forward=1");
    const left = await join(a, "left", "routed", via("10.5.0.2/24", "10.6.0.0/24", "10.5.0.1"));
    const right = await join(a, "right", "beyond", via("10.6.0.2/24", "10.5.0.0/24", "10.6.0.1"));
    await moveBulk(lab, left, right);
    await lab.sh("router", "ip address flush dev net1; ip link set net1 address 02:00:00:00:77:01");
    await b.resyncAndWait();
    expect(await lab.ip("router", "address show net1")).toMatchObject([
      { address: "02:00:00:00:77:01", addr_info: [] },
    ]);
  });

  it.runIf(VPP_BINARY)("routes between two memifs by a second VPP", async () => {
    const { lab, a, b } = shared;
    const router = await join(a, "fast", "routed", { port: "memif", ipam: staticIpam("10.7.0.1/24") });
    await join(a, "fast", "beyond", { ifName: "net2", port: "memif" });
    const commands = [1, 2].map(
      (n) => `create memif socket id ${n} filename abstract:vpp/memif-net${n}
        create interface memif socket-id ${n} slave
        set interface ip address memif${n}/0 10.${6 + n}.0.1/24
        set interface state memif${n}/0 up\n`,
    );
    const application = await startApplication(lab, router, { commands: commands.join("") });
    const via = (own, other) => ({
      ipam: { ...staticIpam(`10.${own}.0.2/24`), routes: [{ dst: `10.${other}.0.0/24`, gw: `10.${own}.0.1` }] },
    });
    await moveBulk(lab, await join(a, "near", "routed", via(7, 8)), await join(b, "far", "beyond", via(8, 7)));
    const pinger = await lab.daemon("near", ["ping", "-i", "0.1", "-w", "20", "10.8.0.2"], "/dev/null");
    const flags = ["--filter", "icmp", "--count", "2", "--seconds", "15", "--output", "/run/lab/memif.pcap"];
    expect((await a.cli("capture", "nfv/fast:net2", ...flags)).stderr).toContain("captured 2 packets");
    await a.stop("INT", pinger);
    await application.signal("KILL");
    for (const ifName of ["net1", "net2"]) expect((await callFor(a, "DEL", "fast", "routed", { ifName })).code).toBe(0);
  });

  describe.each(["a", "b"])("the CNI verbs on node %s", { shuffle: false }, (name) => {
    const call = (command, config, network = "blue") =>
      callFor(shared[name], command, `${name}-pod`, network, { ipam: hostLocal, ...config });
    const leases = async () =>
      (await shared.lab.machine.sh(`find ${LEASES} -name '10.*' 2>/dev/null || true`)).split("\n").length - 1;

    it("add, check and delete a second interface beside the first, with IPAM and the mac and ips capabilities", async () => {
      const { lab } = shared;
      const { pod } = shared[name];
      const runtimeConfig = { mac: "02:00:00:AA:00:01", ips: ["10.2.0.77/24"] };
      const { output } = await call("ADD", { runtimeConfig });
      expect(output).toMatchObject({
        interfaces: [{ name: "net1", mac: "02:00:00:aa:00:01" }],
        ips: [{ address: "10.2.0.77/24", gateway: "10.2.0.1", interface: 0 }],
      });
      expect(await lab.sh(pod.name, "ip route")).toContain("10.3.0.0/16 via 10.2.0.1 dev net1");
      expect((await call("ADD", { runtimeConfig })).output.ips).toEqual(output.ips);
      expect(await call("CHECK", { prevResult: output })).toMatchObject({ code: 0 });
      await lab.sh(pod.name, "ip address flush dev net1");
      expect(await call("CHECK", { prevResult: output })).toMatchObject({ code: 1 });
      expect([(await call("DEL")).code, (await call("DEL")).code, await leases()]).toEqual([0, 0, 0]);
      expect(await lab.sh(pod.name, "ip link")).not.toContain("net1");
      await lab.tcp(pod.name, name, shared[name].addresses[0]);
    });

    it("collect only the interfaces of their own config", async () => {
      await call("ADD", { name: "brief", ipam: {} });
      expect(
        await call("GC", { name: "brief", cniVersion: "1.1.0", ipam: {}, "cni.dev/valid-attachments": [] }),
      ).toMatchObject({ code: 0 });
      const [blue] = (await shared[name].status()).networks;
      expect(blue.interfaces.map((each) => each.name)).toEqual(
        (name === "a" ? [1, 2] : [3, 4]).map((n) => `nfv/blue${n}:net1`),
      );
    });

    it.each([
      ["an unknown network", {}, "green", 'no "green"'],
      ["another namespace", { namespace: "shop" }, "red", "not open to the namespace shop"],
      ["a missing IPAM plugin", { ipam: { type: "whereabouts" } }, "blue", "whereabouts is in no folder"],
      ["a path for an IPAM plugin", { ipam: { type: "../../bin/sh" } }, "blue", "name of an IPAM plugin"],
      ["an IPAM plugin that fails", { ipam: { ...hostLocal, subnet: "x" } }, "blue", "invalid CIDR"],
      ["a group's MAC", { runtimeConfig: { mac: "01:00:5e:00:00:01" } }, "blue", "unicast MAC"],
      ["a memif for an untrusted namespace", { port: "memif", namespace: "shop" }, "blue", "memif.namespaces"],
      [
        "an address that is taken",
        { ipam: staticIpam("10.1.0.1/24", "10.1.0.3/24") },
        "blue",
        "already used by nfv/blue",
      ],
      ["a name that is taken", { ifName: "eth0" }, "blue", "already"],
      [
        "a route that Linux refuses",
        { ipam: { ...hostLocal, routes: [{ dst: "10.3.0.0/16", gw: "224.0.0.1" }] } },
        "blue",
        "route",
      ],
    ])("refuse %s, and keep nothing", async (_, config, network, words) => {
      expect(await call("ADD", config, network)).toMatchObject({
        code: 1,
        output: { msg: expect.stringContaining(words) },
      });
      expect([await leases(), await shared.lab.sh(`${name}-pod`, "ip link")]).toEqual([
        0,
        expect.not.stringContaining("net1"),
      ]);
    });
  });

  it("is known to status, verify and capture, and keeps a network that has pods through a reload", async () => {
    const { lab, a, b, blue } = shared;
    for (const [node, pod] of [
      [a, blue[0]],
      [b, blue[2]],
    ]) {
      expect((await node.cli("status", "networks")).stdout).toMatch(`${pod.mac}  ${pod.addresses[0]}/24`);
      expect((await node.cli("verify")).stdout).not.toContain("DIFFERENT");
      const pid = await lab.daemon(blue[1].name, ["ping", "-i", "0.1", "-w", "20", pod.addresses[0]], "/dev/null");
      const captured = await node.cli(
        "capture",
        `nfv/${pod.name}:net1`,
        "--count",
        "2",
        "--seconds",
        "10",
        "--output",
        "/run/lab/net.pcap",
      );
      await node.stop("INT", pid);
      expect(captured.stderr).toContain("captured 2 packets");
      expect(await node.reload({ networks: NETWORKS.slice(1) })).toMatch(/kept.*the network blue still has pods/);
      const moved = [{ name: "blue", vni: 99 }, ...NETWORKS.slice(1)];
      expect(await node.reload({ networks: moved })).toMatch(/kept.*cannot move to another segment/);
      await node.configure({ ...node.config, networks: NETWORKS });
    }
  });

  it("keeps a connection through restarts of the agents and of VPP, and the interfaces through a change of dataplane", async () => {
    const { lab, a, b, blue } = shared;
    const connection = await lab.connect(blue[0].name, blue[2].name, blue[2].addresses[0], { timeout: 30 });
    for (const node of [a, b]) {
      await node.stop("KILL");
      await connection.exchange();
      await node.start();
    }
    for (const pid of await a.vppPids()) await a.signal("KILL", pid);
    await connection.exchange();
    const moved = [blue[1], blue[3]];
    for (const [place, node] of [a, b].entries()) expect((await node.cni("ADD", moved[place].name)).code).toBe(0);
    // Multus moves the default route for a pod that asks for that. The chained plugins tuning and sbr do the rest.
    for (const { name } of moved)
      await lab.sh(
        name,
        `ip route replace default via 10.1.0.254 dev net1
        ip link set net1 mtu 1400 allmulticast on txqueuelen 77
        sysctl -qw net.ipv4.conf.net1.arp_ignore=0 net.ipv6.neigh.net1.mcast_solicit=5 net.ipv4.conf.eth0.log_martians=1
        ip neighbour add 10.1.0.254 lladdr 02:00:00:00:00:fe dev net1
        ip route add 10.1.0.0/24 dev net1 table 100
        ip route add default via 10.1.0.253 dev net1 table 100
        ip route add 198.51.100.0/24 dev eth0 mtu 1300`,
      );
    const settingsOf = ({ name }) =>
      lab.sh(
        name,
        `{ ip -4 route show table all; ip neighbour show nud permanent; ip -oneline link show net1 | grep -o 'ALLMULTI\\|mtu [0-9]*\\|qlen [0-9]*'
        sysctl net.ipv4.conf.net1.arp_ignore net.ipv6.neigh.net1.mcast_solicit net.ipv4.conf.eth0.log_martians; } | sort`,
      );
    const before = await Promise.all(moved.map(settingsOf));
    for (const [node, dataplane] of VPP_BINARY
      ? [
          [a, "ebpf"],
          [b, "vpp"],
        ]
      : []) {
      await node.stop();
      await node.configure({ ...node.config, dataplane });
      await node.start();
    }
    expect(await Promise.all(moved.map(settingsOf))).toEqual(before);
    for (const { name } of moved) await lab.sh(name, "ip link set net1 mtu 1450");
    await expectBlueWorks();
    for (const node of [a, b]) expect(await node.log()).not.toContain("has lost a setting");
  });

  it("leaves the NICs as they were at release", async () => {
    for (const node of [shared.a, shared.b]) {
      expect(await node.cli("release")).toMatchObject({ code: 0 });
      expect(await node.sh("ip -d link")).not.toMatch(/twnet|promiscuity [1-9]/);
    }
  });
});

describeWithVpp("a further network under WireGuard", () => encryptedNetworkSuite(namespaces, ["vpp", "vpp"]));
