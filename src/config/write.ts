/** The config as a writer of the node model. */
import type { ClusterNode } from "../model/cluster.ts";
import { NodeModel, type NodeView } from "../model/node.ts";
import { forEachInSlices } from "../model/slices.ts";
import type { Config } from "./resolve.ts";

async function writeNodes(model: NodeModel, nodes: readonly ClusterNode[]): Promise<void> {
  const byName = new Map(nodes.map((node) => [node.name, node]));
  const names = new Set([model.settings.node, ...model.nodes.keys(), ...byName.keys()]);
  await forEachInSlices(names, (name) => model.setNode(name, byName.get(name)));
}

/** Makes the model say what `config` says. With `kubernetes`, the nodes and services are left to that writer. */
export async function writeConfig(model: NodeModel, { settings, policy, nodes, services }: Config): Promise<void> {
  model.setSettings(settings);
  model.policies.set("config", policy);
  if (settings.kubernetes) return;
  await writeNodes(model, nodes);
  const byName = new Map(services.map((service) => [service.name, service]));
  const names = new Set([...model.services.keys(), ...byName.keys()]);
  await forEachInSlices(names, (name) => model.services.set(name, byName.get(name)));
}

/** Returns the view that `model` would have after `writeConfig`, and leaves it as it is. */
export async function previewConfig(model: NodeModel, { settings, nodes }: Config): Promise<NodeView> {
  const scratch = new NodeModel(settings);
  await writeNodes(scratch, settings.kubernetes ? [...model.nodes.values()] : nodes);
  return scratch.view;
}
