/** Floods, ports and long lists of backends, on the native build of the flow core. */
import { describe, expect, it } from "vitest";
import { OWNER } from "../../src/flow/generated/layouts.ts";
import { ownerOf, SHORTAGES } from "../../src/flow/records.ts";
import { MAX_BACKENDS } from "../../src/model/service.ts";
import { NativeCore, NODE, OUTSIDE, PODS, VIP, WAY } from "../rig/core.js";
import { ip, payloadOf, TCP, tcp, udp } from "../rig/packets.js";

const MAX_FLOWS = 1000;
const [FLOODER, VICTIM, SERVER] = PODS.map(([address]) => address);
const NOTHING = Buffer.alloc(0);
const segment = (from, port, to, toPort, flags, numbers) =>
  ip(tcp({ from, to }, port, toPort, flags, NOTHING, { acknowledgement: 2, ...numbers }));
const datagram = (from, port, to, toPort) => ip(udp({ from, to }, port, toPort, payloadOf(8)));
const wayOf = (address) =>
  OUTSIDE.includes(address) ? WAY.uplink : WAY.pod(PODS.findIndex(([own]) => own === address));
const numbered = (count, make) => Array.from({ length: count }, (_, number) => make(number));

async function serving(maxFlows = MAX_FLOWS) {
  const core = await NativeCore.start(maxFlows);
  await core.masquerade();
  await core.setFrontend({ address: VIP[0], port: 80, protocol: 6 }, [{ address: SERVER, port: 8080 }]);
  return core;
}

/** Returns the reason for which it failed, or what says whether the connection still gets its answers. */
function connect(core, client, port, [address, toPort] = [VIP[0], 80]) {
  const { reason, to } = core.decide(wayOf(client), segment(client, port, address, toPort, TCP.SYN));
  if (reason) return reason;
  const answer = (flags) =>
    core.decide(wayOf(to.destination), segment(to.destination, to.destination_port, to.source, to.source_port, flags));
  answer(TCP.SYN | TCP.ACK);
  core.decide(wayOf(client), segment(client, port, address, toPort, TCP.ACK));
  return () => answer(TCP.ACK).bytes.equals(segment(address, toPort, client, port, TCP.ACK));
}

const shortagesOf = async (core, owner) => {
  const { shortages } = await core.account(owner);
  return SHORTAGES.filter((_, position) => shortages[position] > 0);
};

describe("the table of flows", () => {
  it.each([
    ["a pod", FLOODER, ownerOf({ slot: 1 })],
    ["the outside", OUTSIDE[0], OWNER.OWNER_OUTSIDE],
  ])("ends no connection and refuses no newcomer when %s sends SYNs without end", async (_, flooder, owner) => {
    const core = await serving();
    const open = [VICTIM, flooder].flatMap((client) => numbered(50, (port) => connect(core, client, 1000 + port)));
    for (let port = 2000; port < 2000 + 10 * MAX_FLOWS; port++)
      core.decide(wayOf(flooder), segment(flooder, port, VIP[0], 80, TCP.SYN));
    open.push(...[VICTIM, flooder].flatMap((client) => numbered(50, (port) => connect(core, client, 60_000 + port))));
    expect(open.map((isAlive) => isAlive())).toEqual(Array(200).fill(true));
    expect([await shortagesOf(core, owner), await shortagesOf(core, ownerOf({ slot: 2 }))]).toEqual([["flows"], []]);
  });

  it("gives one pod maxFlows connections and no more, and still has room for another's", async () => {
    const core = await serving();
    const hogged = numbered(2 * MAX_FLOWS, (port) => connect(core, FLOODER, 1024 + port));
    expect(new Set(hogged.slice(MAX_FLOWS))).toEqual(new Set(["translation_table_full"]));
    const others = numbered(MAX_FLOWS / 5, (port) => connect(core, VICTIM, 1024 + port));
    expect([...hogged.slice(0, MAX_FLOWS), ...others].every((isAlive) => isAlive())).toBe(true);
  });

  it("lets the host be reached when the outside has used up its share", async () => {
    const core = await serving();
    const results = numbered(2 * MAX_FLOWS, (port) => connect(core, OUTSIDE[0], 1024 + port));
    expect(results.at(-1)).toBe("translation_table_full");
    expect(core.decide(WAY.uplink, segment(OUTSIDE[0], 60_000, NODE[0], 22, TCP.SYN)).reason).toBeUndefined();
  });

  it.each([
    [45, true],
    [46, false],
  ])("after %d s, knows of an unfinished handshake: %s", async (seconds, isKnown) => {
    const core = await serving();
    const isAlive = connect(core, VICTIM, 5001);
    core.decide(WAY.pod(1), segment(VICTIM, 5000, VIP[0], 80, TCP.SYN));
    core.now += seconds;
    const { to } = core.decide(WAY.pod(2), segment(SERVER, 8080, VICTIM, 5000, TCP.SYN | TCP.ACK));
    expect([to.source === VIP[0], isAlive()]).toEqual([isKnown, true]);
  });

  it("stays level through 100,000 flows that come and go", async () => {
    const core = await serving();
    const packets = numbered(5000, (port) => datagram(FLOODER, 1024 + port, SERVER, 53));
    let drops = 0;
    for (let count = 0; count < 100_000; count++) {
      core.now += Number(count % 10 === 0);
      drops += Number(core.decide(WAY.pod(0), packets[count % packets.length]).reason !== undefined);
    }
    expect([drops, await shortagesOf(core, ownerOf({ slot: 1 }))]).toEqual([0, []]);
    expect((await core.account(OWNER.EVERYONE)).flows).toBeLessThanOrEqual(MAX_FLOWS);
  });
});

it("keeps source ports for one pod when another has taken all that it can towards the same server", async () => {
  const [core, server] = [await serving(100_000), [OUTSIDE[0], 443]];
  const hogged = numbered(64_000, (port) => connect(core, FLOODER, 1024 + port, server));
  expect(hogged).toContain("no_source_port");
  const others = numbered(60, (port) => connect(core, VICTIM, 40_000 + port, server));
  expect([...others, ...hogged.slice(0, 1000)].every((isAlive) => isAlive())).toBe(true);
  expect([await shortagesOf(core, ownerOf({ slot: 1 })), await shortagesOf(core, ownerOf({ slot: 2 }))]).toEqual([
    ["ports"],
    [],
  ]);
});

describe("the choice of a backend", () => {
  const backendsOf = (count) => numbered(count, (n) => ({ address: `10.200.${n >> 8}.${n & 255}`, port: 8080 }));
  const clients = (count) => numbered(count, (n) => [`203.0.${n >> 14}.9`, 1024 + (n & 0x3fff)]);

  async function choices(backends, flows, { address = VIP[0], seed } = {}) {
    const core = await NativeCore.start(100_000);
    if (seed) core.open({ boot: "another", seed });
    await core.setFrontend({ address, port: 53, protocol: 17 }, backends);
    return flows.map(([client, port]) => {
      core.now += 1;
      return core.decide(WAY.uplink, datagram(client, port, address, 53)).to.destination;
    });
  }

  it(`spreads flows over ${MAX_BACKENDS} backends as chance would`, async () => {
    const used = new Set(await choices(backendsOf(MAX_BACKENDS), clients(3 * MAX_BACKENDS)));
    expect(used.size / MAX_BACKENDS).toBeCloseTo(1 - Math.exp(-3), 1.7);
  });

  it.each([5, 100, 2000])("is the same on each node, and moves few flows when one of %d goes", async (count) => {
    const [backends, flows] = [backendsOf(count), clients(6000)];
    const here = await choices(backends, flows);
    expect(await choices(backends.toReversed(), flows, { address: NODE[0], seed: 7 })).toEqual(here);
    const after = await choices(backends.toSpliced(3, 1), flows);
    const moved = here.filter((backend, n) => backend !== after[n] && backend !== backends[3].address);
    expect(moved.length / flows.length).toBeLessThanOrEqual(count <= 16 ? 0 : 6 / count);
  });

  it("stays with a client for as long as its affinity, while backends come and go", async () => {
    const [core, frontend] = [await NativeCore.start(), { address: VIP[0], port: 53, protocol: 17 }];
    const ask = (port) =>
      numbered(40, (n) => core.decide(WAY.uplink, datagram(`203.0.113.${n}`, port, VIP[0], 53)).to.destination);
    await core.setFrontend(frontend, backendsOf(2), { affinitySeconds: 100 });
    const first = ask(1000);
    await core.setFrontend(frontend, backendsOf(50), { affinitySeconds: 100 });
    core.now += 100;
    expect([new Set(first).size, ask(1001)]).toEqual([2, first]);
    core.now += 101;
    expect(new Set(ask(1002)).size).toBeGreaterThan(15);
  });
});

it("does not pass a flow on to the next pod at an address", async () => {
  const core = await serving();
  const isAlive = connect(core, VICTIM, 5000);
  await core.setPod(0, undefined, { containerId: "unconcerned" });
  expect(isAlive()).toBe(true);
  await core.setPod(1, undefined, { containerId: "next" });
  expect(isAlive()).toBe(false);
});

describe("a backend that is removed while it has a query", () => {
  async function removed() {
    const core = await NativeCore.start();
    const lead = (address) => core.setFrontend({ address: VIP[0], port: 53, protocol: 17 }, [{ address, port: 53 }]);
    const ask = () => core.decide(wayOf(VICTIM), datagram(VICTIM, 4000, VIP[0], 53)).to.destination;
    const answer = () => core.decide(wayOf(SERVER), datagram(SERVER, 53, VICTIM, 4000)).to.source;
    await lead(SERVER);
    expect(ask()).toBe(SERVER);
    await lead(FLOODER);
    return { core, ask, answer };
  }

  it("may answer, but does not get the next query", async () => {
    const { ask, answer } = await removed();
    expect([answer(), answer(), ask(), answer()]).toEqual([VIP[0], VIP[0], FLOODER, SERVER]);
  });

  it("speaks for the service for five seconds at most", async () => {
    const { core, answer } = await removed();
    core.now += 5;
    expect(answer()).toBe(VIP[0]);
    core.now += 1;
    expect(answer()).toBe(SERVER);
  });
});
