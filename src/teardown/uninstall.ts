/** `tapwright uninstall` releases the node, and removes all that tapwright has left on it. */
import { existsSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { leaveFarewell } from "../cni/farewell.ts";
import { type CniFolders, FAREWELL, uninstallCni } from "../cni/install.ts";
import { LocalNode } from "../dataplane/local-node.ts";
import { releaseNode } from "../dataplane/release.ts";
import { ignoring } from "../linux/libc.ts";
import { machineProblems } from "../linux/process/privileges.ts";
import { withLog } from "../log/log.ts";
import { markNode } from "../manager/mark-node.ts";
import type { Log } from "../model/log.ts";
import type { RunPaths } from "../model/paths.ts";
import { Problems } from "../model/problems.ts";
import { holdersOf } from "../store/lock-holder.ts";
import { stopAgentAndLock } from "./stop-agent.ts";

/** Kubernetes stops the manager's pod at about the time that it starts this one. */
const MANAGER_MS = 60_000;
/** A runDir may be a folder that holds other things too, so only these are removed from it. */
const OWN_FILES =
  /^(pods|interfaces|devices|vpp|rescue|lock|guard\.log|wireguard\.key|(manager|monitor|standby)\.lock|(agent|cni|manager)\.sock|(cluster|config|cni|failure|isolation|kubernetes|names|ranges)\.json(\.new)?)$/;

/** A manager that still ran would mark the node again for the lack of an agent. */
async function awaitManagersEnd({ managerLock }: RunPaths, log: Log): Promise<void> {
  const deadline = performance.now() + MANAGER_MS;
  if (holdersOf(managerLock).length > 0) log.info("waiting for the VPP manager to be stopped");
  while (holdersOf(managerLock).length > 0) {
    if (performance.now() > deadline) throw new Problems(["the VPP manager still runs. Stop it, and uninstall again."]);
    await sleep(100);
  }
}

export function uninstall(runDir: string, file: string, folders: CniFolders): Promise<number> {
  if (machineProblems().length > 0) throw new Problems(machineProblems());
  const local = new LocalNode(runDir);
  const { paths } = local;
  return withLog({ logLevel: "info" }, async (log) => {
    await awaitManagersEnd(paths, log);
    const unlock = await stopAgentAndLock(paths, log);
    try {
      const store = await releaseNode(local, log);
      for (const pod of await store.vanished()) store.remove(pod);
      const pods = [...store.pods.values()];
      if (pods.length > 0) leaveFarewell(folders, pods);
      // An earlier run may have left the plugin for pods whose records it then removed.
      if (!existsSync(join(folders.binDir, FAREWELL.pods))) uninstallCni(folders);
      else log.info("the CNI plugin stays until the last of its pods has been deleted, and then removes itself");
      await markNode(paths, file, undefined).catch((error: Error) =>
        log.warn(`cannot take the condition NetworkUnavailable off the Node: ${error.message}`),
      );
      for (const name of ignoring(["ENOENT"], () => readdirSync(paths.root)) ?? [])
        if (OWN_FILES.test(name)) rmSync(join(paths.root, name), { recursive: true, force: true });
      return 0;
    } finally {
      unlock();
    }
  });
}
