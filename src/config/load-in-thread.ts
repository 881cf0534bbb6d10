/** Loads a config in a thread of its own. Parsing a large file takes seconds, and cannot be done in slices. */
import { once } from "node:events";
import { deserialize, serialize } from "node:v8";
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";
import type { ClusterFacts } from "../model/cluster.ts";
import { ConfigProblems } from "../model/problems.ts";
import { mapInSlices } from "../model/slices.ts";
import type { Config } from "./resolve.ts";

const SERVICES_PER_PIECE = 100;

type Answer = { problems: readonly string[] } | { rest: Omit<Config, "services">; services: Uint8Array[] };

export async function loadConfigInThread(path: string, facts?: ClusterFacts): Promise<Config> {
  // With streams of its own, the thread leaves the process's standard output alone.
  const options = { workerData: { configPath: path, facts }, stdout: true, stderr: true };
  const [answer] = (await once(new Worker(new URL(import.meta.url), options), "message")) as [Answer];
  if ("problems" in answer) throw new ConfigProblems(answer.problems);
  const pieces = await mapInSlices(answer.services, (piece) => deserialize(piece) as Config["services"]);
  return { ...answer.rest, services: pieces.flat() };
}

async function load(path: string, facts: ClusterFacts | undefined): Promise<Answer> {
  const { loadConfig } = await import("./load.ts");
  try {
    const { services, ...rest } = loadConfig(path, process.env, facts);
    const pieces = Array.from({ length: Math.ceil(services.length / SERVICES_PER_PIECE) }, (_, piece) =>
      serialize(services.slice(piece * SERVICES_PER_PIECE, (piece + 1) * SERVICES_PER_PIECE)),
    );
    return { rest, services: pieces };
  } catch (error) {
    if (error instanceof ConfigProblems) return { problems: error.problems };
    throw error;
  }
}

const { configPath, facts } = (workerData ?? {}) as { configPath?: string; facts?: ClusterFacts };
if (!isMainThread && configPath !== undefined) parentPort?.postMessage(await load(configPath, facts));
