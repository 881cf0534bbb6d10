import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { CLUSTERS, countsOf, knownFailures, outcomesIn, surprises } from "../conformance/verdict.js";
import { ROOT } from "../rig/machine.js";

const LIST = `
- { cause: a fault, fails: [vpp], tests: [Services one] }
- { cause: no SCTP, cannotRun: [ebpf, vpp, mixed], tests: [Services two] }`;

const spec = (name, State, message) => ({
  ContainerHierarchyTexts: ["[sig-network] Services"],
  LeafNodeType: "It",
  LeafNodeText: `${name} [Conformance]`,
  State,
  Failure: message && { Message: message },
});

function judge(cluster, specs, whole = true) {
  const outcomes = outcomesIn([{ SpecReports: [...specs, spec("not selected", "skipped")] }]);
  const known = knownFailures(LIST, cluster);
  return { found: surprises(outcomes, known, whole), counts: countsOf(outcomes, known) };
}

describe("the verdict on Kubernetes' tests", () => {
  const [fails, passes] = [spec("one", "failed", "timed out"), spec("one", "passed")];
  const skips = spec("two", "skipped", "no SCTP");

  it("accepts what the list says", () => {
    expect(judge("vpp", [fails, skips, spec("three", "passed")])).toEqual({
      found: [],
      counts: { passed: 1, failed: 1, cannotRun: 1 },
    });
    expect(judge("mixed", [passes, skips]).found).toEqual([]);
  });

  it.each([
    ["a failure off the list", "ebpf", [fails, skips], /^failed, and is not on the list: Services one\n +timed out$/],
    ["a pass on it", "vpp", [passes, skips], /^passed, but is on the list: Services one$/],
    ["a skip off it", "ebpf", [spec("one", "skipped", "why"), skips], /^skipped, and is not on the list/],
    ["a test that was cut short", "ebpf", [spec("one", "timedout", "late"), skips], /^failed, and is not on/],
    ["an entry that names no test", "vpp", [fails], /^is on the list, but did not run: Services two$/],
  ])("refuses %s", (_, cluster, specs, message) => {
    expect(judge(cluster, specs).found).toEqual([expect.stringMatching(message)]);
  });

  it("refuses a run of no tests", () => {
    expect(judge("ebpf", [], false).found).toEqual(["no test ran"]);
  });

  it("reads the committed list, and refuses an entry without a cause", () => {
    const text = readFileSync(`${ROOT}test/conformance/known-failures.yaml`, "utf8");
    for (const cluster of Object.keys(CLUSTERS)) expect(() => knownFailures(text, cluster)).not.toThrow();
    expect(() => knownFailures("- { fails: [vpp], tests: [one] }", "vpp")).toThrow("cause");
  });
});
