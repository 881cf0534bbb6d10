import { describe, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { cluster, derivedMac } from "../rig/kernel-node.js";
import { giveKey, keyFileOf } from "../rig/keys.js";
import { Lab } from "../rig/lab.js";
import { frame, ip, udp, vxlan } from "../rig/packets.js";
import { carriagesDuring, moveEverything, RANGES, visitThrough, WEB_ON_B } from "../rig/paths.js";
import { describeInOrder } from "../rig/requirements.js";

/** Nodes a and b encrypt, and are of the given kinds. Node c is plain Linux, and has no key. */
export function wireguardSuite(boot, kinds, { bulk = 5_000_000, underlay = 0 } = {}) {
  const mtu = underlay ? 1420 : 1440;
  const shared = sharedLab(boot, { nodes: ["a", "b", "c"] }, async (lab) => {
    await lab.forgetPodRoutes();
    for (const node of [lab.a, lab.b]) await giveKey(node);
    const own = (node) => ({ wireguard: { enabled: true, strict: false, privateKeyFile: keyFileOf(node) } });
    await cluster(lab, [...kinds, "kernel"], { underlay, own, cluster: RANGES, services: [WEB_ON_B] });
    await lab.backend("b-pod", 8080);
    await connected(lab);
    return {};
  });

  /** A handshake that was lost is tried again after five seconds. */
  const connected = (lab) =>
    lab.until(
      async () => (await lab.pings("a-pod", lab.b.pod.addresses[0])) && lab.pings("b-pod", lab.a.pod.addresses[0]),
      40,
    );

  describeInOrder("WireGuard", () => {
    it("moves TCP and UDP at the tunnel's MTU", async () => {
      const { lab } = shared;
      expect((await lab.ip("a-pod", "link show eth0"))[0].mtu).toBe(mtu);
      await moveEverything(lab, lab.a, lab.b, { bulk, mtu });
    });

    it("puts nothing of the pods' on the wire in the clear, and serves cluster IPs and NodePorts", async () => {
      const { lab } = shared;
      const seen = await carriagesDuring(
        lab,
        [lab.a, lab.b],
        async () => {
          await moveEverything(lab, lab.a, lab.b, { bulk: 10_000, mtu });
          await visitThrough(lab, lab.a);
        },
        lab.c,
      );
      expect(seen).toEqual(["wireguard"]);
    });

    it("takes one off the TTL at each node", async () => {
      const { lab } = shared;
      for (const [{ pod: source }, { pod: sink }] of [
        [lab.a, lab.b],
        [lab.b, lab.a],
      ])
        for (const address of sink.addresses)
          expect(await lab.datagrams(source.name, sink.name, address, [100], { ttl: 9 })).toMatchObject([{ ttl: 7 }]);
    });

    it("tells a sender the path's MTU", async () => {
      const { lab } = shared;
      await lab.sh("a-pod", "ip link set eth0 mtu 1500");
      // A veth takes no more than its far end's MTU, so that is raised too.
      if ((await lab.a.status()).vpp?.ports === "veth")
        await lab.machine.sh(`nsenter --net=${lab.a.runDir}/netns ip link set tun1 mtu 1500`);
      for (const address of lab.b.pod.addresses)
        expect(await lab.provoke("a-pod", address, { size: 1440 }), address).toMatchObject({ mtu });
      await lab.sh("a-pod", `ip link set eth0 mtu ${mtu}`);
    });

    describe.each([
      ["a", "b"],
      ["b", "a"],
    ])("on node %s", (name, peerName) => {
      it("drops clear packets that claim to be from the pods of a peer with a key", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const received = await lab.listen(node.pod.name, 7000);
        const packetsFrom = ({ pod }) =>
          pod.addresses.map((source, family) =>
            ip(udp({ from: source, to: node.pod.addresses[family] }, 5, 7000, Buffer.from("x"))),
          );
        const tunnelled = (packet, via) =>
          vxlan(
            { from: via.addresses[underlay], to: node.addresses[underlay] },
            frame(derivedMac(name), packet, derivedMac(via.name)),
          );
        const send = (packets) =>
          lab.send(
            "rtr",
            "eth0",
            packets.map((packet) => frame(node.nicMac, packet)),
          );
        await send(packetsFrom(peer).flatMap((packet) => [packet, tunnelled(packet, peer), tunnelled(packet, lab.c)]));
        expect(await received()).toEqual([]);
        const genuine = await lab.listen(node.pod.name, 7001);
        await send(
          lab.c.pod.addresses.map((source, family) =>
            tunnelled(ip(udp({ from: source, to: node.pod.addresses[family] }, 5, 7001, Buffer.from("x"))), lab.c),
          ),
        );
        expect(await genuine()).toHaveLength(2);
      });

      it("refuses a peer without a key, unless it is told not to be strict, and then warns", async () => {
        const { lab } = shared;
        const node = lab[name];
        const reaches = async () => [
          await lab.delivers(node.pod.name, "c-pod", lab.c.pod.addresses[0]),
          await lab.delivers("c-pod", node.pod.name, node.pod.addresses[1]),
        ];
        expect(await reaches()).toEqual([true, true]);
        expect(await node.status()).toMatchObject({
          problems: [],
          warnings: expect.arrayContaining([expect.stringContaining("peer c has no WireGuard key")]),
        });
        const { wireguard } = node.config;
        await node.reload({ wireguard: { ...wireguard, strict: undefined } });
        await node.resyncAndWait();
        expect(await reaches()).toEqual([false, false]);
        expect((await node.status()).problems.join()).toContain("peer c is cut off");
        await node.reload({ wireguard });
        await node.resyncAndWait();
        expect(await reaches()).toEqual([true, true]);
      });

      it("takes from WireGuard only the addresses of the peer that sent it", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const received = await lab.listen(node.pod.name, 7000);
        // The peer's host can hand its dataplane any source that is no pod's.
        const sources = [peer.addresses[0], lab.c.addresses[0], Lab.EXT[0]];
        const packets = sources.map((from, position) =>
          ip(udp({ from, to: node.pod.addresses[0] }, position + 1, 7000, Buffer.from("x"))),
        );
        await lab.sendRaw(peer.name, packets);
        const arrived = await received();
        expect(arrived.map(({ port }) => port)).toContain(1);
        // A VPP node gives a stranger's packet its own tunnel address, and another port.
        expect(arrived.filter(({ port }) => [2, 3].includes(port))).toEqual([]);
      });

      it("quotes no packet in the clear when its TTL runs out at the peer", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const seen = await lab.capture("wire", `to-${peerName}`);
        for (const address of peer.pod.addresses)
          for (const [source, ttl] of [
            [node.name, 1],
            [node.pod.name, 2],
          ])
            expect(await lab.provoke(source, address, { ttl }), `${source} to ${address}`).toMatchObject({
              error: "EHOSTUNREACH",
            });
        const quotesPod = (each) => ["0af4", "fd100244"].some((start) => each.toString("hex", 42, 102).includes(start));
        const isIcmp = (each) => (each.readUInt16BE(12) === 0x0800 ? each[23] === 1 : each[20] === 58);
        expect((await seen()).filter((each) => isIcmp(each) && quotesPod(each))).toEqual([]);
      });

      it("sends nothing in the clear by a routing daemon's route, also while it is stopped", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const routes = (verb) =>
          node.sh(
            peer.pod.addresses
              .map((address, family) => `ip route ${verb} ${address} via ${Lab.RTR[family]} proto bird`)
              .join("\n"),
          );
        await routes("add");
        await node.cli("resync");
        const seen = await carriagesDuring(
          lab,
          [node],
          async () => {
            await moveEverything(lab, node, peer, { bulk: 10_000, mtu });
            await node.stop("TERM");
            for (const address of peer.pod.addresses) await lab.provoke(node.name, address).catch(() => {});
          },
          lab.c,
        );
        await node.start();
        await routes("delete");
        await connected(lab);
        expect(seen).toEqual(["wireguard"]);
      });

      it("sends nothing in the clear to the pods of a node that has been deleted", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const { nodes, wireguard, cluster: ranges } = node.config;
        // Without ranges of its own, the cluster's are those of its nodes.
        for (const cluster of [ranges, { serviceCidrs: ranges.serviceCidrs }]) {
          await node.reload({ nodes, cluster, wireguard: { ...wireguard, strict: undefined } });
          await connected(lab);
          const seen = await carriagesDuring(lab, [node], async () => {
            await lab.tcp(node.pod.name, peer.pod.name, peer.pod.addresses[0], 1000);
            await node.reload({ nodes: nodes.filter((each) => each.name !== peerName) });
            await node.cli("resync");
            for (const source of [node.name, node.pod.name])
              for (const address of peer.pod.addresses) await lab.provoke(source, address).catch(() => {});
          });
          expect(seen).toEqual(["wireguard"]);
        }
        await node.reload({ nodes, wireguard, cluster: ranges });
        await connected(lab);
      });

      it("sends nothing in the clear while its agent or its VPP restarts", async () => {
        const { lab } = shared;
        const [node, peer] = [lab[name], lab[peerName]];
        const seen = await carriagesDuring(
          lab,
          [node, peer],
          async () => {
            const streams = [
              await lab.stream(node.pod.name, peer.pod.name, peer.pod.addresses[0], 100),
              await lab.stream(peer.pod.name, node.pod.name, node.pod.addresses[1], 100),
              await lab.stream(node.name, peer.pod.name, peer.pod.addresses[1], 100),
            ];
            // After TERM, a VPP node's NIC is back with Linux for a while.
            for (const signal of ["KILL", "TERM"]) {
              await node.stop(signal);
              await node.start();
            }
            const [vpp] = await node.vppPids();
            if (vpp) {
              await node.signal("KILL", vpp);
              await node.ready((status) => status.vpp.pid !== vpp);
            }
            await connected(lab);
            for (const stop of streams) await stop();
          },
          lab.c,
        );
        expect(seen).toEqual(["wireguard"]);
      });

      it("takes a new key, and shows the private one nowhere", async () => {
        const { lab } = shared;
        const node = lab[name];
        const old = node.privateKey;
        await giveKey(node);
        const nodes = node.config.nodes.map((each) => ({ ...each, publicKey: lab[each.name].publicKey }));
        for (const each of [lab.a, lab.b]) await each.reload({ nodes });
        await connected(lab);
        await lab.tcp("a-pod", "b-pod", lab.b.pod.addresses[1], 100_000);
        expect(await node.status()).toMatchObject({ problems: [], wireguard: { publicKey: node.publicKey } });
        expect(await node.json("plan")).toMatchObject({ steps: [] });
        const outputs = [await node.log(), (await node.get("/metrics")).body];
        for (const command of ["status", "verify"]) outputs.push(JSON.stringify(await node.cli(command)));
        for (const key of [old, node.privateKey])
          for (const form of [key, Buffer.from(key, "base64").toString("hex")])
            expect(outputs.join()).not.toContain(form);
      });
    });

    it("leaves no route of its own after a release", async () => {
      const { a } = shared.lab;
      expect(await a.cli("release")).toMatchObject({ code: 0 });
      expect(await a.sh("ip route show table all proto 119")).toBe("");
    });
  });
}
