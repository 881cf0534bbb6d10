/** What the agent says of itself, in `status` and in the metrics. */
import { hostWarnings } from "../dataplane/preflight.ts";
import type { Sample } from "../model/sample.ts";
import type { Agent } from "./agent.ts";

const MAX_PROBLEMS = 100;

function problemsOf({ refusedReload, sync }: Agent): string[] {
  const reload =
    refusedReload === undefined
      ? []
      : [`the config file was refused, and the one before it still runs: ${refusedReload}`];
  return [...reload, ...(sync?.problems ?? [])];
}

export function warningsOf({ model, host, supervisor }: Agent): string[] {
  const { warnings = [] } = supervisor.dataplane?.status() ?? {};
  return [...warnings, ...model.settings.notices, ...model.clusterNotices, ...hostWarnings(model, host)];
}

export function statusOf(agent: Agent): object {
  const { model, supervisor } = agent;
  const { warnings: _, ...details } = supervisor.dataplane?.status() ?? {};
  const { self } = model.view;
  return {
    ready: agent.ready,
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
    problems: problemsOf(agent).slice(0, MAX_PROBLEMS),
    warnings: warningsOf(agent),
  };
}

export async function metricsOf(agent: Agent): Promise<string> {
  const { model } = agent;
  const gauge = (name: string, help: string, value: number): Sample => ({ name, help, labels: {}, value });
  const own = [
    gauge("ready", "1 if the node is ready", Number(agent.ready)),
    gauge("problems", "Problems that status lists", problemsOf(agent).length),
    gauge("config_refused", "1 while the config file is refused", Number(agent.refusedReload !== undefined)),
    gauge("pods", "Pods on this node", model.pods.size),
    gauge("peers", "Nodes that it has a tunnel to", model.peers.size),
    gauge("services", "Services that it translates", model.services.size),
  ];
  return agent.metrics.text(own, (await agent.supervisor.dataplane?.samples()) ?? []);
}
