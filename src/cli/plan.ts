import { requireFit } from "../agent/choice.ts";
import { Convergence } from "../agent/convergence.ts";
import { PodStore } from "../agent/pod-store.ts";
import { inspectVpp } from "../agent/vpp-lifecycle.ts";
import { Host } from "../linux/host.ts";
import { inPod } from "../linux/pod-link.ts";
import type { Config } from "../model/config.ts";
import { RunPaths } from "../model/paths.ts";

export async function plan(config: Config, json: boolean): Promise<number> {
  const paths = new RunPaths(config.runDir);
  const host = Host.read();
  await requireFit(config, paths, host);
  const dataplane = await inspectVpp(paths);
  try {
    const pods = new Map([...new PodStore(paths).pods].filter(([, pod]) => inPod(pod, () => true)));
    const steps = await new Convergence(dataplane, config, host, pods).reconciler.plan();
    if (json) console.log(JSON.stringify({ dataplane: dataplane.name, steps }));
    else for (const { action, kind, key } of steps) console.log(`${action} ${kind} ${key}`);
    return 0;
  } finally {
    dataplane.close();
  }
}
