/** From the config file to the node model. */
import { loadConfig } from "../config/load.ts";
import { fillPlaceholders } from "../config/placeholders.ts";
import type { Config } from "../config/resolve.ts";
import { writeConfig } from "../config/write.ts";
import { LocalNode } from "../dataplane/local-node.ts";
import { lastKnownCluster } from "../kube/follow.ts";
import type { ClusterState } from "../kube/state.ts";
import { NodeModel } from "../model/node.ts";
import type { UplinkConfig } from "../model/settings.ts";
import { busOf, nameUplinks } from "../uplink/matching.ts";

/** Adds to a config what only the node and the cluster can tell. `running` has the uplinks of a running agent. */
export async function completeConfig(
  config: Config,
  local: LocalNode,
  cluster: ClusterState | undefined,
  running?: readonly UplinkConfig[],
): Promise<Config> {
  const named = await nameUplinks(config.settings, () => local.takeover, running);
  const values = { busOf: (name: string): string => busOf(name, local.takeover), annotations: cluster?.annotations };
  return { ...config, settings: fillPlaceholders(named, values) };
}

export async function modelOf(config: Config, local: LocalNode, cluster: ClusterState | undefined): Promise<NodeModel> {
  const complete = await completeConfig(config, local, cluster);
  const model = new NodeModel(complete.settings);
  await writeConfig(model, complete);
  await cluster?.writeTo(model);
  return model;
}

/** What a command that only looks at the node works with. */
export interface Survey {
  readonly config: Config;
  readonly model: NodeModel;
  readonly local: LocalNode;
}

/** Reads the file, the cluster's last known state and the host. */
export async function survey(file: string): Promise<Survey> {
  const config = loadConfig(file);
  const { runDir, kubernetes, node } = config.settings;
  const local = new LocalNode(runDir);
  const model = await modelOf(config, local, kubernetes && (await lastKnownCluster(local.records, node)));
  await local.host.refresh();
  return { config, model, local };
}
