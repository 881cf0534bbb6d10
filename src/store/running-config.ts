/** The agent notes which config it runs, so that `plan` and `verify` can tell even while it does not answer. */
import type { RunPaths } from "../model/paths.ts";
import { agentOf } from "./lock-holder.ts";
import { DamagedRecord, type RecordStore, type RecordType } from "./records.ts";

interface RunningConfig {
  /** The digest of the config that runs. */
  readonly digest: string;
  /** This says why the last reload was refused, if it was. */
  readonly refusal?: string | undefined;
}

const RUNNING_CONFIG: RecordType<RunningConfig> = { migrations: [], vital: false };
const RECORD_NAME = "config.json";

export function noteRunningConfig(records: RecordStore, running: RunningConfig | undefined): void {
  try {
    if (running) records.write(RUNNING_CONFIG, RECORD_NAME, running);
    else records.remove(RUNNING_CONFIG, RECORD_NAME);
  } catch {
    // The note only helps two reports, and a full disk must keep neither a reload nor a stop from happening.
  }
}

/** Says how the config with this digest differs from what runs. Gives `undefined` if it does not, or if no agent runs. */
export function configMismatch(records: RecordStore, paths: RunPaths, digest: string): string | undefined {
  let running: RunningConfig | undefined;
  try {
    running = records.read(RUNNING_CONFIG, RECORD_NAME);
  } catch (error) {
    if (!(error instanceof DamagedRecord)) throw error;
  }
  if (!running || running.digest === digest || agentOf(paths) === undefined) return undefined;
  return `the config file is not what the agent runs${running.refusal ? `, which refused it: ${running.refusal}` : ""}`;
}
