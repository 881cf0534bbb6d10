/** The flow file, and the core's C under sanitizers: fuzzed, raced and killed. */
import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { promisify } from "node:util";
import { describe, expect, it } from "vitest";
import { LAYOUTS, TABLE_LAYOUT } from "../../src/flow/generated/layouts.ts";
import { built } from "../core/build.js";
import { NativeCore, PODS, VIP, WAY } from "../rig/core.js";
import { ROOT } from "../rig/machine.js";
import { scratch } from "../rig/mock-vpp.js";
import { ip, payloadOf, udp } from "../rig/packets.js";

/** Clang 14's sanitizers cannot start where Linux spreads mappings over 32 bits. */
const run = (name, ...args) => promisify(execFile)("setarch", ["--addr-no-randomize", built(name), ...args]);

describe("under ASan and UBSan", () => {
  it("takes a seeded run of the fuzzer", async () => {
    const { stderr } = await run(
      "fuzz",
      "-seed=2606",
      "-runs=20000",
      "-len_control=0",
      "-max_len=1024",
      `-artifact_prefix=${scratch()}/`,
    );
    expect(stderr).toContain("Done 20000 runs");
  });

  it("mixes up no flows and loses no connection while four writers race", async () => {
    const { answered } = JSON.parse((await run("writers", "race", `${scratch()}/flows`, "30")).stdout);
    expect(answered).toBeGreaterThan(5000);
  });

  it("opens the file whole after each kill of a writer, some of which were halfway", async () => {
    const { unfinished } = JSON.parse((await run("writers", "kill", `${scratch()}/flows`, "600")).stdout);
    expect(unfinished).toBeGreaterThan(0);
  });
});

describe("the flow file", () => {
  const [client, server] = PODS.map(([address]) => address);

  async function withFlow() {
    const core = await NativeCore.start();
    await core.setFrontend({ address: VIP[0], port: 53, protocol: 17 }, [{ address: server, port: 5353 }]);
    const ask = () => core.decide(WAY.pod(0), ip(udp({ from: client, to: VIP[0] }, 4000, 53, payloadOf(9))));
    expect(ask().isNew).toBe(true);
    return { core, ask };
  }

  const edit = (change) => (path) => writeFileSync(path, change(readFileSync(path)));

  it.each([
    ["as it was", "kept", () => {}],
    ["of another boot", "new", () => ({ boot: "second" })],
    ["of another size", "new", () => ({ records: 5000 })],
    ["of another node", "foreign", () => ({ node: "b" })],
    ["of another layout", "foreign", edit((bytes) => bytes.fill(99, 8, 9))],
    ["that is empty", "damaged", (path) => truncateSync(path)],
    ["that is cut short", "damaged", (path) => truncateSync(path, statSync(path).size - 1)],
    ["that is something else", "damaged", edit((bytes) => payloadOf(bytes.length))],
    ["with noise for records", "damaged", edit((bytes) => Buffer.concat([bytes.subarray(0, -8192), payloadOf(8192)]))],
  ])("%s is %s", async (_, outcome, prepare) => {
    const { core, ask } = await withFlow();
    core.close();
    const options = prepare(core.path);
    const before = readFileSync(core.path);
    expect(core.open(options)).toBe(outcome);
    expect(ask()).toMatchObject({ isNew: outcome !== "kept", to: { destination: server } });
    const aside = `${core.path}.aside`;
    expect(existsSync(aside) && readFileSync(aside).equals(before)).toBe(["foreign", "damaged"].includes(outcome));
  });

  it("is done without where it cannot be made", async () => {
    const { core, ask } = await withFlow();
    mkdirSync(`${core.path}.new`);
    expect([core.open({ boot: "second" }), existsSync(core.path)]).toEqual(["new", false]);
    expect([ask().isNew, ask().isNew]).toEqual([true, false]);
  });
});

it("has the layouts that its layout numbers stand for", () => {
  const numberIn = (file, name) =>
    Number(new RegExp(`#define ${name} (\\d+)`).exec(readFileSync(`${ROOT}src/flow/core/${file}`, "utf8"))[1]);
  const layouts = Object.entries(LAYOUTS).map(([name, { size, offsets }]) => [name, size, offsets]);
  // If the digest changes, raise the number of the layout that did, and then put the new digest here.
  expect({
    tables: [numberIn("tables.h", "TABLE_LAYOUT"), TABLE_LAYOUT],
    flows: numberIn("records.h", "FLOW_LAYOUT"),
    digest: createHash("sha256").update(JSON.stringify(layouts)).digest("hex").slice(0, 16),
  }).toEqual({ tables: [3, 3], flows: 1, digest: "b8bd7fb80e311716" });
});
