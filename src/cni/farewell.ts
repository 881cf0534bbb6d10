/**
 * A runtime cannot delete a pod without a CNI plugin to call. So where pods remain at an uninstall, the plugin stays, with
 * a config under which it only answers DEL. It crosses each pod off a list, and soon after the last it removes itself.
 */
import { mkdirSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import type { Pod } from "../model/pod.ts";
import { type CniFolders, FAREWELL, PLUGIN, placeNetwork, placePlugin, withdrawNetwork } from "./install.ts";

/** The container has the host's folders below /host, and the plugin runs on the host. */
const onHost = (path: string): string => resolve(path).replace(/^\/host(?=\/)/, "");

export function leaveFarewell({ binDir, confDir }: CniFolders, pods: readonly Pod[]): void {
  const network = join(confDir, FAREWELL.network);
  placePlugin(binDir);
  mkdirSync(join(binDir, FAREWELL.pods), { recursive: true });
  for (const { containerId } of pods) writeFileSync(join(binDir, FAREWELL.pods, containerId), "");
  placeNetwork(network, [{ type: PLUGIN, uninstalled: onHost(network) }]);
  withdrawNetwork(confDir);
}
