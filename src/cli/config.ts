import { fillPlaceholders } from "../config/placeholders.ts";
import type { ClusterState } from "../kube/state.ts";
import type { Config, UplinkConfig } from "../model/settings.ts";
import { nameUplinks } from "../uplink/matching.ts";

/** A config as it was read, with what only the node and the cluster can tell. */
export function completeConfig(
  config: Config,
  cluster: ClusterState | undefined,
  running?: readonly UplinkConfig[],
): Config {
  const named = fillPlaceholders(nameUplinks(config, running), cluster?.annotations);
  return cluster?.over(named) ?? named;
}
