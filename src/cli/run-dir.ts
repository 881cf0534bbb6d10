/** Finds the runDir for the commands that need nothing else of the config, and that must work while it is broken. */
import { existsSync, readFileSync, statSync } from "node:fs";
import { DEFAULT_RUN_DIR, RunPaths, realFolder } from "../model/paths.ts";
import { ConfigProblems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";
import { agentOfNamespace } from "../store/lock-holder.ts";

/** The key at the start of a line, or after a brace or a comma as in JSON. A comma that ends the path is not part of it. */
const RUN_DIR = /(?:^\uFEFF?|^[^#\n]*[{,]\s*)["']?runDir["']?\s*:\s*["']?(\/[\w./@+=,:-]*[\w.@+=-])/im;
const MAX_BYTES = 16 * 2 ** 20;

type Located = Pick<Settings, "runDir" | "logDir" | "logLevel">;

/** Returns the runDir that the file's text seems to name, without parsing it. */
function namedIn(file: string): string | undefined {
  const stat = statSync(file, { throwIfNoEntry: false });
  const named = stat?.isFile() && stat.size <= MAX_BYTES ? RUN_DIR.exec(readFileSync(file, "utf8"))?.[1] : undefined;
  return named && realFolder(named);
}

/** Loads the config. If that is refused, it makes do with the runDir that the text names or that this node's agent has. */
export async function locate(file: string): Promise<Located> {
  try {
    return (await import("../config/load.ts")).loadConfig(file).settings;
  } catch (error) {
    const inUse = (runDir: string | undefined): boolean =>
      runDir !== undefined && existsSync(new RunPaths(runDir).lock);
    const runDir = [namedIn(file), agentOfNamespace()?.runDir].find(inUse);
    if (!(error instanceof ConfigProblems) || runDir === undefined) throw error;
    return { runDir, logLevel: "info" };
  }
}

/** Where the file's text leads to an agent's socket, this spares loading the parser and reading a large config. */
export async function runDirOf(file: string): Promise<string> {
  const guess =
    namedIn(file) ?? (existsSync(file) && agentOfNamespace()?.runDir === DEFAULT_RUN_DIR ? DEFAULT_RUN_DIR : undefined);
  return guess && existsSync(new RunPaths(guess).control) ? guess : (await locate(file)).runDir;
}

/**
 * This is for the manager and `uninstall`, which must work whatever the config says, even one for another release. Where
 * the text names no runDir, the environment of Calico VPP may.
 */
export async function runDirOrDefault(file: string): Promise<string> {
  const fromEnvironment = Object.keys(process.env).some((name) => name.startsWith("CALICOVPP_"));
  const located = fromEnvironment ? await locate(file).catch(() => undefined) : undefined;
  return located?.runDir ?? namedIn(file) ?? realFolder(DEFAULT_RUN_DIR);
}
