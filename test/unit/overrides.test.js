import { describe, expect, it } from "vitest";
import { bandwidthOf } from "../../src/cni/capabilities.ts";
import { parseConfig } from "../../src/config/load.ts";
import { ClusterState } from "../../src/kube/state.ts";

const FLEET = `
node: a
kubernetes: {}
uplinks: [{ name: eth0 }]
vpp: { manager: external }
overrides:
  - nodeSelector: { example.com/fast: true }
    Config: { DataPlane: vpp, uplinks: [{ name: eth1, driver: dpdk }], VPP: { workers: 2 } }
  - nodeSelector: { example.com/fast: "true", node-role.kubernetes.io/edge: }
    config: { vpp: { workers: 4 } }
`;
const settingsFor = (labels, text = FLEET) => parseConfig(text, {}, { labels }).settings;

describe("overrides", () => {
  it("apply to the nodes that have all their labels, and the later one wins", () => {
    const fast = { "example.com/fast": "true" };
    expect(settingsFor({ "example.com/Fast": "true" })).toMatchObject({
      dataplane: "auto",
      uplinks: [{ name: "eth0" }],
    });
    expect(settingsFor(fast)).toMatchObject({
      dataplane: "vpp",
      uplinks: [{ name: "eth1" }],
      vpp: { manager: "external", workers: 2 },
    });
    expect(settingsFor({ ...fast, "node-role.kubernetes.io/edge": "" }).vpp.workers).toBe(4);
  });

  it("give the clean file's result with CRLF and a BOM", () => {
    const labels = { "example.com/fast": "true" };
    expect(settingsFor(labels, `\uFEFF${FLEET.replaceAll("\n", "\r\n")}`)).toEqual(settingsFor(labels));
  });

  it("may be all that names an uplink, and a node that none is for is refused", () => {
    const text = FLEET.replace("uplinks: [{ name: eth0 }]", "uplinks: []");
    expect(settingsFor({ "example.com/fast": "true" }, text).uplinks).toMatchObject([{ name: "eth1" }]);
    expect(() => settingsFor({}, text)).toThrow("name the interface");
  });

  it.each([
    ["workers: 4", "workers: many", "overrides[1].config: vpp.workers: expected a whole number"],
    ["DataPlane: vpp", "datapain: vpp", 'Did you mean "dataplane"'],
    ["DataPlane: vpp", "runDir: /run/other", "runDir cannot differ between nodes"],
    ["example.com/fast: true", "two words: true", "is not the name of a label"],
    ["kubernetes: {}", "", "labels come from Kubernetes"],
  ])("are refused on every node with %s as %j", (from, to, message) =>
    expect(() => settingsFor({}, FLEET.replace(from, to))).toThrow(message),
  );
});

describe("a config on Kubernetes", () => {
  const facts = { podCidrs: ["10.244.0.0/16"], serviceCidrs: ["10.96.0.0/12"] };
  const read = (text) => parseConfig(`node: a\nuplinks: [{ name: eth0 }]\n${text}`, {}, facts);

  it("takes the ranges that it leaves out from the cluster", () => {
    expect(read("kubernetes: {}").settings).toMatchObject(facts);
    expect(read("kubernetes: {}\nCluster: { ServiceCIDRs: [] }").settings).toMatchObject({
      ...facts,
      serviceCidrs: [],
    });
    expect(read("").settings.serviceCidrs).toEqual([]);
  });

  it("takes service ranges that repeat or contain one another once", () => {
    const state = new ClusterState("a");
    state.put("kubeadm", "config", { pods: [], services: ["10.0.0.0/24"] });
    expect(state.facts.serviceCidrs).toEqual(["10.0.0.0/24"]);
    for (const [name, range] of ["10.96.1.0/24", "10.96.0.0/16", "10.96.0.0/16"].entries())
      state.put("serviceCidrs", String(name), { pods: [], services: [range] });
    expect(state.facts.serviceCidrs).toEqual(["10.96.0.0/16"]);
  });

  it("has the kubelet among its failsafes, unless it lists its own", () => {
    const failsafes = (text) => read(text).policy.failsafes.includes("kubelet");
    expect(["kubernetes: {}", "kubernetes: {}\nfailsafes: [ssh]", ""].map(failsafes)).toEqual([true, false, false]);
  });
});

it.each([{ ingressRate: -1 }, { egressRate: "1M" }, { egressRate: 999 }, { ingressRate: 1e16 }, { egressBurst: -1 }])(
  "refuses the bandwidth %j by name",
  (limits) => expect(() => bandwidthOf(limits)).toThrow(/^bandwidth is not valid: (in|e)gress(rate|burst): /),
);
