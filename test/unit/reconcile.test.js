import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { defineKind, handle } from "../../src/reconcile/kind.ts";
import { Reconciler } from "../../src/reconcile/reconciler.ts";

const link = defineKind("link", ({ name }) => name);
const route = defineKind("route", ({ name }) => name);

/** A system in which routes hang on the link of their name, and go with it. */
function system() {
  const state = { link: new Map(), route: new Map(), log: [], unreadable: undefined };
  const handler = (kind) =>
    handle(kind, {
      list() {
        state.log.push(`list ${kind.kind}`);
        if (state.unreadable === kind) throw new Error("unreadable");
        return [...state[kind.kind].values()];
      },
      create(spec) {
        if (spec.value === "refused" || (kind === route && !state.link.has(spec.name))) throw new Error("refused");
        state.log.push(`create ${kind.kind} ${spec.name}`);
        state[kind.kind].set(spec.name, spec);
      },
      remove({ name }) {
        state.log.push(`remove ${kind.kind} ${name}`);
        state[kind.kind].delete(name);
        state.route.delete(name);
      },
    });
  return { state, reconciler: new Reconciler([handler(link), handler(route)]) };
}

const pair = (name, value = 0) => [link({ name, value }), route({ name })];

describe("the reconciler", () => {
  it("settles on any sequence of intents, whatever was deleted behind its back", async () => {
    const change = fc.record({
      name: fc.constantFrom("a", "b", "c"),
      value: fc.option(fc.nat(2)),
      drift: fc.boolean(),
    });
    const property = fc.asyncProperty(fc.array(change, { maxLength: 30 }), async (changes) => {
      const { state, reconciler } = system();
      const wanted = new Map();
      for (const { name, value, drift } of changes) {
        if (drift) state.route.clear();
        if (value === null) wanted.delete(name);
        else wanted.set(name, { name, value });
        reconciler.intent.set(name, value === null ? [] : pair(name, value));
        expect((await reconciler.pass({ full: drift })).failures).toEqual([]);
        expect(state.link).toEqual(wanted);
        expect(new Set(state.route.keys())).toEqual(new Set(wanted.keys()));
        expect(await reconciler.plan()).toEqual([]);
      }
    });
    await fc.assert(property, { seed: 1 });
  });

  it("adds before it removes, removes backwards, and reads nothing for a small change", async () => {
    const { state, reconciler } = system();
    reconciler.intent.set("owner", pair("old"));
    await reconciler.pass({ full: true });
    state.log.length = 0;
    reconciler.intent.set("owner", pair("new"));
    await reconciler.pass({ full: false });
    expect(state.log).toEqual(["create link new", "create route new", "remove route old", "remove link old"]);
  });

  it("tells a repair from a change of intent in the same pass", async () => {
    const { state, reconciler } = system();
    reconciler.intent.set("old", pair("old"));
    await reconciler.pass({ full: true });
    state.route.clear();
    reconciler.intent.set("new", pair("new"));
    const { steps } = await reconciler.pass({ full: true });
    expect(steps).toHaveLength(3);
    expect(steps.filter(({ repair }) => repair)).toMatchObject([{ action: "create", kind: "route", key: "old" }]);
  });

  it("prunes nothing after a failed read", async () => {
    const { state, reconciler } = system();
    state.link.set("stray", { name: "stray" });
    state.unreadable = route;
    expect((await reconciler.pass({ full: true })).failures).toMatchObject([{ kind: "route" }]);
    expect(state.link.has("stray")).toBe(true);
  });

  it("carries on past one owner's failure, unless that is fatal", async () => {
    for (const [fatal, routes] of [
      [undefined, ["good"]],
      [() => true, []],
    ]) {
      const { state, reconciler } = system();
      reconciler.intent.set("bad", pair("bad", "refused"));
      reconciler.intent.set("good", pair("good"));
      expect((await reconciler.pass({ full: true, fatal })).failures[0]).toMatchObject({ owner: "bad", key: "bad" });
      expect([...state.route.keys()]).toEqual(routes);
    }
  });

  it("lets a weak claim stand only while nothing else wants its key", async () => {
    const { state, reconciler } = system();
    reconciler.intent.set("pod", [link({ name: "x", value: "strong" })]);
    reconciler.intent.set("mirror", [link({ name: "x", value: "weak" })], true);
    await reconciler.pass({ full: true });
    expect(state.link.get("x").value).toBe("strong");
    reconciler.intent.set("pod", []);
    await reconciler.pass({ full: false });
    expect(state.link.get("x").value).toBe("weak");
  });
});
