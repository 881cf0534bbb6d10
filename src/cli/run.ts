/** `tapwright run` puts the agent together from its parts, and runs it. */
import { once } from "node:events";
import { Agent } from "../agent/agent.ts";
import { serveHttp } from "../agent/http.ts";
import { withLog } from "../agent/log.ts";
import { keepHeapSmall } from "../agent/memory.ts";
import { serve } from "../agent/socket.ts";
import { statusOf, warningsOf } from "../agent/status.ts";
import { answerPlugin } from "../cni/request.ts";
import { loadConfig } from "../config/load.ts";
import type { Config } from "../config/resolve.ts";
import { reloadOnChange } from "../config/watch.ts";
import { assess } from "../dataplane/assess.ts";
import { EbpfProvider } from "../dataplane/ebpf/provider.ts";
import { LocalNode } from "../dataplane/local-node.ts";
import { hostProblems } from "../dataplane/preflight.ts";
import { VppProvider } from "../dataplane/vpp/provider.ts";
import { releaseVpp } from "../dataplane/vpp/release.ts";
import { ClusterFollower, lastKnownCluster } from "../kube/follow.ts";
import { ClusterState } from "../kube/state.ts";
import { machineProblems } from "../linux/privileges.ts";
import { shieldFromSignals } from "../linux/signals.ts";
import type { Log } from "../model/log.ts";
import type { NodeModel } from "../model/node.ts";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";
import { PodStore } from "../pod/store.ts";
import { lock, lockNamespace } from "../store/lock.ts";
import { noteRunningConfig } from "../store/running-config.ts";
import { modelOf, survey } from "./config.ts";
import { reloader } from "./reload.ts";

const WAITING = { ready: false, dataplane: null, reason: "waiting for the API server" };
/** A VPP that nobody watches may hold the NIC for this long while the API server does not answer. */
const UNWATCHED_MS = 10_000;

/** Resolves once the cluster's state is whole, from the record or from the server, or else at the signal. */
async function followCluster(
  settings: Settings,
  local: LocalNode,
  log: Log,
  signal: AbortSignal,
): Promise<ClusterFollower> {
  const known = await lastKnownCluster(local.records, settings.node);
  const follower = new ClusterFollower(known ?? new ClusterState(settings.node), local.records, log);
  const listed = new AbortController();
  await follower.start(settings, () => listed.abort());
  if (known) return follower;
  log.info("waiting for the API server");
  const wait = async (...limits: AbortSignal[]): Promise<void> => {
    const over = AbortSignal.any([listed.signal, signal, ...limits]);
    if (!over.aborted) await once(over, "abort");
  };
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), local.vppProcess.pids().length > 0 ? UNWATCHED_MS : 0);
  await wait(patience.signal);
  clearTimeout(timer);
  // The server cannot be reached by a NIC that is parked with a dead or hung VPP.
  if (!listed.signal.aborted) await releaseVpp(local, log).catch((error: Error) => log.error(error.message));
  await wait();
  // This comes before the takeover, which the next start may have to finish without the server.
  if (listed.signal.aborted) await follower.save();
  return follower;
}

function createAgent(model: NodeModel, local: LocalNode, log: Log): Agent {
  const { host } = local;
  let warned = false;
  const agent: Agent = new Agent({
    model,
    host,
    log,
    store: new PodStore(local.records, model.pods),
    providers: { vpp: new VppProvider(local, log), ebpf: new EbpfProvider(local, log) },
    async preflight() {
      await host.refresh(true);
      // The operator gets every problem at once, and not only the first kind.
      return hostProblems(model.view, host).length > 0 ? (await assess(model, local)).problems : [];
    },
    onReady() {
      if (!warned) for (const warning of warningsOf(agent)) log.warn(warning);
      warned = true;
      log.info(`ready on ${agent.supervisor.dataplane?.name}: ${agent.supervisor.reason}`);
    },
  });
  return agent;
}

async function runLocked(config: Config, file: string, local: LocalNode, log: Log): Promise<number> {
  const { settings, digest } = config;
  const { paths, records } = local;
  const logError = (error: Error): void => void log.error(error.message);
  records.warn = (message) => void log.warn(message);
  const stopping = new AbortController();
  let agent: Agent | undefined;
  const stop = (): void => {
    stopping.abort();
    agent?.supervisor.stop();
  };
  const control = (request: Buffer): Promise<string> => {
    if (request.toString() === "stop") stop();
    return Promise.resolve(JSON.stringify(agent ? statusOf(agent) : WAITING));
  };
  shieldFromSignals();
  for (const signal of ["SIGTERM", "SIGINT", "SIGQUIT"]) process.on(signal, stop);
  const closers: (() => unknown)[] = [
    serve(paths.control, control, logError),
    serveHttp(settings.http, () => agent, log),
  ];
  try {
    const follower = settings.kubernetes && (await followCluster(settings, local, log, stopping.signal));
    closers.push(() => follower?.stop());
    const cluster = follower?.state;
    const model = stopping.signal.aborted ? undefined : await modelOf(config, local, cluster);
    if (!model || stopping.signal.aborted) {
      await releaseVpp(local, log);
      return 0;
    }
    const running = createAgent(model, local, log);
    agent = running;
    noteRunningConfig(records, { digest });
    const done = running.run();
    if (follower) follower.onChange = running.follow(() => follower.state.writeTo(model));
    // The cluster may have changed while the model was being written.
    follower?.onChange();
    closers.push(
      () => noteRunningConfig(records, undefined),
      reloadOnChange(file, reloader({ file, digest, agent, local, cluster, log }), logError),
      serve(paths.cni, (request) => answerPlugin(request, running.pods), logError),
    );
    await done;
    log.info("stopped");
    return 0;
  } catch (error) {
    logError(error as Error);
    return 1;
  } finally {
    for (const close of closers.toReversed()) await close();
  }
}

export async function run(file: string): Promise<number> {
  keepHeapSmall();
  const config = loadConfig(file);
  if (machineProblems().length > 0) {
    const { model, local } = await survey(file);
    throw new Problems((await assess(model, local)).problems);
  }
  const local = new LocalNode(config.settings.runDir);
  const locks = [lock(local.paths, "run"), lockNamespace()];
  return withLog(config.settings, (log) =>
    runLocked(config, file, local, log).finally(() => {
      for (const unlock of locks) unlock();
    }),
  );
}
