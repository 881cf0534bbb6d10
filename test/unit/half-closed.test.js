import { describe, expect, it } from "vitest";
import { HalfClosed } from "../../src/service/half-closed.ts";

const fin = (key, end, acknowledged) => ({ key, end, acknowledged, isReset: false });
const reset = (key, end, acknowledged) => ({ key, end, acknowledged, isReset: true });
const FIRST = fin("there", 100, 500);

function dueAfter(...segments) {
  const connections = new HalfClosed();
  for (const segment of segments) connections.note(segment, 0);
  return connections.takeDue(2000);
}

describe("the half-closed connections", () => {
  it("are those with a FIN from one end, however often it is sent", () => {
    expect(dueAfter(FIRST, FIRST)).toEqual([FIRST]);
    expect(dueAfter(FIRST, fin("other", 7, 9), reset("third", 1, 2))).toHaveLength(2);
  });

  it.each([
    ["a FIN that acknowledges the first", fin("back", 900, 101)],
    ["a FIN at the same moment", fin("back", 900, 100)],
    ["a FIN that crosses data", fin("back", 500, 50)],
    ["a reset from the other end", reset("back", 900, 101)],
    ["a reset from a socket that is gone", reset("back", 500)],
    ["a reset from the same end", reset("there", 101)],
  ])("do not include one that is ended by %s", (_name, second) => expect(dueAfter(FIRST, second)).toEqual([]));

  it("are paired where the sequence numbers wrap", () => {
    expect(dueAfter(fin("there", 2 ** 32 - 1, 5), fin("back", 9, 0))).toEqual([]);
  });

  it("are reminded of for an hour, and not once cnat must have forgotten them", () => {
    const [kept, stalled] = [new HalfClosed(), new HalfClosed()];
    for (const each of [kept, stalled]) each.note(FIRST, 0);
    let last = 0;
    for (let now = 0; now < 4_000_000; now += 250) {
      if (kept.takeDue(now).length === 0) continue;
      expect(now - last).toBeLessThan(2000);
      last = now;
    }
    expect(last).toBe(3_600_000);
    expect([stalled.takeDue(6000), stalled.takeDue(8000)]).toEqual([[], []]);
  });

  it("are at most 4,096, and are not pushed out by connections that close as usual", () => {
    const connections = new HalfClosed();
    const many = (now) =>
      Array.from({ length: 5000 }, (_, n) => connections.note(fin(`${n}`, 1000 + 4 * n, 1e9 + n), now));
    connections.note(FIRST, 0);
    many(1500);
    expect(connections.takeDue(2000)).toEqual([FIRST]);
    expect(connections.takeDue(3500)).toHaveLength(4096);
  });
});
