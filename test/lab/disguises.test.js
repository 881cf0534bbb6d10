/** Policy must judge every form of a packet that Linux accepts. Plain Linux on node `b` says which those are. */
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { fragments, frame, ip, payloadOf, tagged, tcp, udp, withExtensionHeaders } from "../rig/packets.js";
import { describeWithVpp } from "../rig/requirements.js";

const [ALLOWED, DENIED] = [7000, 9999];
/** For TCP, whose server takes its port for UDP too. */
const TCP_OFFSET = 1;
const [DOT1Q, DOT1AD] = [0x8100, 0x88a8];
const [SYN, ACK] = [0x02, 0x10];

const plain = (mac, datagram, id) => [frame(mac, ip(datagram, { id }))];
const withTags =
  (...tags) =>
  (...args) =>
    plain(...args).map((bytes) => tagged(bytes, ...tags));
const withSettings = (settings) => (mac, datagram, id) => [frame(mac, ip(datagram, { id, ...settings }))];
const cutAt = (at, settings) => (mac, datagram, id) =>
  [
    [0, at],
    [at, datagram.segment.length],
  ].map((piece) => frame(mac, ip(datagram, { id, piece, ...settings })));
const withSettings6 = (settings) => (mac, datagram, id) =>
  isV6(datagram) ? withSettings(settings)(mac, datagram, id) : [];
const reversed =
  (form) =>
  (...args) =>
    form(...args).toReversed();
const isV6 = ({ to }) => to.includes(":");

const behind =
  (headers, form = plain) =>
  (mac, datagram, id) =>
    isV6(datagram) ? form(mac, withExtensionHeaders(datagram, headers), id) : [];

/** The first piece ends within the options. Its padding goes on as the headers of an established TCP connection. */
function paddedChain(mac, datagram, id) {
  const chain = [
    [60, 8],
    [60, 8],
  ];
  const [first, second] = behind(chain, cutAt(8))(mac, datagram, id);
  if (!first) return [];
  const pretence = withExtensionHeaders(tcp(datagram, 1, 1, ACK), [[60, 8]]).segment;
  second[54] = 6;
  return [Buffer.concat([first, pretence]), second];
}

/** These reach an allowed port as they do under Linux. */
const ORDINARY = {
  untagged: plain,
  "a priority tag": withTags([DOT1Q, 0xa000]),
  "an empty tag": withTags([DOT1Q, 0]),
  "an 802.1ad priority tag": withTags([DOT1AD, 0xa000]),
  "pieces with priority tags": (mac, datagram, id) =>
    fragments(datagram, isV6(datagram) ? 88 : 60, { id }).map((piece) => tagged(frame(mac, piece), [DOT1Q, 0xa000])),
  "a padded frame": (...args) => plain(...args).map((bytes) => Buffer.concat([bytes, Buffer.alloc(40)])),
  "a destination options header": behind([[60, 8]]),
  "two short options headers": withSettings6({ options: 1, hopByHop: true }),
  "a spent routing header": behind([[43, 8]]),
  "an atomic fragment": (mac, datagram, id) =>
    isV6(datagram) ? [frame(mac, ip(datagram, { id, piece: [0, datagram.segment.length] }))] : [],
  "pieces in reverse": reversed(cutAt(24)),
};

/** Nothing but an attack sends these, so a node may drop them whatever the port. */
const CONTRIVED = {
  "two priority tags": withTags([DOT1AD, 0], [DOT1Q, 0xa000]),
  "three priority tags": withTags([DOT1Q, 0], [DOT1Q, 0], [DOT1Q, 0]),
  "six priority tags": withTags(...Array.from({ length: 6 }, () => [DOT1Q, 0])),
  "a broadcast frame": (_mac, ...args) => plain("ff:ff:ff:ff:ff:ff", ...args),
  "a multicast frame": (_mac, ...args) => plain("01:00:5e:00:00:01", ...args),
  options: withSettings({ options: 1 }),
  "hop-by-hop options": withSettings({ hopByHop: true }),
  "twelve options headers": behind(Array.from({ length: 12 }, () => [60, 8])),
  "4 kB of options": behind([
    [60, 2048],
    [60, 2048],
  ]),
  "2 kB of options": behind([[60, 2048]]),
  "a first piece of 8 bytes": cutAt(8),
  // What follows the piece reads as the flags of an established connection.
  "a first piece of 8 bytes, padded": (...args) =>
    cutAt(8)(...args).map((bytes) => Buffer.concat([bytes, Buffer.alloc(20, 0x10)])),
  "a first piece of 8 bytes, last": reversed(cutAt(8)),
  "a first piece of 8 bytes, with options": cutAt(8, { options: 1 }),
  "pieces with options": cutAt(24, { options: 1 }),
  "options in the first piece": behind([[60, 8]], cutAt(32)),
  "the ports in the second piece": behind([[60, 16]], cutAt(16)),
  "options that go on in the second piece": behind([[60, 16]], cutAt(8)),
  "a first piece that ends in options": behind(
    [
      [60, 8],
      [60, 8],
    ],
    cutAt(8),
  ),
  "padding that reads as headers": paddedChain,
  "an atomic fragment around pieces": (mac, datagram, id) =>
    isV6(datagram)
      ? cutAt(24)(mac, datagram, id).map((bytes) => {
          const segment = bytes.subarray(54);
          return frame(mac, ip({ ...datagram, protocol: 44, segment }, { id: id + 1000, piece: [0, segment.length] }));
        })
      : [],
};
const FORMS = Object.entries({ ...ORDINARY, ...CONTRIVED });

function disguiseSuite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"] }, async (lab) => {
    for (const name of ["a", "b", "rtr"]) await lab.sh(name, "ip link set eth0 mtu 9000");
    const [a, b] = await cluster(lab, [dataplane, "kernel"], {
      policy: [{ action: "deny", ports: [DENIED, DENIED + TCP_OFFSET] }],
    });
    await b.sh("ip link set pod mtu 8950");
    await lab.sh(b.pod.name, "ip link set eth0 mtu 8950");
    for (const { name, addresses } of [a, b, a.pod, b.pod]) {
      for (const address of addresses) await lab.until(() => lab.pings("rtr", address));
      for (const port of [ALLOWED, DENIED]) await lab.backend(name, port + TCP_OFFSET);
    }
    return { a, b };
  });
  let nextPort = 10_000;

  /** Gives what lists the source ports that a TCP server has answered since. */
  async function watchAnswers(family, port) {
    const replies = await shared.lab.capture("rtr", "eth0");
    const transportAt = family ? 54 : 34;
    return async () =>
      (await replies(0.2))
        .filter((bytes) => bytes.length >= transportAt + 4 && bytes.readUInt16BE(transportAt) === port)
        .map((bytes) => ({ port: bytes.readUInt16BE(transportAt + 2) }));
  }

  const PACKETS = {
    UDP: (ends, source, port) => udp(ends, source, port, payloadOf(60)),
    "empty UDP": (ends, source, port) => udp(ends, source, port, payloadOf(0)),
    TCP: (ends, source, port) => tcp(ends, source, port + TCP_OFFSET, SYN, payloadOf(48)),
  };

  /** The names of the forms that reached the socket. Each is sent from a port of its own. */
  async function accepted(node, sink, family, port, kind) {
    const { lab } = shared;
    const firstPort = nextPort;
    nextPort += FORMS.length;
    const arrivals = await (kind === "TCP" ? watchAnswers(family, port + TCP_OFFSET) : lab.listen(sink.name, port));
    const ends = { from: Lab.EXT[family], to: sink.addresses[family] };
    const frames = FORMS.flatMap(([, form], n) =>
      form(node.nicMac, PACKETS[kind](ends, firstPort + n, port), firstPort + n),
    );
    await lab.send("rtr", "eth0", frames);
    const ports = (await arrivals()).map((each) => each.port);
    return FORMS.filter((_, n) => ports.includes(firstPort + n)).map(([name]) => name);
  }

  const cases = ["host", "pod"].flatMap((target) =>
    Object.keys(PACKETS).flatMap((kind) => [4, 6].map((version) => ({ target, kind, version }))),
  );

  it("lets no source from inside the node in from the wire, by options or to a group", async () => {
    const { lab, a } = shared;
    const ways = [
      [0, a.nicMac, a.addresses[0], { options: 1 }],
      [0, "01:00:5e:00:00:01", "224.0.0.1", {}],
      [1, "33:33:00:00:00:01", "ff02::1", {}],
    ];
    const arrivals = async (sources, port) => {
      const arrived = await lab.listen("a", port);
      const packet = ([family, mac, to, settings], n) =>
        frame(mac, ip(udp({ from: sources[family], to }, n + 1, port, payloadOf(9)), settings));
      await lab.send("rtr", "eth0", ways.map(packet));
      return [...new Set((await arrived()).map((each) => each.port))].sort((x, y) => x - y);
    };
    expect(await arrivals(Lab.RTR, ALLOWED + 100)).toEqual([1, 2, 3]);
    expect(await arrivals(a.pod.addresses, DENIED)).toEqual([]);
  });

  it("lets no pod send to the host as another by IPv4 options", async () => {
    const { lab, a } = shared;
    const arrived = await lab.listen("a", ALLOWED + 101);
    const packet = (from, port, options) =>
      ip(udp({ from, to: a.addresses[0] }, port, ALLOWED + 101, payloadOf(9)), { options });
    const [{ link_type: type, address }] = await lab.ip(a.pod.name, "link show eth0");
    const packets = [packet(a.pod.addresses[0], 1, 0), packet("192.168.0.77", 2, 1)];
    await lab.send(
      a.pod.name,
      "eth0",
      type === "ether" ? packets.map((each) => frame(address, each, address)) : packets,
    );
    expect((await arrived()).map(({ port }) => port)).toEqual([1]);
  });

  it.each(cases)("judges $kind over IPv$version to the $target in every form", async ({ target, kind, version }) => {
    const { a, b } = shared;
    const tried = (node, port) => accepted(node, target === "pod" ? node.pod : node, version === 6 ? 1 : 0, port, kind);
    const ordinary = (names) => names.filter((name) => name in ORDINARY);
    const linux = await tried(b, DENIED);
    expect(linux).toEqual(expect.arrayContaining(["untagged", "a priority tag", "six priority tags"]));
    expect({ denied: await tried(a, DENIED), allowed: ordinary(await tried(a, ALLOWED)) }).toEqual({
      denied: [],
      allowed: ordinary(linux),
    });
  });
}

describe("disguised packets at an eBPF node", () => disguiseSuite("ebpf"));
describeWithVpp("disguised packets at a VPP node", () => disguiseSuite("vpp"));
