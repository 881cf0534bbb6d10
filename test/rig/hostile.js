/** Seeded streams of malformed, truncated and incomplete packets. Each starts as a good one, so that it gets far. */
import {
  checksum,
  fragments,
  frame,
  icmp,
  ip,
  OFFLOAD,
  offloaded,
  payloadOf,
  tcp,
  udp,
  vxlanDatagram,
  withExtensionHeaders,
} from "./packets.js";

const SIZES = [0, 1, 7, 8, 40, 500, 1400, 1990, 2100, 4000, 8000, 8900];
const LARGE_SIZES = [3000, 9100, 16_000, 65_000];
const PIECE_SIZES = [96, 576, 1280, 1500, 2100, 4200, 8800];
/** Extension headers, tunnels, and others that some node in VPP's graph may know. */
const PROTOCOLS = [0, 1, 2, 4, 6, 17, 41, 43, 44, 47, 50, 51, 58, 59, 60, 132, 135, 255];
const HEADER_SIZES = [8, 8, 16, 600, 1400, 2048];
const EDGE_BYTES = [0, 1, 7, 8, 0x0f, 0x40, 0x45, 0x4f, 0x60, 0x7f, 0x80, 0xf0, 0xff];
const NOISE = payloadOf(66_000);

export class HostileStream {
  #random;
  #flows;

  /** Each of `flows` is `{ from, to, port }`. */
  constructor(random, flows) {
    this.#random = random;
    this.#flows = flows;
  }

  /** At least `count` IP packets, none of which is longer than `mtu`. */
  packets(count, mtu) {
    const packets = [];
    while (packets.length < count) packets.push(...(this.#random.oneIn(3) ? this.#pieces() : [this.#whole()]));
    return packets.map((packet) => packet.subarray(0, mtu));
  }

  /** Frames with a virtio header each, whose requests for checksums and segmentation need not fit the packet. */
  offloaded(count, wrap) {
    const random = this.#random;
    return Array.from({ length: count }, () => {
      const { port, ...ends } = random.pick(this.#flows);
      const data = NOISE.subarray(0, random.pick([...SIZES, ...LARGE_SIZES]));
      const isTcp = !random.oneIn(4);
      const datagram = isTcp ? tcp(ends, 4000, port, 0x18, data) : udp(ends, 4000, port, data);
      const v6 = ends.to.includes(":");
      const headers = Array.from({ length: v6 ? random.pick([0, 0, 1, 2, 3]) : 0 }, () => [
        60,
        random.pick(HEADER_SIZES),
      ]);
      const whole = withExtensionHeaders(datagram, headers);
      const good = ip(whole.segment.length > 65_400 ? datagram : whole, { options: random.pick([0, 0, 0, 1]) });
      const bytes = wrap(random.oneIn(2) ? this.#damaged(good) : good);
      const transportAt = bytes.length - datagram.segment.length;
      const kind = isTcp ? (v6 ? OFFLOAD.TCP6 : OFFLOAD.TCP4) : OFFLOAD.UDP;
      return offloaded(bytes, {
        needsChecksum: !random.oneIn(4),
        kind: random.pick([kind, kind, kind, OFFLOAD.NONE, OFFLOAD.UFO]),
        segmentSize: random.pick([1, 8, 48, 536, 1400, 3000, 8900, 65_000]),
        transportAt: random.oneIn(4) || transportAt < 0 ? random.below(3000) : transportAt,
        checksumAt: random.oneIn(4) ? random.below(3000) : isTcp ? 16 : 6,
      });
    });
  }

  #datagram(size, nested = false) {
    const random = this.#random;
    const { port, ...ends } = random.pick(this.#flows);
    const v6 = ends.to.includes(":");
    const data = NOISE.subarray(0, size);
    const source = 4000 + random.below(8);
    const quote = () => {
      const back = { from: ends.to, to: ends.from };
      const quoted = random.oneIn(2) ? udp(back, port, source, data) : tcp(back, port, source, 0x10);
      return this.#damaged(ip(quoted)).subarray(0, random.pick([0, 8, 20, 28, 48, 200, 1200]));
    };
    const inner = () => this.#damaged(ip(this.#datagram(size, true), this.#settings()));
    const makers = [
      () => udp(ends, source, port, data),
      () => udp(ends, source, port, data),
      () => tcp(ends, source, port, random.pick([0x02, 0x12, 0x10, 0x11, 0x04, 0x00, 0xff]), data),
      () => icmp(ends, random.pick(v6 ? [128, 129] : [8, 0]), 0, data, random.pick([1, 0xc0010001])),
      () => icmp(ends, random.pick(v6 ? [1, 2, 3, 4] : [3, 5, 11, 12]), random.below(5), quote(), 1280),
      // Neighbour discovery and multicast listeners, with options of any length.
      () => icmp(ends, random.pick([130, 133, 134, 135, 136, 137, 143]), 0, data.subarray(0, random.below(64))),
      () => ({ ...ends, protocol: random.pick(PROTOCOLS), segment: data }),
      () => (nested ? udp(ends, source, port, data) : vxlanDatagram(ends, frame("ff:ff:ff:ff:ff:ff", inner()))),
    ];
    return random.pick(makers)();
  }

  #settings() {
    const random = this.#random;
    return {
      ttl: random.pick([64, 64, 64, 64, 255, 255, 2, 1, 0]),
      df: random.oneIn(4),
      id: random.below(random.pick([4, 65_536])),
      options: random.oneIn(8) ? 1 + random.below(5) : 0,
      hopByHop: random.oneIn(12),
    };
  }

  #whole() {
    const packet = ip(this.#datagram(this.#random.pick(SIZES)), this.#settings());
    return this.#random.oneIn(5) ? packet : this.#damaged(packet);
  }

  /** The pieces of one datagram: some lost, repeated, overlapping, out of order or damaged. */
  #pieces() {
    const random = this.#random;
    const datagram = this.#datagram(random.pick(LARGE_SIZES));
    const settings = this.#settings();
    const { length } = datagram.segment;
    const cut = () => {
      const start = random.below(1 + length / 8) << 3;
      return ip(datagram, { ...settings, piece: [start, start + random.pick([0, 1, 8, 24, 1200, 4000, 8000])] });
    };
    const all = fragments(datagram, Math.max(random.pick(PIECE_SIZES), length >> 7) + 56, settings);
    const kept = random.pick([
      () => all,
      () => all.slice(0, 1),
      () => all.slice(0, -1),
      () => all.slice(1),
      () => all.filter(() => !random.oneIn(3)),
      () => [...all, ...all.filter(() => random.oneIn(3))],
      () => [...all.slice(0, 2), ...Array.from({ length: 6 }, cut)],
    ])();
    const damaged = kept.map((piece) => (random.oneIn(kept.length * 2) ? this.#damaged(piece) : piece));
    return random.oneIn(2) ? random.shuffled(damaged) : damaged;
  }

  #damaged(packet) {
    const random = this.#random;
    const v6 = packet[0] >> 4 === 6;
    const header = v6 ? 40 : 20;
    let bytes = Buffer.from(packet);
    const setLength = (length) => bytes.writeUInt16BE(Math.max(0, length - (v6 ? 40 : 0)) & 0xffff, v6 ? 4 : 2);
    const setByte = (at) =>
      at < bytes.length && bytes.writeUInt8(random.oneIn(2) ? random.pick(EDGE_BYTES) : random.below(256), at);
    random.pick([
      () => (bytes = bytes.subarray(0, 1 + random.below(Math.min(bytes.length, 100)))),
      () => setLength((bytes = bytes.subarray(0, header + random.below(24))).length),
      () => (bytes = Buffer.concat([bytes, NOISE.subarray(0, random.pick([1, 30, 2100, 7000]))])),
      () => setLength(random.pick([0, header - 1, header, header + 7, header + 16, bytes.length + 1, 9000, 65_535])),
      // The fields before the addresses, and then those of the next headers.
      () => setByte(random.below(v6 ? 8 : 10)),
      () => bytes.writeUInt8(random.pick(PROTOCOLS), v6 ? 6 : 9),
      () => setByte(header + random.below(8)),
      () => [0, 1, 2].map(() => setByte(header + random.below(64))),
    ])();
    if (v6 || bytes.length < 20) return bytes;
    bytes.writeUInt16BE(0, 10);
    bytes.writeUInt16BE(checksum(bytes.subarray(0, Math.max(20, (bytes[0] & 15) * 4))), 10);
    return bytes;
  }
}
