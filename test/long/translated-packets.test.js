/** What becomes of the packets of translated flows, in the corners. */
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { frame, icmp, ip, udp } from "../rig/packets.js";
import { RANGES } from "../rig/paths.js";
import { describeWithVpp } from "../rig/requirements.js";

const PORT = 8080;
const FAMILIES = [0, 1];
const NAMES = ["local", "remote", "host", "outside"];
const vips = (name) => [`10.96.0.${NAMES.indexOf(name) + 1}`, `fd10:96::${NAMES.indexOf(name) + 1}`];
const nodePort = (name) => 30_001 + NAMES.indexOf(name);
const endpoints = ([v4, v6], port = PORT) => [`${v4}:${port}`, `[${v6}]:${port}`];

const serving = (name, addresses, more = {}) => ({
  name,
  clusterIPs: vips(name),
  ports: ["tcp", "udp"].map((protocol) => ({
    protocol,
    port: 80,
    nodePort: nodePort(name),
    backends: endpoints(addresses),
  })),
  ...more,
});

/** Returns the protocol and the TTL of a frame of this family, and whether it has this port at either end. */
function fieldsOf(bytes, family, port) {
  if (bytes.readUInt16BE(12) !== [0x0800, 0x86dd][family]) return {};
  const [protocol, ttl, ports] = family ? [bytes[20], bytes[21], 54] : [bytes[23], bytes[22], 34];
  return { protocol, ttl, hasPort: [0, 2].some((at) => bytes.readUInt16BE(ports + at) === port) };
}

function suite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const [a, b] = await cluster(lab, [dataplane, "kernel"], { cluster: RANGES });
    const client = await a.addPod("client");
    for (const name of ["a", "a-pod", "b-pod", "ext"]) await lab.backend(name, PORT);
    const backends = { local: a.pod.addresses, remote: b.pod.addresses, host: a.addresses, outside: Lab.EXT };
    const services = NAMES.map((name) => serving(name, backends[name]));
    await a.reload({ services });
    for (const address of [...b.pod.addresses, ...Lab.EXT]) await lab.until(() => lab.pings("client", address));
    return { a, b, client, services };
  });

  /** Replaces the service that has the name of `changed` while `action` runs. */
  async function withService(changed, action) {
    const { a, services } = shared;
    await a.reload({ services: services.map((each) => (each.name === changed.name ? changed : each)) });
    await action().finally(() => a.reload({ services }));
  }

  describe.each(FAMILIES)("family %i", (family) => {
    it("takes one off the TTL of every packet of a flow, whichever way that packet takes", async () => {
      const { lab, a } = shared;
      // Each way has the number of routers between its client and its backend.
      const ways = [
        ["client", vips("local")[family], 80, "a-pod", 1],
        ["client", vips("remote")[family], 80, "b-pod", 2],
        ["client", vips("outside")[family], 80, "ext", 2],
        ["client", Lab.EXT[family], PORT, "ext", 2],
        ["ext", a.addresses[family], nodePort("local"), "a-pod", 2],
      ];
      for (const [client, address, port, backend, routers] of ways) {
        const captures = [await lab.capture(backend, "eth0"), await lab.capture(client, "eth0")];
        for (const isUdp of [false, true])
          expect(await lab.visit(client, address, port, { udp: isUdp })).toMatchObject({ backend, intact: true });
        for (const [position, frames] of captures.entries()) {
          const seen = (await frames()).map((each) => fieldsOf(each, family, [PORT, port][position]));
          const ttls = (protocol) => [
            ...new Set(seen.filter((each) => each.hasPort && each.protocol === protocol).map(({ ttl }) => ttl)),
          ];
          expect([ttls(6), ttls(17)], `${client} to ${address}`).toEqual([[64 - routers], [64 - routers]]);
        }
      }
    });

    it("says that a request's TTL has run out so that its socket hears of it", async () => {
      for (const tcp of [false, true]) {
        const error = await shared.lab.provoke("client", vips("local")[family], { port: 80, ttl: 1, tcp });
        expect(error, `tcp ${tcp}`).toMatchObject({ error: "EHOSTUNREACH" });
      }
    });

    it("serves a client whose source port is a backend's, or next to it", async () => {
      for (const bind of [PORT, PORT + 1]) {
        for (const [name, backend] of [
          ["local", "a-pod"],
          ["remote", "b-pod"],
        ]) {
          for (const isUdp of [false, true]) {
            const options = { udp: isUdp, bind, size: isUdp ? 1000 : 500_000 };
            const result = await shared.lab.visit("client", vips(name)[family], 80, options);
            expect(result, `${name} from ${bind}`).toMatchObject({ backend, port: bind, intact: true });
          }
        }
      }
    });

    it("keeps a pod's connection to itself after the pod has left the service", async () => {
      const { lab, b } = shared;
      const connection = await lab.dial("a-pod", vips("local")[family], 80);
      expect(await connection.chat()).toMatchObject({ backend: "a-pod" });
      await withService(serving("local", b.pod.addresses), async () => {
        expect(await connection.chat(500_000)).toMatchObject({ backend: "a-pod", intact: true });
      });
    });

    it("translates a cluster IP to which a routing daemon has given the host a route", async () => {
      const { lab, a } = shared;
      const route = `${vips("local")[family]} via ${Lab.RTR[family]} proto bird`;
      await a.sh(`ip route add ${route}`);
      try {
        await a.resyncAndWait();
        for (const isUdp of [false, true])
          expect(await lab.visit("client", vips("local")[family], 80, { udp: isUdp })).toMatchObject({ intact: true });
      } finally {
        await a.sh(`ip route del ${route}`);
        await a.resyncAndWait();
      }
    });

    it("translates a cluster IP that the uplink has too", async () => {
      const { lab, a } = shared;
      const address = `${vips("local")[family]} dev eth0`;
      await a.sh(`ip address add ${address} ${family ? "nodad preferred_lft 0" : ""}`);
      try {
        await a.resyncAndWait();
        for (const isUdp of [false, true]) {
          const result = await lab.visit("client", vips("local")[family], 80, { udp: isUdp });
          expect(result).toMatchObject({ backend: "a-pod", intact: true });
        }
      } finally {
        await a.sh(`ip address del ${address} 2>/dev/null`);
        await a.resyncAndWait();
      }
    });

    it("is silent at a port whose backends are elsewhere, beside one that is served here", async () => {
      const { lab, a, b } = shared;
      const ports = [a, b].map(({ pod }, n) => ({ protocol: "udp", port: 80 + n, backends: endpoints(pod.addresses) }));
      await withService(serving("local", [], { ports, internalTrafficPolicy: "local" }), async () => {
        const visit = (port) => lab.visit("client", vips("local")[family], port, { udp: true, timeout: 0.5 });
        expect([await visit(80), await visit(81)]).toMatchObject([{ backend: "a-pod" }, { error: "timeout" }]);
      });
    });

    it("is silent at a port that no service has", async () => {
      const visits = ["client", "a"].flatMap((client) =>
        [false, true].map((isUdp) => shared.lab.visit(client, vips("local")[family], 81, { udp: isUdp, timeout: 0.3 })),
      );
      expect(await Promise.all(visits)).toEqual(Array(4).fill({ error: "timeout" }));
    });
  });

  it("answers the first datagram to a backend whose pod is newer than the service", async () => {
    const { lab, a } = shared;
    const expected = ["10.244.1.4", "fd10:244:0:1::4"];
    await withService(serving("local", expected), async () => {
      const pod = await a.addPod("late");
      expect(pod.addresses).toEqual(expected);
      await lab.backend("late", PORT);
      for (const vip of vips("local"))
        expect(await lab.visit("client", vip, 80, { udp: true })).toMatchObject({ backend: "late", intact: true });
    });
  });

  it('gives the host and a pod one "packet too big" about a flow that is not translated', async () => {
    const { lab, a, client } = shared;
    for (const { name, addresses } of [a, client]) {
      const ends = { from: addresses[1], to: "2001:db8:9::9" };
      const message = icmp(
        { from: Lab.RTR[1], to: addresses[1] },
        2,
        0,
        ip(udp(ends, 4000, 9, Buffer.alloc(64))),
        1300,
      );
      const seen = await lab.capture(name, "eth0");
      await lab.send("rtr", "eth0", [frame(a.nicMac, ip(message))]);
      const errors = (await seen(0.3)).filter((each) => each[20] === 58 && each[54] <= 4);
      expect(
        errors.map((each) => each.subarray(54)),
        name,
      ).toEqual([message.segment]);
    }
  });

  it("tells a masqueraded pod and a backend that an IPv6 datagram was too big, and their flows go on", async () => {
    const { lab, a } = shared;
    const ways = [
      { sender: "client", target: ["client", Lab.EXT[1], PORT] },
      { sender: "client", target: ["client", vips("outside")[1], 80] },
      { sender: "b-pod", target: ["ext", a.addresses[1], nodePort("remote")] },
    ];
    await lab.sh("rtr", "ip link set eth1 mtu 1300");
    await lab.sh("ext", "ip -6 route replace default via 2001:db8::1 mtu 1300");
    try {
      for (const { sender, target } of ways) {
        const flow = await lab.dial(...target, { udp: true, timeout: 0.5 });
        const { client } = await flow.chat();
        expect(await flow.chat(1350)).toHaveProperty("error");
        const receiver = sender === "client" ? target[1] : client;
        expect(await lab.sh(sender, `ip route get ${receiver}`), target.join()).toContain("mtu 1300");
        for (const size of [1200, 1350]) expect(await flow.chat(size), target.join()).toMatchObject({ intact: true });
      }
    } finally {
      await lab.sh("rtr", "ip link set eth1 mtu 1500");
      await lab.sh("ext", "ip -6 route replace default via 2001:db8::1");
      for (const name of ["client", "b-pod"]) await lab.sh(name, "ip -6 route flush cache");
    }
  });
}

describe("the ways of translated packets on eBPF", () => suite("ebpf"));
describeWithVpp("the ways of translated packets on VPP", () => suite("vpp"));
