/** What the native build does to packets' bytes, against packets that are built from the RFCs. */
import { describe, expect, it, onTestFinished } from "vitest";
import { ownerOf, SHORTAGES } from "../../src/flow/records.ts";
import { BpfTestCore, NativeCore, NODE, OUTSIDE, PODS, VIP, WAY } from "../rig/core.js";
import { fragments, icmp, ip, payloadOf, sctp, TCP, tcp, udp } from "../rig/packets.js";
import { Random } from "../rig/random.js";

describe.each([
  ["IPv4", 0],
  ["IPv6", 1],
])("in %s", (name, family) => {
  const [pod, other] = PODS.map((addresses) => addresses[family]);
  const ends = { from: pod, to: other };

  it("puts a datagram together from any order of its pieces, and cuts it up again", async () => {
    const [core, random] = [await NativeCore.start(), new Random(name)];
    for (let id = 1; id <= 60; id++) {
      const whole = udp(ends, 1, 2, payloadOf(1500 + random.below(63_000), id));
      const pieces = random.shuffled(fragments(whole, 1280 + random.below(200), { id }));
      const results = [pieces[0], ...pieces].map((piece) => core.reassemble(WAY.pod(0), piece));
      expect(results.slice(0, -1).filter(Boolean)).toEqual(["fragment_duplicate"]);
      expect(results.at(-1).equals(ip(whole, { id }))).toBe(true);
      expect(Buffer.concat(core.cut(results.at(-1), 1400)).equals(Buffer.concat(fragments(whole, 1400, { id })))).toBe(
        true,
      );
    }
  });

  it("gives a datagram up when its pieces overlap, and forgets one after its time", async () => {
    const [core, whole] = [await NativeCore.start(), udp(ends, 1, 2, payloadOf(100))];
    const piece = (id, ...range) => core.reassemble(WAY.pod(0), ip(whole, { id, piece: range }));
    expect([piece(1, 32, 64), piece(1, 56, 108), piece(1, 0, 32)]).toEqual([
      undefined,
      "fragment_overlap",
      "fragment_overlap",
    ]);
    for (const id of [2, 3]) piece(id, 0, 64);
    core.now += 30;
    expect(piece(2, 64, 108)).toEqual(ip(whole, { id: 2 }));
    core.now += 1;
    expect(piece(3, 64, 108)).toBeUndefined();
  });

  it("keeps one pod's pieces while another floods it with stray ones", async () => {
    const core = await NativeCore.start();
    const [wanted, stray] = [udp({ from: other, to: pod }, 1, 2, payloadOf(2000)), udp(ends, 1, 2, payloadOf(60_000))];
    const send = (id, position) => core.reassemble(WAY.pod(1), fragments(wanted, 1280, { id })[position]);
    send(1, 0);
    for (let id = 0; id < 2000; id++) core.reassemble(WAY.pod(0), ip(stray, { id, piece: [59_000, 59_008] }));
    expect([send(2, 1), send(2, 0), send(1, 1)]).toEqual([undefined, ip(wanted, { id: 2 }), ip(wanted, { id: 1 })]);
    const wasShort = async (slot) =>
      (await core.account(ownerOf({ slot }))).shortages[SHORTAGES.indexOf("fragments")] > 0;
    expect([await wasShort(1), await wasShort(2)]).toEqual([true, false]);
  });

  it.each([1, 1399, 1400, 1401, 60_001])("cuts %d bytes of TCP into the segments that a NIC would", async (size) => {
    const [core, payload] = [await NativeCore.start(), payloadOf(size)];
    const count = Math.ceil(size / 1400);
    const expected = Array.from({ length: count }, (_, n) => {
      const flags = TCP.ACK | (n === count - 1 ? TCP.FIN | TCP.PSH : 0);
      const part = payload.subarray(1400 * n, 1400 * (n + 1));
      return ip(tcp(ends, 1, 2, flags, part, { sequence: 1 + 1400 * n }), { id: 1 + n }).toString("hex");
    });
    const segments = core.cut(ip(tcp(ends, 1, 2, TCP.ACK | TCP.FIN | TCP.PSH, payload)), 1400);
    expect(segments.map((each) => each.toString("hex"))).toEqual(expected);
  });

  describe("joining segments", () => {
    const payload = payloadOf(3500);
    const part = (n, { flags = TCP.ACK, port = 1, skip = 0, size = 1000, ...settings } = {}) => {
      const bytes = payload.subarray(1000 * n, 1000 * n + size);
      return ip(tcp(ends, port, 2, flags, bytes, { sequence: 1 + 1000 * n + skip }), {
        df: true,
        id: 1 + n,
        ...settings,
      });
    };
    const corrupted = (packet) => packet.fill(packet.at(-1) ^ 1, packet.length - 1);

    it("makes one that is cut into the same segments again", async () => {
      const [core, parts] = [
        await NativeCore.start(),
        [part(0), part(1), part(2), part(3, { flags: TCP.ACK | TCP.PSH })],
      ];
      const [joined, ...rest] = core.join(parts);
      expect([core.cut(joined, 1000), rest]).toEqual([parts, []]);
    });

    it.each([
      ["a wrong checksum", [part(0), corrupted(part(1))]],
      ["a wrong checksum in the first", [corrupted(part(0)), part(1)]],
      ["a gap", [part(0), part(1, { skip: 1 })]],
      ["another flow", [part(0), part(1, { port: 3 })]],
      ["another TTL", [part(0), part(1, { ttl: 9 })]],
      ["a FIN", [part(0), part(1, { flags: TCP.ACK | TCP.FIN })]],
      ["a push before it", [part(0, { flags: TCP.ACK | TCP.PSH }), part(1)]],
      ["a larger payload", [part(0), part(1, { size: 1001 })]],
    ])("leaves one with %s alone", async (_, parts) => {
      expect((await NativeCore.start()).join(parts)).toEqual(parts);
    });
  });

  it("translates SCTP with the right CRC, in both builds", async () => {
    const cores = [await NativeCore.start(), await BpfTestCore.start()];
    onTestFinished(() => cores[1].object.close());
    for (const core of cores) {
      await core.setFrontend({ address: VIP[family], port: 80, protocol: 132 }, [{ address: other, port: 8080 }]);
      for (const [tag, size] of [0, 4, 100, 1399, 3000].entries()) {
        const packet = (from, port, to, toPort) => ip(sctp({ from, to }, port, toPort, tag, payloadOf(size)));
        expect(core.decide(WAY.pod(0), packet(pod, 5000, VIP[family], 80)).bytes).toEqual(
          packet(pod, 5000, other, 8080),
        );
        if (tag)
          expect(core.decide(WAY.pod(1), packet(other, 8080, pod, 5000)).bytes).toEqual(
            packet(VIP[family], 80, pod, 5000),
          );
      }
    }
  });

  it("leaves SCTP's CRC at 0 for the NIC, and updates it in a first fragment, in the BPF build", async () => {
    const core = await BpfTestCore.start();
    onTestFinished(() => core.object.close());
    await core.setFrontend({ address: VIP[family], port: 80, protocol: 132 }, [{ address: other, port: 8080 }]);
    const chunk = (size) =>
      Buffer.concat([Buffer.of(0, 0, size >> 8, size & 0xff), payloadOf(4 * Math.ceil(size / 4) - 4)]);
    const chunks = Buffer.concat([chunk(28), chunk(3001)]);
    const [request, translated] = [
      sctp({ from: pod, to: VIP[family] }, 5000, 80, 0, chunks),
      sctp(ends, 5000, 8080, 0, chunks),
    ];
    const firstPiece = (packet) => fragments(packet, 1280, { id: 1 })[0];
    expect(core.decide(WAY.pod(0), firstPiece(request)).bytes).toEqual(firstPiece(translated));
    for (const { segment } of [request, translated]) segment.writeUInt32LE(0, 8);
    expect(core.decide(WAY.pod(0), ip(request)).bytes).toEqual(ip(translated));
  });

  it("masquerades two pods' echoes with one id, and a protocol without ports", async () => {
    const [core, node, outside] = [await NativeCore.start(), NODE[family], OUTSIDE[family]];
    await core.masquerade();
    const echo = (from, to, isReply, id) =>
      ip(
        icmp(
          { from, to },
          [
            [8, 0],
            [128, 129],
          ][family][Number(isReply)],
          0,
          payloadOf(9),
          id * 65536 + 1,
        ),
      );
    const ids = [pod, other].map((from, number) => {
      const { to, bytes } = core.decide(WAY.pod(number), echo(from, outside, false, 77));
      expect(bytes).toEqual(echo(node, outside, false, to.source_port));
      return to.source_port;
    });
    expect(ids.map((id) => core.decide(WAY.uplink, echo(outside, node, true, id)).bytes)).toEqual(
      [pod, other].map((to) => echo(outside, to, true, 77)),
    );
    const gre = (from, to) => ip({ from, to, protocol: 47, segment: payloadOf(20) });
    expect(core.decide(WAY.pod(0), gre(pod, outside)).bytes).toEqual(gre(node, outside));
    expect(core.decide(WAY.pod(1), gre(other, outside)).reason).toBe("no_source_port");
    expect(core.decide(WAY.uplink, gre(outside, node)).bytes).toEqual(gre(outside, pod));
  });
});
