import { expect, it } from "vitest";
import { slimClusterPolicy } from "../../src/kube/cluster-policy.ts";
import { slimPolicy } from "../../src/kube/policy-objects.ts";
import { withResolutions } from "../../src/model/network-policy.ts";
import { describeRuling } from "../../src/model/ruling.ts";
import { Isolations } from "../../src/policy/isolation.ts";
import { rulingFor } from "../../src/policy/verdict.ts";
import { clusterPolicyObject } from "../rig/policy-cases.js";

const EVERYWHERE = [{ networks: ["0.0.0.0/0"] }];
const DENY_EGRESS = slimPolicy({ spec: { podSelector: {}, policyTypes: ["Egress"] } });

/** Returns a function that gives the ruling on a pod's TCP to an address. */
function podUnder(spec, { prepare = () => {}, resolved } = {}) {
  const isolations = new Isolations();
  isolations.setNamespace("x", {});
  isolations.setLocal("x/a", {
    namespace: "x",
    object: { uid: "a", created: 0, labels: {}, addresses: [], ports: [] },
  });
  isolations.setClusterPolicy("rules", slimClusterPolicy(clusterPolicyObject("rules", spec)));
  prepare(isolations);
  const { egress } = withResolutions(isolations.takeChanges().get("x/a"), resolved);
  return (peer, port = 80) => rulingFor(egress, "egress", { peer, protocol: 6, port });
}

it.each([
  ["a field of a rule", { to: EVERYWHERE, when: "monday" }],
  ["a kind of peer", { to: [{ serviceAccounts: {} }] }],
  ["an empty peer, which is what an older CRD leaves of a newer one", { to: [{}] }],
  ["a protocol", { to: EVERYWHERE, protocols: [{ icmp: {} }] }],
])("fails closed for %s that it does not know, and says so", (_, rule) => {
  const verdicts = ["Accept", "Deny", "Pass"].map((action) => podUnder({ egress: [{ action, ...rule }] })("192.0.2.1"));
  expect(verdicts.map((each) => each?.verdict)).toEqual([undefined, "denied", "denied"]);
  expect(slimClusterPolicy(clusterPolicyObject("p", { egress: [{ action: "Deny", ...rule }] })).faults).toEqual([
    expect.stringMatching(/^egress\[0\]: .* is not understood, so the rule denies everything$/),
  ]);
});

it("selects nodes by their labels", () => {
  const judge = podUnder(
    { egress: [{ name: "no-masters", action: "Deny", to: [{ nodes: { matchLabels: { master: "yes" } } }] }] },
    {
      prepare(isolations) {
        isolations.setLabelledNode("a", { labels: { master: "yes" }, addresses: ["192.0.2.1"] });
        isolations.setLabelledNode("b", { labels: {}, addresses: ["192.0.2.2"] });
      },
    },
  );
  expect(describeRuling(judge("192.0.2.1"))).toBe('Admin ClusterNetworkPolicy rules, egress[0] "no-masters"');
  expect(judge("192.0.2.2")).toBeUndefined();
});

it("lets audit mode weaken a NetworkPolicy, and never the Admin tier", () => {
  const judge = podUnder(
    { egress: [{ action: "Deny", to: [{ networks: ["192.0.2.0/24"] }] }] },
    {
      prepare(isolations) {
        isolations.setNamespace("x", {}, true);
        isolations.setPolicy("x/closed", DENY_EGRESS);
      },
    },
  );
  expect([judge("192.0.2.1").verdict, judge("198.51.100.1").verdict]).toEqual(["denied", "audited"]);
});

it("keeps the Baseline tier's denials in audit mode, and logs what only that tier accepts", () => {
  const egress = [
    { action: "Accept", to: [{ networks: ["192.0.2.1/32"] }] },
    { action: "Deny", to: [{ networks: ["192.0.2.0/24"] }] },
  ];
  const prepare = (isolations) => {
    isolations.setNamespace("x", {}, true);
    isolations.setPolicy("x/closed", DENY_EGRESS);
  };
  const judge = podUnder({ tier: "Baseline", egress }, { prepare });
  expect(["192.0.2.1", "192.0.2.2", "198.51.100.1"].map((peer) => judge(peer))).toMatchObject([
    { verdict: "audited" },
    { verdict: "denied", tier: "Baseline" },
    { verdict: "audited" },
  ]);
});

it("opens the addresses of a name, and takes a wildcard for one or more whole labels", () => {
  const names = ["example.com", "www.example.com", "a.b.example.com", "badexample.com", "exact.test", "sub.exact.test"];
  const resolved = names.map((name, place) => ({ name, address: `192.0.2.${place}` }));
  const egress = [
    { action: "Accept", to: [{ domainNames: ["*.Example.com.", "exact.test"] }] },
    { action: "Deny", to: EVERYWHERE },
  ];
  const judge = podUnder({ egress }, { resolved });
  expect(resolved.filter(({ address }) => judge(address).verdict === "allowed").map(({ name }) => name)).toEqual([
    "www.example.com",
    "a.b.example.com",
    "exact.test",
  ]);
});
