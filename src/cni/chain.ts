/** What the plugins that are chained after tapwright's cannot do. Any other works as it does after any main plugin. */
import type { Pod } from "../model/pod.ts";
import type { ChainedPlugin } from "../model/settings.ts";

function problemOf({ bandwidth }: Pick<Pod, "bandwidth">, plugin: ChainedPlugin): string | undefined {
  const has = (...keys: string[]): boolean => keys.some((key) => plugin[key]);
  if (plugin.type === "bandwidth" && (bandwidth || has("ingressRate", "egressRate")))
    return "shapes the host's end of a veth, which the pod's packets do not pass. tapwright honours the bandwidth annotations itself";
  if (plugin.type === "tuning" && has("mac", "mtu"))
    return "sets a MAC or an MTU, and the dataplane relies on its own. Its other settings work";
  return undefined;
}

/** Names a chained plugin that would fail for this pod, or leave it without a working network. */
export function chainProblem(pod: Pick<Pod, "bandwidth">, chained: readonly ChainedPlugin[]): string | undefined {
  for (const plugin of chained) {
    const problem = problemOf(pod, plugin);
    if (problem) return `the chained plugin ${plugin.type} ${problem}. Take that out of the network's config.`;
  }
  return undefined;
}
