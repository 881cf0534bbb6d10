import { unwatchFile, watchFile } from "node:fs";
import { Agent } from "../agent/agent.ts";
import { assess } from "../agent/choice.ts";
import { lock } from "../agent/lock.ts";
import { createLog } from "../agent/log.ts";
import { machineProblems } from "../agent/preflight.ts";
import { serve } from "../agent/socket.ts";
import { answerPlugin } from "../cni/request.ts";
import { loadConfig } from "../config/load.ts";
import { Host } from "../linux/host.ts";
import { type Config, Problems } from "../model/config.ts";
import { RunPaths } from "../model/paths.ts";
import { nameUplinks } from "../uplink/matching.ts";

const WATCH_MS = 500;
/** A file that is still being written can be valid, and short of some peers. */
const SETTLE_MS = 600;

export async function run(config: Config, file: string): Promise<number> {
  const paths = new RunPaths(config.runDir);
  if (machineProblems().length > 0) throw new Problems((await assess(config, paths, Host.read())).problems);
  const unlock = lock(paths, "run");
  const log = createLog(config);
  const agent = new Agent(config, log);
  const logError = (error: Error): void => void log.error(error.message);

  const reload = (): void => {
    Promise.resolve()
      .then(() => agent.reload(nameUplinks(loadConfig(file), config.uplinks)))
      .then(
        () => log.info("reloaded the config"),
        (error: Error) => log.error(`kept the running config: ${error.message}`),
      );
  };
  let settling: NodeJS.Timeout | undefined;
  // Polling the path, unlike inotify, follows a file that is replaced, as a mounted ConfigMap is.
  watchFile(file, { interval: WATCH_MS }, () => {
    clearTimeout(settling);
    settling = setTimeout(reload, SETTLE_MS);
  });
  process.on("SIGHUP", reload);
  for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => agent.stop());

  const control = (request: Buffer): Promise<string> => {
    if (request.toString() === "stop") agent.stop();
    return Promise.resolve(JSON.stringify(agent.status()));
  };
  agent.start();
  const servers = [
    serve(paths.control, control, logError),
    serve(paths.cni, (request) => answerPlugin(request, agent.pods), logError),
  ];
  try {
    await agent.done;
    log.info("stopped");
    return 0;
  } catch (error) {
    log.error((error as Error).message);
    return 1;
  } finally {
    clearTimeout(settling);
    unwatchFile(file);
    for (const close of servers) close();
    unlock();
  }
}
