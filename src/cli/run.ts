import { Agent } from "../agent/agent.ts";
import { serveHttp } from "../agent/http.ts";
import { createLog } from "../agent/log.ts";
import { serve } from "../agent/socket.ts";
import { answerPlugin } from "../cni/request.ts";
import { loadConfig } from "../config/load.ts";
import { assess } from "../dataplane/choice.ts";
import { machineProblems } from "../dataplane/preflight.ts";
import { openCluster } from "../kube/follow.ts";
import { Host } from "../linux/host.ts";
import { RunPaths } from "../model/paths.ts";
import { type Config, Problems } from "../model/settings.ts";
import { lock } from "../store/lock.ts";
import { completeConfig } from "./config.ts";
import { reloadOnChange } from "./reload.ts";

const WAITING = { ready: false, dataplane: null, reason: "waiting for the API server" };

export async function run(read: Config, file: string): Promise<number> {
  const paths = new RunPaths(read.runDir);
  if (machineProblems().length > 0) throw new Problems((await assess(read, paths, Host.read())).problems);
  const closers = [lock(paths, "run")];
  const log = createLog(read);
  const logError = (error: Error): void => void log.error(error.message);
  const stopping = new AbortController();
  let agent: Agent | undefined;
  let clusterChanged: (() => void) | undefined;
  const stop = (): void => (agent ?? { stop: () => stopping.abort() }).stop();
  const control = (request: Buffer): Promise<string> => {
    if (request.toString() === "stop") stop();
    return Promise.resolve(JSON.stringify(agent?.status() ?? WAITING));
  };
  for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, stop);
  process.on("SIGHUP", () => {});
  closers.push(
    serve(paths.control, control, logError),
    serveHttp(read.http, () => agent, log),
  );
  try {
    const cluster = read.kubernetes && (await openCluster(read, log, stopping.signal, () => clusterChanged?.()));
    if (stopping.signal.aborted) return 0;
    const running = new Agent(completeConfig(read, cluster), log);
    agent = running;
    clusterChanged = cluster && running.followCluster((config) => cluster.advance(config));
    const load = (): Config => completeConfig(loadConfig(file), cluster, running.config.uplinks);
    running.start();
    closers.push(
      reloadOnChange(file, () => running.reload(load), log),
      serve(paths.cni, (request) => answerPlugin(request, running.pods), logError),
    );
    await running.done;
    log.info("stopped");
    return 0;
  } catch (error) {
    logError(error as Error);
    return 1;
  } finally {
    stopping.abort();
    for (const close of closers.toReversed()) close();
  }
}
