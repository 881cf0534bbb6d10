/** The agent notes how it reaches Kubernetes, so that the manager and `uninstall` can do the same without its config. */
import type { Settings } from "../model/settings.ts";
import type { RecordStore, RecordType } from "../store/records.ts";

export type Access = Pick<Settings, "node" | "kubernetes">;

/** A manager of an older release reads this too, so it may gain keys, but must keep its format. */
const ACCESS: RecordType<Access> = { migrations: [], vital: false };
const RECORD_NAME = "kubernetes.json";

export function noteAccess(records: RecordStore, { node, kubernetes }: Access): void {
  try {
    if (kubernetes) records.write(ACCESS, RECORD_NAME, { node, kubernetes });
    else records.remove(ACCESS, RECORD_NAME);
  } catch {
    // The readers fall back on the config, and a full disk must not keep the agent from starting.
  }
}

export function notedAccess(records: RecordStore): Access | undefined {
  try {
    return records.read(ACCESS, RECORD_NAME);
  } catch {
    return undefined;
  }
}
