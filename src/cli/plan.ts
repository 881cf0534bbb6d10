import { assess } from "../dataplane/choice.ts";
import type { Dataplane } from "../dataplane/contract.ts";
import { DesiredStateBuilder } from "../dataplane/desired-state-builder.ts";
import { inspectEbpf } from "../dataplane/ebpf/dataplane.ts";
import { inspectVpp } from "../dataplane/vpp/provider.ts";
import { Host } from "../linux/host.ts";
import { inPod } from "../linux/pod-link.ts";
import { RunPaths } from "../model/paths.ts";
import { type Config, Problems } from "../model/settings.ts";
import { PodStore } from "../pod/store.ts";

/** The intent of `config` beside the dataplane that `run` would choose, opened for reading only. */
export async function inspecting<T>(
  config: Config,
  action: (convergence: DesiredStateBuilder, host: Host) => Promise<T>,
): Promise<T> {
  const paths = new RunPaths(config.runDir);
  const host = Host.read();
  const { dataplane: name, problems } = await assess(config, paths, host);
  if (problems.length > 0) throw new Problems(problems);
  const dataplane: Dataplane = name === "vpp" ? await inspectVpp(config, host, paths) : inspectEbpf(config, paths);
  try {
    const pods = new Map([...new PodStore(paths).pods].filter(([, pod]) => inPod(pod, () => true)));
    host.refresh(true);
    return await action(new DesiredStateBuilder(dataplane, config, host, pods), host);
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
