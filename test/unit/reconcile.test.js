import fc from "fast-check";
import { afterEach, beforeEach, describe, expect, it, vi } from "vitest";
import { defineKind, handle } from "../../src/reconcile/kind.ts";
import { StepFailed } from "../../src/reconcile/outcome.ts";
import { Reconciler } from "../../src/reconcile/reconciler.ts";

const link = defineKind("link", ({ name }) => name);
const route = defineKind("route", ({ name }) => name);

/** A system in which a route hangs on the link that it names, or else on that of its own name, and goes with it. */
function system(more = () => ({})) {
  const state = { link: new Map(), route: new Map(), log: [], unreadable: undefined, refused: new Set() };
  const step = (action, { kind }, { name }) => {
    if (state.refused.has(`${action} ${kind} ${name}`)) throw new Error("refused");
    state.log.push(`${action} ${kind} ${name}`);
  };
  const put = (action, kind) => (spec) => {
    step(action, kind, spec);
    state[kind.kind].set(spec.name, spec);
  };
  const handler = (kind) =>
    handle(kind, {
      list() {
        state.log.push(`list ${kind.kind}`);
        if (state.unreadable === kind) throw new Error("unreadable");
        return [...state[kind.kind].values()];
      },
      create: put("create", kind),
      update: kind === route ? put("update", kind) : undefined,
      remove(spec) {
        step("remove", kind, spec);
        state[kind.kind].delete(spec.name);
        if (kind !== link) return;
        for (const { name, via = name } of state.route.values()) if (via === spec.name) state.route.delete(name);
      },
      ...more(state[kind.kind]),
    });
  const start = () =>
    new Reconciler({ stages: [link, route].map((kind) => ({ name: kind.kind, handlers: [handler(kind)] })) });
  const reconciler = start();
  const pass = (scope, options) => {
    state.log.length = 0;
    return reconciler.pass({ scope, ...options });
  };
  return { state, reconciler, desired: reconciler.desired, pass, start };
}

const pair = (name, value = 0) => [link({ name, value }), route({ name })];
/** A route of this name by way of a link of another. */
const via = (name, through) => [link({ name: through }), route({ name, via: through })];

beforeEach(() => vi.useFakeTimers({ toFake: ["performance"] }));
afterEach(() => vi.useRealTimers());

describe("the reconciler", () => {
  it("settles on any sequence of changes, whatever was deleted behind its back or refused for a while", async () => {
    const names = fc.constantFrom("a", "b", "c");
    const refusal = fc.tuple(fc.constantFrom("create", "update", "remove"), fc.constantFrom("link", "route"), names);
    const change = fc.record({
      name: names,
      value: fc.option(fc.nat(2)),
      drift: fc.boolean(),
      refusal: fc.option(refusal),
    });
    const property = fc.asyncProperty(fc.array(change, { maxLength: 30 }), async (changes) => {
      const { state, reconciler, desired, pass } = system();
      const wanted = new Map();
      for (const { name, value, drift, refusal: refused } of changes) {
        if (drift) state.route.clear();
        if (value === null) wanted.delete(name);
        else wanted.set(name, { name, value });
        desired.set(name, value === null ? [] : pair(name, value));
        state.refused = new Set(refused ? [refused.join(" ")] : []);
        await pass(drift ? "resync" : "changes");
        if (refused) continue;
        vi.advanceTimersByTime(16_000);
        expect((await pass("retries")).failures).toEqual([]);
        expect(state.link).toEqual(wanted);
        expect(new Set(state.route.keys())).toEqual(new Set(wanted.keys()));
        expect(await reconciler.plan()).toEqual([]);
      }
    });
    await fc.assert(property, { seed: 1, numRuns: 500 });
  });

  it("adds before it removes, removes backwards, and reads nothing for a small change", async () => {
    const { state, desired, pass } = system();
    desired.set("owner", pair("old"));
    await pass("full");
    desired.set("owner", pair("new"));
    await pass("changes");
    expect(state.log).toEqual(["create link new", "create route new", "remove route old", "remove link old"]);
  });

  it("tells a repair from a change of the desired state in the same pass", async () => {
    const { state, desired, pass } = system();
    desired.set("old", pair("old"));
    await pass("full");
    state.route.clear();
    desired.set("new", pair("new"));
    expect((await pass("full")).repairs).toMatchObject([{ action: "create", kind: "route", key: "old" }]);
    expect(new Set(state.route.keys())).toEqual(new Set(["new", "old"]));
  });

  it("lets a weak claim stand only while nothing else wants its key", async () => {
    const { state, desired, pass } = system();
    desired.set("mirror", [link({ name: "x", value: "weak" })], true);
    desired.set("pod", [link({ name: "x", value: "strong" })]);
    await pass("full");
    expect(state.link.get("x").value).toBe("strong");
    desired.set("pod", []);
    await pass("changes");
    expect(state.link.get("x").value).toBe("weak");
  });

  it("lists a kind in a resync only when its fingerprint has changed, and in a full pass always", async () => {
    const { state, desired, pass } = system((objects) => ({ fingerprint: () => JSON.stringify([...objects]) }));
    desired.set("owner", pair("a"));
    for (const scope of ["full", "resync", "resync"]) await pass(scope);
    expect(state.log).toEqual([]);
    state.route.clear();
    await pass("resync");
    expect(state.log).toEqual(["list route", "create route a"]);
    await pass("full");
    expect(state.log).toEqual(["list link", "list route"]);
  });

  it("checks one owner without listing what the others hold", async () => {
    const { state, reconciler, desired, pass } = system((objects) => ({ get: ({ name }) => objects.get(name) }));
    for (const name of ["a", "b"]) desired.set(name, pair(name));
    await pass("full");
    state.route.delete("a");
    state.log.length = 0;
    expect([await reconciler.check("a"), await reconciler.check("b"), state.log]).toEqual([["route a"], [], []]);
  });

  it("ends at its signal", async () => {
    const { state, desired, pass } = system();
    const ended = new AbortController();
    desired.set("owner", pair("a"));
    await expect(pass("full", { signal: ended.signal, onStep: () => ended.abort(new Error("lost")) })).rejects.toThrow(
      "lost",
    );
    expect(state.route.size).toBe(0);
  });
});

describe("a step that fails", () => {
  it("stops its owner and no other, until its retry succeeds", async () => {
    const { state, desired, pass } = system();
    for (const name of ["bad", "good"]) desired.set(name, pair(name));
    state.refused.add("create link bad");
    const { failures, stopped } = await pass("full");
    expect([failures, [...stopped.keys()]]).toMatchObject([[{ owner: "bad", key: "bad" }], ["bad"]]);
    expect([...state.route.keys()]).toEqual(["good"]);
    state.refused.clear();
    vi.advanceTimersByTime(500);
    expect((await pass("retries")).failures).toEqual([]);
    expect([...state.route.keys()]).toEqual(["good", "bad"]);
  });

  it("ends the pass if it is fatal", async () => {
    const { state, desired, pass } = system();
    for (const name of ["bad", "good"]) desired.set(name, pair(name));
    state.refused.add("create link bad");
    await expect(pass("full", { fatal: () => true })).rejects.toThrow(StepFailed);
    expect(state.route.size).toBe(0);
  });

  it.each(["create link new", "update route web"])("keeps what its owner still uses: %s", async (refused) => {
    const { state, desired, pass } = system();
    for (const name of ["web", "other"]) desired.set(name, via(name, "old"));
    await pass("full");
    state.refused.add(refused);
    desired.set("web", via("web", "new"));
    await pass("changes");
    // The other owner of the old link lets go of it only later.
    desired.set("other", []);
    for (const scope of ["changes", "full"]) await pass(scope);
    expect([...state.route.values()]).toEqual([{ name: "web", via: "old" }]);
    state.refused.clear();
    await pass("full");
    expect([[...state.link.keys()], [...state.route.values()]]).toEqual([["new"], [{ name: "web", via: "new" }]]);
  });

  it("keeps what an earlier agent made, while an object that may use it cannot be updated", async () => {
    const { state, desired, pass, start } = system();
    desired.set("web", via("web", "old"));
    await pass("full");
    const next = start();
    state.refused.add("create link new");
    next.desired.set("web", via("web", "new"));
    await next.pass({ scope: "full" });
    expect([...state.route.values()]).toEqual([{ name: "web", via: "old" }]);
  });

  it("stops every owner that shares its key", async () => {
    const { state, desired, pass } = system();
    for (const name of ["one", "two"]) desired.set(name, via(name, "shared"));
    state.refused.add("create link shared");
    expect([...(await pass("full")).stopped.keys()]).toEqual(["one", "two"]);
    expect(state.route.size).toBe(0);
  });

  it("keeps an object while what hangs on it cannot be removed", async () => {
    const { state, desired, pass } = system();
    desired.set("owner", pair("a"));
    await pass("full");
    state.refused.add("remove route a");
    desired.set("owner", []);
    await pass("changes");
    expect(state.link.has("a")).toBe(true);
  });

  it("costs its neighbours no reading and no attempt, however long it lasts", async () => {
    const { state, desired, pass } = system();
    desired.set("bad", pair("bad"));
    state.refused.add("create route bad");
    await pass("full");
    vi.advanceTimersByTime(60_000);
    desired.set("pod", pair("pod"));
    const { failures, attempted } = await pass("changes");
    expect([state.log, failures.length, attempted]).toEqual([["create link pod", "create route pod"], 1, []]);
  });

  it("is retried after a pause that doubles up to 16 s, and not before", async () => {
    const { state, reconciler, desired, pass } = system();
    desired.set("bad", pair("bad"));
    state.refused.add("create link bad");
    await pass("full");
    const pauses = [];
    for (let round = 0; round < 7; round++) {
      pauses.push(reconciler.nextRetryAt - performance.now());
      vi.advanceTimersByTime(pauses.at(-1) - 1);
      expect((await pass("resync")).attempted).toEqual([]);
      vi.advanceTimersByTime(1);
      expect((await pass("retries")).attempted).toHaveLength(1);
    }
    expect(pauses).toEqual([500, 1000, 2000, 4000, 8000, 16_000, 16_000]);
  });

  it("has what it left half done removed as soon as its owner goes", async () => {
    const { state, desired, pass } = system();
    desired.set("pod", pair("pod"));
    state.refused.add("create route pod");
    await pass("full");
    state.route.set("pod", { name: "pod", half: true });
    desired.set("pod", []);
    expect((await pass("changes")).failures).toEqual([]);
    expect(state.log).toEqual(["list route", "remove route pod", "remove link pod"]);
  });
});

describe("a kind that cannot be read", () => {
  it("has nothing pruned, and stops only the owners that wait for it", async () => {
    const { state, desired, pass } = system();
    await pass("full");
    state.link.set("stray", { name: "stray" });
    state.unreadable = route;
    desired.set("waits", pair("waits"));
    desired.set("free", [link({ name: "free" })]);
    const { failures, stopped } = await pass("full");
    expect([failures, [...stopped.keys()]]).toMatchObject([[{ kind: "route" }], ["waits"]]);
    expect([...state.link.keys()]).toEqual(["stray", "waits", "free"]);
    state.unreadable = undefined;
    vi.advanceTimersByTime(500);
    await pass("retries");
    expect([[...state.link.keys()], [...state.route.keys()]]).toEqual([["waits", "free"], ["waits"]]);
  });
});
