/** The flow core's two builds behind one interface. The agent's own builders and handlers fill their tables. */
import { copyFileSync } from "node:fs";
import koffi from "koffi";
import { onTestFinished } from "vitest";
import { coreHandlers, nodeRows, rowsOfPod } from "../../src/dataplane/core.ts";
import { BpfCore } from "../../src/ebpf/core.ts";
import { Maps } from "../../src/ebpf/maps.ts";
import { loadDatapath } from "../../src/ebpf/object.ts";
import { mapNameOf } from "../../src/ebpf/pins.ts";
import { runProgram } from "../../src/ebpf/run.ts";
import { readAccounts } from "../../src/flow/flow-file.ts";
import { LAYOUTS } from "../../src/flow/layouts.ts";
import { DROP_REASONS } from "../../src/flow/reasons.ts";
import { shapeFor } from "../../src/flow/shape.ts";
import { ADDRESS, array, BOOL, struct, U8, U16, U32 } from "../../src/flow/struct.ts";
import { u32 } from "../../src/linux/netlink/attributes.ts";
import { peerRows } from "../../src/peer/tables.ts";
import { Reconciler } from "../../src/reconcile/reconciler.ts";
import { frontendResources, masqueradeRow } from "../../src/service/tables.ts";
import { built } from "../core/build.js";
import { scratch } from "./mock-vpp.js";
import { frame } from "./packets.js";

/** Each of these has an address of both families, IPv4's first. */
export const PODS = [2, 3, 4].map((host) => [`10.244.1.${host}`, `fd10:1::${host}`]);
export const REMOTE_POD = ["10.244.2.9", "fd10:2::9"];
export const NODE = ["192.168.0.1", "fd00::1"];
export const TUNNEL = ["10.244.1.1", "fd10:1::1"];
export const VIP = ["10.96.0.1", "fd10:96::1"];
export const OUTSIDE = ["203.0.113.2", "2001:db8::2"];
const PEER = "192.168.0.2";
const SEED = 2606;

export const WAY = {
  pod: (number) => ({ origin: 0, link: number + 1 }),
  tunnel: { origin: 1, sender: PEER },
  uplink: { origin: 2, link: 9 },
  host: { origin: 3, isFromNode: true },
};

const ARRIVAL = struct({
  ...{ origin: U32, link: U32, sender: ADDRESS, owner: U32 },
  ...{ isForwarded: BOOL, isDecrypted: BOOL, isToGroup: BOOL, isFromNode: BOOL, isRouted: BOOL, isQuestion: BOOL },
});
const VERDICT = struct({
  ...{ reason: U32, tier: U16, rule: U16, audited: U32, to: LAYOUTS.ends, reporter: ADDRESS, via: ADDRESS, link: U32 },
  ...{ exit: U8, side: U8, flags: U8, isNew: BOOL },
});
const EXCHANGE = struct({ arrival: ARRIVAL, now: U32, verdict: array(VERDICT, 1) });
const UNSAID = { ...ARRIVAL.read(Buffer.alloc(ARRIVAL.size)) };

function verdictIn(exchange) {
  const verdict = VERDICT.read(exchange, EXCHANGE.offsets.verdict);
  return { ...verdict, reason: verdict.reason ? DROP_REASONS[verdict.reason] : undefined };
}

/** A node with three pods and one peer. */
class Core {
  now = 1000;
  #reconciler;

  async fill(tables) {
    this.#reconciler = new Reconciler({ stages: [{ name: "core", handlers: coreHandlers(tables) }] });
    await this.setRules([]);
    const routes = ["10.244.2.0/24", "fd10:2::/64"].map((prefix) => ({ prefix, path: "vxlan", mtu: 1400 }));
    const peer = { path: "vxlan", local: NODE[0], remote: PEER, mtu: 1400, mac: "66:00:00:00:00:02", routes };
    await this.set(
      "peer",
      peerRows({ ...peer, addresses: [PEER] }, { wireguard: 0, tunnel: 0, direct: ({ link = 0 }) => link }),
    );
    for (const number of PODS.keys()) await this.setPod(number);
    return this;
  }

  async set(owner, resources) {
    this.#reconciler.desired.set(owner, resources);
    const { failures } = await this.#reconciler.pass({ scope: "changes" });
    if (failures.length > 0) throw new Error(JSON.stringify(failures));
  }

  setRules(rules) {
    const settings = {
      overlay: { mode: "vxlan", vni: 4096, port: 4789 },
      masquerade: { enabled: true, except: [] },
      fragments: { timeoutSeconds: 30 },
    };
    const node = { self: { addresses: NODE, podCidrs: ["10.244.1.0/24", "fd10:1::/64"] }, settings, overhead: 50 };
    const site = {
      uplinks: [{ link: WAY.uplink.link, sourceOf: (family) => NODE[family === 4 ? 0 : 1] }],
      uplinkMtu: 1500,
      hostPrefixes: [`${NODE[0]}/32`, `${NODE[1]}/128`],
      hostHasTunnelAddresses: true,
    };
    return this.set("node", nodeRows(node, { rules, sparesOverlay: true }, site));
  }

  /** Has the core masquerade, as on VPP. */
  masquerade() {
    const rows = ["0.0.0.0/0", "::/0"].map((key, family) => masqueradeRow({ key, value: NODE[family] }));
    return this.set("masquerade", rows);
  }

  setPod(number, isolation, more = {}) {
    const pod = { slot: number + 1, addresses: PODS[number], containerId: `pod${number}`, ifName: "eth0", ...more };
    return this.set(`pod ${number}`, rowsOfPod({ pod, isolation }, WAY.pod(number).link));
  }

  /** Without backends, the frontend is removed. */
  setFrontend(frontend, backends, more = {}) {
    const rows = backends ? frontendResources({ ...frontend, backends, affinitySeconds: 0, ...more }) : [];
    return this.set(JSON.stringify(frontend), rows);
  }

  exchangeFor(way) {
    return EXCHANGE.pack({ arrival: { ...UNSAID, ...way }, now: this.now, verdict: [] });
  }
}

export const OUTCOMES = ["new", "kept", "damaged", "foreign"];

export class NativeCore extends Core {
  path = `${scratch()}/flows`;
  #calls;
  #shape;

  static async start(maxFlows = 4096) {
    const core = new NativeCore(maxFlows);
    core.open();
    const change = (name, key, value) => {
      if (core.#calls.change(name, key, value)) throw new Error(`the table ${name} has refused a row`);
    };
    const get = (name) => ({
      write: (key, value) => change(name, key, value),
      delete: (key) => change(name, key, null),
      forEach: async () => {},
      fingerprint: async () => "",
    });
    return core.fill({ get });
  }

  /** A library has one set of tables, so each core loads a copy of its own. */
  constructor(maxFlows) {
    super();
    copyFileSync(built("library"), `${this.path}.so`);
    const library = koffi.load(`${this.path}.so`);
    this.#shape = shapeFor(maxFlows);
    this.#calls = {
      open: library.func("int core_open(const char *, void *, const char *, const char *)"),
      change: library.func("int core_change(const char *, void *, void *)"),
      decide: library.func("void core_decide(void *, void *, uint32_t, uint32_t)"),
      reassemble: library.func("uint32_t core_reassemble(void *, void *, uint32_t)"),
      join: library.func("uint32_t core_join(void *, uint32_t, int)"),
      cut: library.func("uint32_t core_cut(void *, uint32_t, uint32_t, void *)"),
    };
    this.close = library.func("void core_close()");
    onTestFinished(() => this.close());
  }

  /** Opens the flow file as a new process would, and says what became of it. */
  open({ node = "a", boot = "first", seed = SEED, ...shape } = {}) {
    const bytes = LAYOUTS.flow_shape.pack({ ...this.#shape, ...shape, seed, generation: 1, unused: 0 });
    return OUTCOMES[this.#calls.open(this.path, bytes, node, boot)];
  }

  /** Returns the verdict, with the packet as it leaves. */
  decide(way, packet, version = packet[0] >> 4) {
    const [exchange, bytes] = [this.exchangeFor(way), Buffer.from(packet)];
    this.#calls.decide(exchange, bytes, bytes.length, version);
    return { ...verdictIn(exchange), bytes };
  }

  #room = Buffer.alloc(200_000);

  /** Returns the reason for a drop, or the datagram that this piece completes. */
  reassemble(way, piece) {
    const exchange = this.exchangeFor(way);
    piece.copy(this.#room);
    const length = this.#calls.reassemble(exchange, this.#room, piece.length);
    return length ? Buffer.from(this.#room.subarray(0, length)) : verdictIn(exchange).reason;
  }

  cut(packet, size) {
    const [end, packets] = [this.#calls.cut(packet, packet.length, size, this.#room), []];
    for (let at = 0; at < end; at += 4 + packets.at(-1).length)
      packets.push(Buffer.from(this.#room.subarray(at + 4, at + 4 + this.#room.readUInt32LE(at))));
    return packets;
  }

  /** Returns the packets, with those joined that can be. */
  join(packets) {
    const joined = [];
    for (const [position, packet] of packets.entries()) {
      const room = Buffer.allocUnsafeSlow(packet.length).fill(packet);
      const headers = this.#calls.join(room, room.length, Number(position === 0));
      if (headers) joined.at(-1).push(room.subarray(headers));
      else joined.push([room]);
    }
    return joined.map((parts) => Buffer.concat(parts));
  }

  async account(owner) {
    return (await readAccounts(this.path, [owner]))[0];
  }
}

/** The programs are loaded, and attached to nothing. The caller closes `object`. */
export class BpfTestCore extends Core {
  #output = Buffer.allocUnsafeSlow(20_000);

  static async start(maxFlows = 4096) {
    const core = new BpfTestCore();
    const load = { fragments: { enabled: true, entries: 8192 }, maxFlows, path: built("bpf") };
    core.object = (await loadDatapath(load, undefined)).object;
    const fds = core.object.mapFds();
    core.maps = new Maps({ open: (pin) => fds.get(mapNameOf(pin)) });
    const shape = { ...shapeFor(maxFlows), seed: SEED, generation: 1, unused: 0 };
    core.maps.get("flow_shape").write(u32(0), LAYOUTS.flow_shape.pack(shape));
    return core.fill(new BpfCore(core.maps, undefined));
  }

  /** Runs a program on a frame to the loopback device, which has the index 1 and a MAC of zeros. */
  run(program, packet, version = packet[0] >> 4) {
    const input = frame("00:00:00:00:00:00", packet);
    input.writeUInt16BE(version === 4 ? 0x0800 : 0x86dd, 12);
    const { result, length } = runProgram(this.object.programFd(program), input, this.#output);
    return { result, input, bytes: Buffer.from(this.#output.subarray(0, length)) };
  }

  decide(way, packet, version) {
    const exchange = this.exchangeFor(way);
    this.maps.get("exchanges").write(u32(0), exchange);
    const { result, bytes } = this.run("decide_for_test", packet, version);
    if (result !== 0) throw new Error("the kernel has refused to rewrite the packet");
    this.maps.get("exchanges").read(u32(0), exchange);
    return { ...verdictIn(exchange), bytes: bytes.subarray(14) };
  }
}
