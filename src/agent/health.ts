/** Ready means that traffic passes. This decides whether it does, and lists what is wrong. */

import { hostWarnings } from "../dataplane/preflight.ts";
import { podRangeProblems, uplinkProblem } from "../dataplane/traffic-problems.ts";
import type { ClusterContact } from "../model/cluster.ts";
import type { Finding } from "../model/findings.ts";
import { findings } from "../model/findings.ts";
import type { Health } from "../model/health.ts";
import { interfaceName, refusalOf } from "../model/network.ts";
import { NodeModel } from "../model/node.ts";
import { memifProblems } from "../model/pod.ts";
import type { AgentView } from "./view.ts";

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
function keyProblems({ key, model }: AgentView): string[] {
  const listed = model.settings.kubernetes ? undefined : model.view.self.publicKey;
  const differs = listed && key.publicKey && listed !== key.publicKey;
  const stale = `nodes lists another publicKey for this node than that of its key, ${key.publicKey}. Correct it on every node.`;
  return [key.problem ?? [], differs ? stale : []].flat();
}

/** Says why no dataplane runs. */
function absenceOf({ supervisor, hasBeenReady }: AgentView): Finding[] {
  const isFirstStart = !hasBeenReady && supervisor.losses === 0;
  return isFirstStart
    ? findings("agent-starting", supervisor.waitsFor ?? "the dataplane is starting", { expected: true })
    : findings("dataplane-down", supervisor.waitsFor ?? "the dataplane is not running");
}

function encryptionProblems({ sync, refusedReload, model }: AgentView): string[] {
  const isRefused = refusedReload?.asksToEncrypt && !model.settings.wireguard.enabled;
  const reason = isRefused ? refusedReload.reason : sync?.builder.cannotEncrypt;
  return reason ? [`the node is asked to encrypt, and cannot: ${reason}`] : [];
}

/** Says why pods' traffic does not pass as it should. */
export function outagesOf(agent: AgentView): Finding[] {
  const { model, supervisor, sync, cni } = agent;
  const [main] = supervisor.dataplane?.uplinkNames ?? [];
  return distinct([
    ...findings("uplink-down", main && uplinkProblem(main)),
    ...(sync ? findings("node-setup-failed", sync.nodeProblems) : absenceOf(agent)),
    ...findings("dataplane-stalled", supervisor.dataplane?.stall),
    ...findings("cannot-encrypt", encryptionProblems(agent)),
    ...findings("no-pod-range", podRangeProblems(model)),
    ...findings("cni-config", cni.problems),
  ]);
}

/** Of the findings that have one message, the first is kept. */
function distinct(all: readonly Finding[]): Finding[] {
  const seen = new Set<string>();
  return all.filter(({ message }) => !seen.has(message) && seen.add(message));
}

const interfaceProblems = ({ interfaces, settings }: NodeModel): string[] =>
  [...interfaces.values()].flatMap((each) => {
    const refusal = refusalOf(each, settings);
    return refusal ? `the interface ${interfaceName(each)} is cut off: ${refusal}` : [];
  });

export function healthOf(agent: AgentView): Health {
  const { model, supervisor, sync, refusedReload } = agent;
  const outages = outagesOf(agent);
  const contact = agent.cluster?.contact;
  const pods = [...model.pods.values()];
  const refused =
    refusedReload && `the config file was refused, and the one before it still runs: ${refusedReload.reason}`;
  return {
    ready: agent.isServing && outages.length === 0 && (contact?.ageSeconds ?? 0) < STALE_SECONDS,
    findings: distinct([
      ...outages,
      // Without the policies no new pod is connected, but the running ones are served. So that leaves the node ready.
      ...findings("policies-forbidden", model.policyKnowledge.refusal),
      ...findings("second-uplink-down", supervisor.dataplane?.uplinkNames.slice(1).map(uplinkProblem)),
      ...findings("config-refused", refused),
      ...findings("api-server-away", contact && contactProblems(contact)),
      ...(sync?.problems ?? []),
      ...findings("wireguard-key", keyProblems(agent)),
      ...findings("record-unwritable", agent.records.problems),
      ...findings("share-exhausted", agent.shortages.problems),
      ...findings("health-check-port", agent.healthChecks.problems),
      ...findings(
        "memif-closed",
        pods.flatMap((pod) => memifProblems(pod, model.settings.memif.namespaces)),
      ),
      ...findings("interface-cut-off", interfaceProblems(model)),
      ...findings("not-announced", agent.announcer.problem),
      ...findings("dns-not-held", agent.nameRules.problem),
      ...findings("policies-stale", model.policyKnowledge.problems),
      ...model.clusterFaults,
      ...agent.isolation.faults(),
    ]),
  };
}

export function warningsOf({ model, host, supervisor, cluster, sync }: AgentView): Finding[] {
  return [
    ...(supervisor.dataplane?.diagnosis.warnings() ?? []),
    ...findings("setting-ignored", model.settings.notices),
    ...findings("kubernetes-write-refused", cluster?.warnings),
    ...findings("node-address", hostWarnings(model, host)),
    ...findings("peer-path", sync?.builder.paths.warnings),
  ];
}
