/** The shortcut by which an eBPF node wraps and unwraps packets itself. Linux's own VXLAN device is the oracle. */
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster, derivedMac } from "../rig/kernel-node.js";
import { frame, ip, udp, vxlan } from "../rig/packets.js";

const PORT = 8080;
const OUTER = { tos: 15, ttl: 22, sourcePort: 34, checksum: 40 };

describe("the shortcut", () => {
  // Nothing here finishes a checksum for us or takes one on trust.
  const shared = sharedLab(
    namespaces,
    { nodes: ["a", "b", "c"], wire: "physical", periodicPass: false },
    async (lab) => {
      const [a, b, c] = await cluster(lab, ["ebpf", "ebpf", "kernel"]);
      for (const { name, pod } of [a, b, c]) {
        await lab.sh(name, "ethtool -K eth0 rx off >/dev/null");
        await lab.backend(pod.name, PORT);
      }
      for (const { pod } of [b, c])
        for (const address of pod.addresses) await lab.until(() => lab.pings(a.pod.name, address));
      return { a, b, c };
    },
  );

  /** Gives the numbers of packets that passed node a's VXLAN device during a few small exchanges with the peer. */
  async function throughDevice(peer, family = 0) {
    const { lab, a } = shared;
    const count = async () => (await a.ip("-s link show vxlan.calico"))[0].stats64;
    const flow = await lab.dial(a.pod.name, peer.pod.addresses[family], PORT, { udp: true });
    await flow.chat();
    const before = await count();
    for (const size of [200, 201, 900]) expect(await flow.chat(size)).toMatchObject({ intact: true });
    const after = await count();
    await flow.close();
    return { sent: after.tx.packets - before.tx.packets, received: after.rx.packets - before.rx.packets };
  }

  const expectOn = () =>
    shared.lab.eventually(async () => expect(await throughDevice(shared.c)).toEqual({ sent: 0, received: 0 }));

  it("carries them past the device, to Linux and to its own kind, in both families", async () => {
    const { lab, a, b, c } = shared;
    const errors = () => Promise.all([a, b, c].map((node) => node.sh("nstat -as '*CsumErrors' IpInHdrErrors")));
    const before = await errors();
    for (const peer of [b, c]) {
      for (const family of [0, 1]) {
        expect(await throughDevice(peer, family)).toEqual({ sent: 0, received: 0 });
        for (const size of [300, 2_000_000])
          expect(await lab.visit(a.pod.name, peer.pod.addresses[family], PORT, { size })).toMatchObject({
            intact: true,
          });
      }
    }
    expect(await errors()).toEqual(before);
  });

  it("gives a flow's small packets the outer headers that the device gives its large ones", async () => {
    const { lab, a, c } = shared;
    const flow = await lab.dial(a.pod.name, c.pod.addresses[0], PORT, { udp: true });
    const seen = await lab.capture("c", "eth0");
    for (const size of [200, 1400]) await flow.chat(size);
    const [small, large] = (await seen()).filter(
      (each) => each.length > 200 && each.readUInt16BE(36) === 4789 && each[29] === 1,
    );
    const fields = (bytes) => [
      bytes[OUTER.tos],
      bytes[OUTER.ttl],
      bytes.readUInt16BE(OUTER.sourcePort),
      bytes.subarray(42, 64),
    ];
    expect(large.length - small.length).toBe(1200);
    expect(fields(small)).toEqual(fields(large));
    expect(small.readUInt16BE(OUTER.checksum)).not.toBe(0);
  });

  it.each([0, 1])("sends bulk TCP past the device, in segments that fit the wire, in family %i", async (family) => {
    const { lab, a, c } = shared;
    const sent = async () => (await a.ip("-s link show vxlan.calico"))[0].stats64.tx.packets;
    const [before, seen] = [await sent(), await lab.capture("c", "eth0")];
    expect(await lab.visit(a.pod.name, c.pod.addresses[family], PORT, { size: 100_000 })).toMatchObject({
      intact: true,
    });
    const frames = (await seen()).filter((each) => each.readUInt16BE(36) === 4789 && each[29] === 1);
    const distinct = (at) => new Set(frames.map((each) => each.readUInt16BE(at)));
    expect(await sent()).toBe(before);
    expect(Math.max(...frames.map(({ length }) => length))).toBe(1514);
    expect(distinct(OUTER.sourcePort).size).toBe(1);
    expect([...distinct(OUTER.checksum)]).toEqual([0]);
  });

  it("delivers TCP that the uplink has merged, from Linux and from its own kind", async () => {
    const { lab, a, b, c } = shared;
    const received = async () => JSON.parse(await lab.sh(a.pod.name, "ip -j -s link show eth0"))[0].stats64.rx.packets;
    await a.sh("ethtool -K eth0 rx on gro on >/dev/null");
    try {
      for (const { pod } of [b, c])
        for (const address of a.pod.addresses) {
          const before = await received();
          expect(await lab.visit(pod.name, address, PORT, { size: 4_000_000 })).toMatchObject({ intact: true });
          expect((await received()) - before).toBeLessThan(4_000_000 / 1450);
        }
    } finally {
      await a.sh("ethtool -K eth0 rx off gro off >/dev/null");
    }
  });

  it("delivers no packet whose outer checksum is wrong", async () => {
    const { lab, a, c } = shared;
    const arrived = await lab.listen(a.pod.name, 7000);
    const inner = (port) =>
      frame(
        derivedMac("a"),
        ip(udp({ from: c.pod.addresses[0], to: a.pod.addresses[0] }, port, 7000, Buffer.alloc(20))),
      );
    const [bad, good] = [1, 2].map((port) =>
      frame(a.nicMac, vxlan({ from: c.addresses[0], to: a.addresses[0] }, inner(port))),
    );
    bad.writeUInt16BE(bad.readUInt16BE(OUTER.checksum) ^ 0x0101, OUTER.checksum);
    await lab.send("c", "eth0", [bad, good]);
    expect(await arrived()).toMatchObject([{ port: 2 }]);
  });

  it.each([
    ["an IPsec policy", "ip xfrm policy add dst 198.51.100.1 dir out action block", "ip xfrm policy flush"],
    ["a firewall", "iptables-nft -A INPUT -p tcp --dport 9 -j DROP", "iptables-nft -F INPUT"],
    ["a legacy firewall", "iptables-legacy -A OUTPUT -p tcp --dport 9 -j DROP", "iptables-legacy -F OUTPUT"],
    ["a rule ahead of routing", "iptables-nft -t raw -A PREROUTING -p tcp --dport 9 -j DROP", "iptables-nft -t raw -F"],
    [
      "a legacy rule behind routing",
      "iptables-legacy -t mangle -A POSTROUTING -p tcp --dport 9 -j DROP",
      "iptables-legacy -t mangle -F",
    ],
  ])("is off while the host has %s", async (_name, add, remove) => {
    const { lab, a, c } = shared;
    await a.sh(add);
    await lab.eventually(async () => expect(await throughDevice(c)).toEqual({ sent: 3, received: 3 }));
    await a.sh(remove);
    await expectOn();
  });

  it.each(["KILL", "STOP"])(
    "carries nothing past an IPsec policy that comes after SIG%s to the agent",
    async (signal) => {
      const { lab, a, c } = shared;
      await a.signal(signal);
      await lab.eventually(async () => expect(await throughDevice(c)).toEqual({ sent: 3, received: 3 }));
      await a.sh(`ip xfrm policy add dst ${c.addresses[0]} dir out action block`);
      const delivered = await lab.delivers(a.pod.name, c.pod.name, c.pod.addresses[0]);
      await a.sh("ip xfrm policy flush");
      await a.stop("KILL");
      await a.start();
      expect(delivered).toBe(false);
      await expectOn();
    },
  );

  it("stays on beside the kubelet's rules, and can be turned off", async () => {
    const { a, c } = shared;
    await a.sh(
      "iptables-nft -N KUBE-FIREWALL; for chain in INPUT OUTPUT; do iptables-nft -I $chain -j KUBE-FIREWALL; done",
    );
    await expectOn();
    expect(await a.reload({ overlay: { shortcut: false } })).toContain("reloaded");
    expect(await throughDevice(c)).toEqual({ sent: 3, received: 3 });
    await a.reload({ overlay: {} });
  });
});
