import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { encode, streamEncode } from "dns-packet";
import { expect, it, onTestFinished } from "vitest";
import { NodeModel } from "../../src/model/node.ts";
import { cutUp } from "../../src/policy/names/fragments.ts";
import { answerIn, MessageReader } from "../../src/policy/names/messages.ts";
import { MAX_RESOLUTIONS, Resolutions } from "../../src/policy/names/resolutions.ts";
import { RecordStore } from "../../src/store/records.ts";
import { fragments, ip, payloadOf, udp } from "../rig/packets.js";
import { Random } from "../rig/random.js";

const record = (type, name, data, ttl = 60) => ({ type, name, data, ttl });
const response = (name, ...answers) => ({ type: "response", questions: [{ type: "A", name }], answers });

it("follows CNAMEs in any order and case, and believes no record that the question does not lead to", () => {
  const message = response(
    "WWW.example.com",
    record("A", "edge.cdn.test", "192.0.2.1"),
    record("AAAA", "edge.cdn.test", "2001:db8:0::1"),
    record("A", "bank.test", "192.0.2.66"),
    record("CNAME", "www.example.com", "Edge.cdn.test", 5),
  );
  expect(answerIn(encode(message))).toEqual({
    name: "www.example.com",
    addresses: ["192.0.2.1", "2001:db8::1"],
    seconds: 5,
  });
});

it("learns nothing from a query, a circle of CNAMEs, or a message that is cut short", () => {
  const whole = encode(response("a.test", record("A", "a.test", "192.0.2.1")));
  const messages = [
    encode({ ...response("a.test", record("A", "a.test", "192.0.2.1")), type: "query" }),
    encode(response("a.test", record("CNAME", "a.test", "b.test"), record("CNAME", "b.test", "a.test"))),
    ...Array.from(whole.keys(), (length) => whole.subarray(0, length)),
  ];
  expect(answerIn(whole).addresses).toEqual(["192.0.2.1"]);
  expect(messages.flatMap((message) => answerIn(message)?.addresses ?? [])).toEqual([]);
});

const FLOW = { protocol: 6, source: "10.96.0.10", sourcePort: 53, destination: "10.244.1.2", destinationPort: 4000 };

function segment(sequence, data, flags = 0x10) {
  const headers = Buffer.alloc(40);
  headers[0] = 0x45;
  headers.writeUInt32BE(sequence >>> 0, 24);
  headers.set([0x50, flags], 32);
  return Buffer.concat([headers, data]);
}

const NAMES = ["a.test", "b.test", "c.test"];
const STREAM = Buffer.concat(NAMES.map((name) => streamEncode(response(name, record("A", name, "192.0.2.1")))));

it.each([1, 2, 3])("finds each message of a TCP stream once, however it is cut and repeated, with seed %i", (seed) => {
  const [random, reader, start] = [new Random(seed), new MessageReader(), 2 ** 32 - 30];
  const found = reader.read(segment(start - 1, Buffer.alloc(0), 0x12), FLOW);
  for (let sent = 0; sent < STREAM.length; ) {
    const from = sent - random.below(Math.min(sent, 5) + 1);
    sent += 1 + random.below(40);
    found.push(...reader.read(segment(start + from, STREAM.subarray(from, sent)), FLOW));
  }
  expect(found.map((message) => answerIn(message).name)).toEqual(NAMES);
});

it("learns nothing from a TCP stream whose start it has not seen", () => {
  expect(new MessageReader().read(segment(1, STREAM), FLOW)).toEqual([]);
});

it("bounds what one pod is told without touching another's, and keeps both over a restart", () => {
  const root = mkdtempSync(`${tmpdir()}/names-`);
  onTestFinished(() => rmSync(root, { recursive: true }));
  const start = () => {
    const model = new NodeModel({ node: "a", overlay: {}, wireguard: {} });
    return { model, resolutions: new Resolutions(model, new RecordStore({ root })) };
  };
  const first = start().resolutions;
  first.note("quiet", { name: "a.test", addresses: ["192.0.2.1"], seconds: 60 });
  for (let count = 0; count <= MAX_RESOLUTIONS; count++)
    first.note("greedy", { name: `${count}.test`, addresses: ["192.0.2.2"], seconds: 60 });
  first.save();
  const { model, resolutions } = start();
  resolutions.publish();
  expect(model.resolutions.get("quiet")).toEqual([{ name: "a.test", address: "192.0.2.1" }]);
  expect(model.resolutions.get("greedy")).toHaveLength(MAX_RESOLUTIONS);
  expect(model.resolutions.get("greedy")[0].name).toBe("1.test");
});

it("cuts an answer that its pod cannot take whole, and a fragment of one, as a sender would have", () => {
  const [v4, v6] = [
    { from: "10.96.0.10", to: "10.244.1.2" },
    { from: "fd10:96::a", to: "fd10:244::2" },
  ].map((ends) => udp(ends, 53, 4000, payloadOf(3001)));
  expect(cutUp(ip(v4), 1450)).toEqual(fragments(v4, 1450));
  expect(fragments(v4, 1620).flatMap((piece) => cutUp(piece, 820))).toEqual(fragments(v4, 820));
  const pieces = cutUp(ip(v6), 1450);
  const id = pieces[0].subarray(44, 48);
  expect(pieces).toEqual(fragments(v6, 1450).map((piece) => piece.fill(id, 44, 48)));
});
