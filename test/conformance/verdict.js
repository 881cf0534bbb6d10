/** Holds the outcome of Kubernetes' tests against the list of those that are known not to pass. */
import { parse } from "yaml";
import { z } from "zod";

export const CLUSTERS = { ebpf: ["ebpf", "ebpf"], vpp: ["vpp", "vpp"], mixed: ["ebpf", "vpp"] };

const clusters = z.array(z.enum(Object.keys(CLUSTERS))).default([]);
const KNOWN = z.array(
  z.strictObject({
    cause: z.string().min(1),
    fails: clusters,
    cannotRun: clusters,
    tests: z.array(z.string()).min(1),
  }),
);
const STATES = ["fails", "cannotRun"];

/** For one cluster, what the list says of each test that is on it. */
export function knownFailures(text, cluster) {
  const known = new Map();
  for (const entry of KNOWN.parse(parse(text))) {
    for (const state of STATES.filter((each) => entry[each].includes(cluster))) {
      for (const name of entry.tests) {
        if (known.has(name)) throw new Error(`listed twice for the ${cluster} cluster: ${name}`);
        known.set(name, state);
      }
    }
  }
  return known;
}

/** A test's name without the labels that upstream appends and reorders. */
const nameOf = ({ ContainerHierarchyTexts, LeafNodeText }) =>
  [...(ContainerHierarchyTexts ?? []), LeafNodeText]
    .join(" ")
    .replace(
      /\s*\[(sig-network|Conformance|NodeConformance|LinuxOnly|Slow|Serial|Disruptive|Beta|Feature[^\]]*)\]/g,
      "",
    )
    .trim();

/** The tests of a Ginkgo report that were selected, each with `passed`, `failed` or `skipped`. */
export function outcomesIn([{ SpecReports }]) {
  // Ginkgo also calls a test skipped that was not selected. One that skipped itself gives a reason.
  const selected = SpecReports.filter(
    ({ LeafNodeType, State, Failure }) => LeafNodeType === "It" && (State !== "skipped" || Failure),
  );
  return selected.map((spec) => ({
    name: nameOf(spec),
    state: ["passed", "skipped"].includes(spec.State) ? spec.State : "failed",
    conformance: JSON.stringify([spec.LeafNodeLabels, spec.ContainerHierarchyLabels]).includes('"Conformance"'),
    message: spec.Failure?.Message.trim().split("\n")[0].slice(0, 200),
  }));
}

/** Every way in which the run differs from the list. A run of only some tests is not `whole`. */
export function surprises(outcomes, known, whole) {
  const differing = outcomes.flatMap(({ name, state, message }) => {
    const listed = known.get(name);
    if (state === "passed") return listed ? `passed, but is on the list: ${name}` : [];
    return listed ? [] : `${state}, and is not on the list: ${name}\n    ${message}`;
  });
  const ran = new Set(outcomes.map(({ name }) => name));
  const absent = whole ? [...known.keys()].filter((name) => !ran.has(name)) : [];
  return [
    ...(outcomes.length === 0 ? ["no test ran"] : []),
    ...differing,
    ...absent.map((name) => `is on the list, but did not run: ${name}`),
  ];
}

export function countsOf(outcomes, known) {
  const cannotRun = outcomes.filter(({ name, state }) => state !== "passed" && known.get(name) === "cannotRun").length;
  const passed = outcomes.filter(({ state }) => state === "passed").length;
  return { passed, failed: outcomes.length - passed - cannotRun, cannotRun };
}
