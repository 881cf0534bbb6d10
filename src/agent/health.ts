/** Ready means that traffic passes. This decides whether it does, and lists what is wrong. */
import { podRangeProblems, uplinkProblem } from "../dataplane/traffic-problems.ts";
import type { ClusterContact } from "../model/cluster.ts";
import type { Health } from "../model/health.ts";
import { hostPortProblems } from "../model/pod.ts";
import type { Agent } from "./agent.ts";

/** A node that has not heard from the API server for this long no longer knows where services and peers are. */
const STALE_SECONDS = 300;
/** An API server's restart is over sooner than this. */
const AWAY_SECONDS = 10;

function contactProblems({ failure, ageSeconds }: ClusterContact): string[] {
  if (failure === undefined || ageSeconds < AWAY_SECONDS) return [];
  // The age itself is left out, so that the problem keeps its words and makes one Event.
  const age = ageSeconds < STALE_SECONDS ? "out of date" : `more than ${STALE_SECONDS / 60} minutes old`;
  return [`the cluster's state is ${age}, and services and peers stay as last known: ${failure}`];
}

/** On Kubernetes the agent publishes its key itself. */
function keyProblems({ key, model }: Agent): string[] {
  const listed = model.settings.kubernetes ? undefined : model.view.self.publicKey;
  const differs = listed && key.publicKey && listed !== key.publicKey;
  const stale = `nodes lists another publicKey for this node than that of its key, ${key.publicKey}. Correct it on every node.`;
  return [key.problem ?? [], differs ? stale : []].flat();
}

export function healthOf(agent: Agent): Health {
  const { model, supervisor, sync, refusedReload } = agent;
  const [main, ...others] = supervisor.dataplane?.uplinkNames.map(uplinkProblem) ?? [];
  const stopped = supervisor.waitsFor ?? "the dataplane is not running";
  const found = [...(sync ? sync.nodeProblems : [stopped]), main ?? [], podRangeProblems(model), agent.cni.problems];
  const blockers = [...new Set(found.flat())];
  const contact = agent.cluster?.contact;
  const faults = [...model.clusterFaults, ...agent.isolation.faults(supervisor.dataplane?.name !== "vpp")];
  const problems = [
    ...blockers,
    ...others.flatMap((problem) => problem ?? []),
    ...(refusedReload === undefined
      ? []
      : [`the config file was refused, and the one before it still runs: ${refusedReload}`]),
    ...(contact ? contactProblems(contact) : []),
    ...(supervisor.dataplane?.problems ?? []),
    ...(sync?.problems ?? []),
    ...keyProblems(agent),
    ...agent.shortages.problems,
    ...agent.healthChecks.problems,
    ...Array.from(model.pods.values(), hostPortProblems).flat(),
    ...model.policyKnowledge.problems,
    ...faults.map(({ message }) => message),
  ];
  const ready = agent.isAnnounced && blockers.length === 0 && (contact?.ageSeconds ?? 0) < STALE_SECONDS;
  return { ready, blockers, problems: [...new Set(problems)], faults };
}
