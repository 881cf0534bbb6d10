import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { errorIn, fragments, frame, payloadOf, udp } from "../rig/packets.js";

const generated = fc.record({
  size: fc.oneof(
    fc.integer({ min: 0, max: 1500 }),
    fc.integer({ min: 1380, max: 1440 }),
    fc.integer({ min: 1500, max: 15_000 }),
  ),
  mtu: fc.constantFrom(576, 1280, 1450, 1500),
  ttl: fc.constantFrom(1, 2, 64, 64, 255),
  df: fc.boolean(),
  options: fc.constantFrom(0, 0, 1, 3),
  hopByHop: fc.constantFrom(false, false, true),
  order: fc.oneof(fc.constant([]), fc.array(fc.nat(99), { minLength: 40, maxLength: 40 })),
});

describe("the eBPF datapath beside plain Linux forwarding", () => {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"] }, async (lab) => {
    const nodes = await cluster(lab, ["ebpf", "kernel"]);
    for (const node of nodes) {
      await node.sh("sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratemask=0");
      for (const address of node.pod.addresses) await lab.pings("rtr", address);
    }
    return { nodes };
  });

  /** For each case, what the pod's socket got and which errors came back. */
  async function outcomes(node, family, cases) {
    const { lab } = shared;
    const [arrived, returned] = [await lab.listen(node.pod.name, 7000), await lab.capture("rtr", "eth0")];
    for (const [n, { size, mtu, order, ...settings }] of cases.entries()) {
      const datagram = udp(
        { from: Lab.RTR[family], to: node.pod.addresses[family] },
        10_000 + n,
        7000,
        payloadOf(size, n),
      );
      const pieces = fragments(datagram, mtu, { ...settings, id: 1 + n }).map((piece, position) => ({
        piece,
        rank: order[position] ?? position,
      }));
      await lab.send(
        "rtr",
        "eth0",
        pieces.sort((a, b) => a.rank - b.rank).map(({ piece }) => frame(node.nicMac, piece)),
      );
      // Under the datapath's rate limit for errors.
      await lab.send("rtr", "eth0", [Buffer.alloc(14)], { pause: 0.005 });
    }
    const received = await arrived();
    const errors = (await returned()).flatMap((bytes) => errorIn(bytes) ?? []);
    const isAbout = (n) => (error) =>
      error.quote.subarray(0, 100).includes(Buffer.of((10_000 + n) >> 8, (10_000 + n) & 255, 7000 >> 8, 7000 & 255));
    return cases.map((given, n) => ({
      given: { ...given, order: given.order.length > 0 },
      received: received.filter(({ port }) => port === 10_000 + n).map(({ hash, ttl }) => ({ hash, ttl })),
      errors: errors.filter(isAbout(n)).map(({ type, code, mtu, valid, from }) => ({
        type,
        code,
        mtu,
        valid,
        fromNode: from === node.addresses[family],
      })),
    }));
  }

  it.each([
    ["IPv4", 0],
    ["IPv6", 1],
  ])("delivers and answers generated %s packets alike", async (_, family) => {
    const cases = fc.sample(generated, { seed: 2606 + family, numRuns: 300 });
    const [ours, linux] = [
      await outcomes(shared.nodes[0], family, cases),
      await outcomes(shared.nodes[1], family, cases),
    ];
    for (const [n, outcome] of ours.entries()) expect(outcome).toEqual(linux[n]);
    expect(linux.filter(({ received }) => received.length > 0).length).toBeGreaterThan(100);
    expect(new Set(linux.flatMap(({ errors }) => errors.map(({ type }) => type))).size).toBe(2);
  });
});
