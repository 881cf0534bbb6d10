import { assess } from "../agent/choice.ts";
import { Convergence } from "../agent/convergence.ts";
import type { Dataplane } from "../agent/dataplane.ts";
import { inspectEbpf } from "../agent/ebpf-node.ts";
import { PodStore } from "../agent/pod-store.ts";
import { inspectVpp } from "../agent/vpp-lifecycle.ts";
import { Host } from "../linux/host.ts";
import { inPod } from "../linux/pod-link.ts";
import { type Config, Problems } from "../model/config.ts";
import { RunPaths } from "../model/paths.ts";

/** The intent of `config` beside the dataplane that `run` would choose, opened for reading only. */
export async function inspecting<T>(
  config: Config,
  action: (convergence: Convergence, host: Host) => Promise<T>,
): Promise<T> {
  const paths = new RunPaths(config.runDir);
  const host = Host.read();
  const { dataplane: name, problems } = await assess(config, paths, host);
  if (problems.length > 0) throw new Problems(problems);
  const dataplane: Dataplane = name === "vpp" ? await inspectVpp(config, host, paths) : inspectEbpf(config, paths);
  try {
    const pods = new Map([...new PodStore(paths).pods].filter(([, pod]) => inPod(pod, () => true)));
    host.refresh(true);
    return await action(new Convergence(dataplane, config, host, pods), host);
  } finally {
    dataplane.close();
  }
}

export function plan(config: Config, json: boolean): Promise<number> {
  return inspecting(config, async ({ dataplane, reconciler }) => {
    const steps = await reconciler.plan();
    if (json) console.log(JSON.stringify({ dataplane: dataplane.name, steps }));
    else for (const { action, kind, key } of steps) console.log(`${action} ${kind} ${key}`);
    return 0;
  });
}
