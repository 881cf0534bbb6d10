import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { parseConfig } from "../../src/config/load.ts";
import { joinService, slimNode, slimService, slimSlice } from "../../src/kube/objects.ts";
import { ClusterState } from "../../src/kube/state.ts";
import { nodeObject, serviceObjects } from "../rig/kubernetes.js";

const CONFIG = parseConfig(
  "{ node: n0, uplinks: [{ name: eth0 }], kubernetes: {}, cluster: { serviceCidrs: [10.96.0.0/12] } }",
);

describe("the cluster's state", () => {
  const node = (n, address) => ({
    ...slimNode(
      nodeObject({ name: `n${n}`, addresses: [`192.168.0.${address}`], podCidrs: [`10.244.${n}.0/24`] }),
      "n0",
    ),
    created: n,
  });
  const byName = ({ tunnels }) => new Map(tunnels.map(({ peer, local, remote }) => [peer.name, `${local} ${remote}`]));

  it("comes out the same change by change as all at once, and names every peer that changed", () => {
    const events = fc.array(fc.tuple(fc.nat(5), fc.option(fc.nat(3), { nil: undefined })), { maxLength: 30 });
    const property = fc.property(events, (list) => {
      const state = new ClusterState("n0");
      let config = state.over(CONFIG);
      for (const [n, address] of list) {
        state.put("nodes", `n${n}`, address === undefined ? undefined : node(n, address));
        const [next, { peers }] = state.advance(config);
        const [before, after] = [byName(config), byName(next)];
        const changed = [...before.keys(), ...after.keys()].filter((name) => before.get(name) !== after.get(name));
        expect([...peers]).toEqual(expect.arrayContaining(changed));
        expect(after).toEqual(byName(new ClusterState("n0", state.stored).over(CONFIG)));
        config = next;
      }
    });
    fc.assert(property, { seed: 8, numRuns: 100 });
  });

  it("gives an address to the newer of two Nodes", () => {
    const nodes = [node(0, 1), node(2, 9), node(1, 9)].map((each) => [each.name, each]);
    expect([...byName(new ClusterState("n0", { nodes }).over(CONFIG)).keys()]).toEqual(["n2"]);
  });

  it("names a service that is outside the service ranges, and leaves it out", () => {
    const state = new ClusterState("n0");
    state.put("services", "default/web", slimService(serviceObjects("web", 1, [])[0]));
    const { services, notices } = state.over(CONFIG);
    expect([services.size, notices.at(-1)]).toEqual([0, expect.stringContaining("fd10:96::1:1 is outside")]);
  });
});

it("uses terminating backends only where none is ready", () => {
  const slice = (address, conditions) => slimSlice(serviceObjects("web", 1, [{ addresses: [address] }], conditions)[1]);
  const [ready, leaving] = [
    slice("10.244.1.2", {}),
    slice("10.244.1.3", { ready: false, serving: true, terminating: true }),
  ];
  const backends = (...slices) =>
    joinService(slimService(serviceObjects("web", 1, [])[0]), slices).ports[0].backends.map(({ address }) => address);
  expect([backends(ready, leaving), backends(leaving)]).toEqual([["10.244.1.2"], ["10.244.1.3"]]);
});

describe("a Service that is marked for no proxy, or for another", () => {
  const [service] = serviceObjects("web", 1, []);
  const labelled = (labels) => slimService({ ...service, metadata: { ...service.metadata, labels } });

  it.each([
    ["service.kubernetes.io/headless", ""],
    ["service.kubernetes.io/service-proxy-name", "other"],
    ["service.kubernetes.io/service-proxy-name", ""],
  ])("is left alone with %s=%j", (label, value) => {
    expect(labelled({ app: "web" })).toMatchObject({ clusterIPs: ["10.96.1.1", "fd10:96::1:1"] });
    expect(labelled({ [label]: value })).toBeUndefined();
  });
});
