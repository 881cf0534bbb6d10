import { afterEach, beforeEach, describe, expect, it, vi } from "vitest";
import { Sweeps } from "../../src/agent/resync-timer.ts";

/** The pause after each pass, given its CPU time. Both are in ms. */
async function pausesAfter(costs) {
  const due = vi.fn();
  const sweeps = new Sweeps(due);
  const pauses = [];
  for (const cost of costs) {
    vi.spyOn(process, "cpuUsage").mockReturnValue({ user: cost * 1000, system: 0 });
    await sweeps.pace(() => Promise.resolve());
    const start = Date.now();
    vi.advanceTimersToNextTimer();
    pauses.push(Date.now() - start);
  }
  expect(due).toHaveBeenCalledTimes(costs.length);
  return pauses;
}

const repeated = (cost) => Array(200).fill(cost);

describe("the pace of full passes", () => {
  beforeEach(() => vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout", "Date"] }));
  afterEach(() => {
    vi.useRealTimers();
    vi.restoreAllMocks();
  });

  it("stays at 3 s on a small node, some of whose passes are dear", async () => {
    const costs = repeated([400, 120, 170, 90, 60, 130, ...Array(6).fill(20)]).flat();
    expect(new Set(await pausesAfter(costs))).toEqual(new Set([3000]));
  });

  it("slows only a little when every pass is a little dear", async () => {
    const pause = (await pausesAfter(repeated(110))).at(-1);
    expect(pause).toBeGreaterThan(3000);
    expect(pause).toBeLessThan(5000);
  });

  it.each([1000, 2000, 4000])("keeps passes of %i ms under 0.7% of a core", async (cost) => {
    expect(cost / (await pausesAfter(repeated(cost))).at(-1)).toBeLessThan(0.007);
  });

  it("pauses 10 minutes at most, and is back at 3 s after one cheap pass", async () => {
    expect(await pausesAfter([60_000, 20])).toEqual([600_000, 3000]);
  });
});
