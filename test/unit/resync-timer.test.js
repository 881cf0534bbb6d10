import { afterEach, beforeEach, describe, expect, it, vi } from "vitest";
import { ResyncTimer } from "../../src/agent/resync-timer.ts";

/** What falls due after `arrange`, and after how many milliseconds. */
function nextAfter(arrange) {
  const due = vi.fn();
  arrange(new ResyncTimer(due));
  const start = Date.now();
  vi.runAllTimers();
  return [due.mock.calls.flat(), Date.now() - start];
}

describe("the pace of reading the dataplane back", () => {
  beforeEach(() => vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout", "Date", "performance"] }));
  afterEach(() => vi.useRealTimers());

  it.each([
    [100, 3100],
    [10_000, 13_000],
    [1_000_000, 27_000],
  ])("pauses a node of %i resources for %i ms", (resources, pause) => {
    expect(nextAfter((timer) => timer.schedule(resources))).toEqual([["resync"], pause]);
  });

  it("makes one full pass at once for many requests", () => {
    const request = (timer) => [1, 2, 3].map(() => timer.requestFullPass());
    expect(nextAfter(request)).toEqual([["full"], 0]);
  });

  it("rests after a full pass, also for a request that came during it", () => {
    const during = (timer) => [timer.requestFullPass(), timer.noteFullPass(500)];
    const after = (timer) => [timer.noteFullPass(500), timer.requestFullPass()];
    for (const arrange of [during, after]) expect(nextAfter(arrange)).toEqual([["full"], 2000]);
  });

  it("asks for nothing once it is stopped", () => {
    expect(nextAfter((timer) => [timer.schedule(1), timer.requestFullPass(), timer.stop()])).toEqual([[], 0]);
  });
});
