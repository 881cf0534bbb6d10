import { mkdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { DamagedRecord, RecordStore } from "../../src/store/records.ts";
import { scratch } from "../rig/mock-vpp.js";

const FIRST = { migrations: [], vital: true };
const SECOND = { ...FIRST, migrations: [({ name }) => ({ names: [name] })] };
const THIRD = { ...FIRST, migrations: [...SECOND.migrations, ({ names }) => ({ names, count: names.length })] };

function store() {
  const folder = scratch();
  const records = new RecordStore({ root: `${folder}/run`, spare: (name) => `${folder}/spare-${name}` });
  records.write(FIRST, "a.json", { name: "a" });
  return { records, path: records.pathOf("a.json") };
}

describe("the record store", () => {
  it("keeps a record whose spare cannot be written, and says so", () => {
    const records = new RecordStore({ root: scratch(), spare: (name) => `/dev/null/${name}` });
    const warnings = [];
    records.warn = (message) => warnings.push(message);
    records.write(FIRST, "a.json", { name: "a" });
    expect([records.read(FIRST, "a.json"), warnings]).toEqual([{ name: "a" }, [expect.stringContaining("spare copy")]]);
  });

  it("brings a record of any earlier format up to date", () => {
    const { records } = store();
    records.write(SECOND, "b.json", { names: ["b", "c"] });
    expect(["a.json", "b.json"].map((name) => records.read(THIRD, name))).toEqual([
      { names: ["a"], count: 1 },
      { names: ["b", "c"], count: 2 },
    ]);
  });

  it("refuses a newer format of one type, and still reads another type", () => {
    const { records } = store();
    records.write(SECOND, "b.json", { names: [] });
    expect(() => records.read(FIRST, "b.json")).toThrow("has format 2");
    expect(records.read(FIRST, "a.json")).toEqual({ name: "a" });
  });

  it.each([
    ["cut short", (path) => truncateSync(path, 30)],
    ["edited", (path) => writeFileSync(path, readFileSync(path, "utf8").replace('"a"', '"b"'))],
    ["a folder", (path) => [rmSync(path), mkdirSync(path)]],
  ])("calls a record damaged that is %s, and has its spare", (_, damage) => {
    const { records, path } = store();
    damage(path);
    expect(() => records.read(FIRST, "a.json")).toThrow(DamagedRecord);
    expect(records.readSpare(FIRST, "a.json")).toEqual({ name: "a" });
    records.remove(FIRST, "a.json");
    expect([records.read(FIRST, "a.json"), records.readSpare(FIRST, "a.json")]).toEqual([undefined, undefined]);
  });

  it("passes over a record of an earlier boot", () => {
    const { records, path } = store();
    writeFileSync(path, readFileSync(path, "utf8").replace(/"bootId":"[^"]+"/, '"bootId":"other"'));
    expect(records.read(FIRST, "a.json")).toBeUndefined();
  });

  it("writes the same bytes in slices as at once", async () => {
    const { records, path } = store();
    await records.writeInSlices(FIRST, "b.json", ['{"name"', ':"a"}']);
    expect(readFileSync(records.pathOf("b.json"), "utf8")).toBe(readFileSync(path, "utf8"));
  });
});
