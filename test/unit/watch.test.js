import { PassThrough, Readable } from "node:stream";
import { expect, it } from "vitest";
import { ApiError } from "../../src/kube/client.ts";
import { ClusterState } from "../../src/kube/state.ts";
import { watchCluster } from "../../src/kube/watch.ts";

const TOLERATED = ["configmaps", "namespaces", "networkpolicies", "pods", "servicecidrs"];

/** Gives what has been listed by the time that the cluster counts as known. `refuses` gets a collection and its try. */
async function listedWhenKnown(refuses) {
  const [tries, listed, stopping] = [new Map(), [], new AbortController()];
  async function get(path, { watch }) {
    const name = path.split("/").at(-1);
    tries.set(name, (tries.get(name) ?? 0) + 1);
    if (refuses(name, tries.get(name))) throw new ApiError(403, "forbidden");
    if (watch) return new PassThrough();
    listed.push(name);
    return Readable.from([JSON.stringify({ items: [], metadata: { resourceVersion: "1" } })]);
  }
  const listener = { signal: stopping.signal, changed: () => stopping.abort(), contact: () => {} };
  const memory = { state: new ClusterState("a"), bookmarks: new Map() };
  await watchCluster({ get }, { node: "a", networkPolicy: true }, memory, listener);
  return listed.filter((name) => TOLERATED.includes(name)).sort((one, other) => one.localeCompare(other));
}

it("does not go on without policies and service ranges because a starting API server has refused them", async () => {
  expect(await listedWhenKnown((_name, attempt) => attempt === 1)).toEqual(TOLERATED);
});

it("goes on without them where a server that serves Nodes refuses them", async () => {
  expect(await listedWhenKnown((name) => TOLERATED.includes(name))).toEqual([]);
});
