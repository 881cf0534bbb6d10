/** What the agent says of itself, in `status` and in the metrics. */
import { hostWarnings } from "../dataplane/preflight.ts";
import type { Sample } from "../model/sample.ts";
import type { Agent } from "./agent.ts";
import { healthOf } from "./health.ts";

const MAX_PROBLEMS = 100;

export function warningsOf({ model, host, supervisor, cluster }: Agent): string[] {
  const { warnings = [] } = supervisor.dataplane?.status() ?? {};
  const { settings, clusterNotices } = model;
  return [
    ...warnings,
    ...settings.notices,
    ...clusterNotices,
    ...(cluster?.warnings ?? []),
    ...hostWarnings(model, host),
  ];
}

export function statusOf(agent: Agent): object {
  const { model, supervisor } = agent;
  const { warnings: _, ...details } = supervisor.dataplane?.status() ?? {};
  const { self } = model.view;
  const { ready, problems } = healthOf(agent);
  return {
    ready,
    dataplane: supervisor.dataplane?.name ?? null,
    state: supervisor.state,
    reason: supervisor.reason,
    node: self.name,
    pid: process.pid,
    ...details,
    pods: Array.from(model.pods.values(), ({ workload, containerId, ifName, netns, addresses }) => ({
      ...workload,
      containerId,
      ifName,
      netns,
      addresses,
    })),
    peers: Array.from(model.peers.values(), ({ peer, remote }) => ({
      name: peer.name,
      address: remote,
      mac: peer.mac,
      podCidrs: peer.podCidrs,
    })),
    services: Array.from(model.services.values(), ({ name, clusterIPs, ports }) => ({
      name,
      clusterIPs,
      ports: ports.map(({ port, nodePort, backends }) => ({ port, nodePort, backends: backends.length })),
    })),
    tunnelMac: self.mac,
    ...(agent.cluster && { cluster: { ageSeconds: agent.cluster.contact.ageSeconds } }),
    problems: problems.slice(0, MAX_PROBLEMS),
    warnings: warningsOf(agent),
  };
}

export async function metricsOf(agent: Agent): Promise<string> {
  const { model } = agent;
  const gauge = (name: string, help: string, value: number): Sample => ({ name, help, labels: {}, value });
  const { ready, blockers, problems } = healthOf(agent);
  const age = agent.cluster?.contact.ageSeconds ?? 0;
  const own = [
    gauge("ready", "1 if the node is ready", Number(ready)),
    gauge("network_unavailable", "1 while a new pod would get no working network", Number(blockers.length > 0)),
    gauge("problems", "Problems that status lists", problems.length),
    gauge("cluster_state_age_seconds", "For how long the API server has not been heard", age),
    gauge("dataplane_losses_total", "Times that the dataplane died or hung", agent.supervisor.losses),
    gauge("config_refused", "1 while the config file is refused", Number(agent.refusedReload !== undefined)),
    gauge("pods", "Pods on this node", model.pods.size),
    gauge("peers", "Nodes that it has a tunnel to", model.peers.size),
    gauge("services", "Services that it translates", model.services.size),
  ];
  return agent.metrics.text(own, (await agent.supervisor.dataplane?.samples()) ?? []);
}
