import { describe, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";

/** Traffic between nodes of the given kinds: every ordered pair, pod and host at each end, in both families. */
export function overlaySuite(boot, kinds, { bulk = 100_000_000, wire = "veth", underlay = 0 } = {}) {
  const names = kinds.map((_, position) => String.fromCharCode(97 + position));
  const mtu = underlay ? 1430 : 1450;
  const shared = sharedLab(boot, { nodes: names, wire }, async (lab) => ({
    nodes: await cluster(lab, kinds, { underlay }),
  }));
  const pairs = kinds
    .flatMap((from, i) => kinds.map((to, j) => ({ from, to, i, j })))
    .filter(({ i, j, from, to }) => i < j && (from !== "kernel" || to !== "kernel"));

  describe.each(pairs)("between $from (node $i) and $to (node $j)", ({ i, j }) => {
    const flows = function* () {
      const [one, other] = [shared.nodes[i], shared.nodes[j]];
      for (const family of [0, 1])
        for (const a of [one.pod, one]) for (const b of [other.pod, other]) yield [a, b, family];
    };

    it("moves bulk TCP both ways", async () => {
      for (const [a, b, family] of flows()) await shared.lab.tcp(a.name, b.name, b.addresses[family], bulk / 2);
    });

    it("moves TCP where Linux drops the forwarded packets that it cannot track, as kube-proxy has it do", async () => {
      const strict = [shared.nodes[i], shared.nodes[j]].filter(({ kind }) => kind === "ebpf");
      const chain = "chain forward { type filter hook forward priority 0; ct state invalid drop; }";
      for (const node of strict) await node.sh(`nft 'table inet strict { ${chain}; }'`);
      try {
        for (const [a, b, family] of flows()) {
          await shared.lab.tcp(a.name, b.name, b.addresses[family], 100_000);
          await shared.lab.tcp(b.name, a.name, a.addresses[family], 100_000);
        }
      } finally {
        for (const node of strict) await node.sh("nft delete table inet strict");
      }
    });

    it("delivers UDP, at the full MTU and in fragments", async () => {
      for (const [a, b, family] of flows()) {
        const full = mtu - (family ? 48 : 28);
        for (const [source, sink] of [
          [a, b],
          [b, a],
        ]) {
          const what = `${source.name} to ${sink.addresses[family]}`;
          const arrived = await shared.lab.datagrams(source.name, sink.name, sink.addresses[family], [1, full, 4000]);
          expect(
            arrived.map((each) => each?.intact),
            what,
          ).toEqual([true, true, true]);
        }
        if (a.name.endsWith("pod"))
          expect(
            await shared.lab.pings(a.name, b.addresses[family], `-M do -s ${full}`),
            `${a.name} to ${b.name}`,
          ).toBe(true);
      }
    });

    it("answers a host's datagram from the pod's own address", async () => {
      for (const [a, b, family] of flows()) {
        for (const [source, sink] of [
          [a, b],
          [b, a],
        ].filter(([, { name }]) => name.endsWith("pod"))) {
          // VPP drops the packet that makes it ask for a neighbour.
          await shared.lab.pings(sink.name, source.addresses[family]);
          const { there, back } = await shared.lab.converse(source.name, sink.name, sink.addresses[family], 0, {
            translated: true,
          });
          expect([await there(), await back()], `${source.name} to ${sink.addresses[family]}`).toEqual([true, true]);
        }
      }
    });

    it("takes one off the TTL at each node, and shows VNI 4096 on the wire", async () => {
      const [one, other] = [shared.nodes[i], shared.nodes[j]];
      for (const [source, sink] of [
        [one, other],
        [other, one],
      ]) {
        const frames = await shared.lab.capture("wire", `to-${source.name}`);
        for (const address of sink.pod.addresses) {
          expect(await shared.lab.datagrams(source.pod.name, sink.pod.name, address, [100], { ttl: 9 })).toMatchObject([
            { intact: true, ttl: 7 },
          ]);
        }
        const udp = underlay ? 54 : 34;
        const tunnelled = (await frames()).filter(
          (frame) => frame.length > udp + 16 && frame.readUInt16BE(udp + 2) === 4789,
        );
        expect(new Set(tunnelled.map((frame) => frame.readUIntBE(udp + 12, 3)))).toEqual(new Set([4096]));
      }
    });
  });

  it("has nothing left to do on any node", async () => {
    for (const node of shared.nodes)
      if (node.kind !== "kernel") expect(await node.json("plan")).toMatchObject({ steps: [] });
  });
  return shared;
}
