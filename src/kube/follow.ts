/** The cluster's last known state, kept in a record so that a node can start while the API server is away. */
import type { Log } from "../model/log.ts";
import type { Settings } from "../model/settings.ts";
import { DamagedRecord, type RecordStore, type RecordType } from "../store/records.ts";
import { ClusterState, type Stored } from "./state.ts";

const CLUSTER_RECORD: RecordType<Stored> = { migrations: [], vital: false };
const RECORD_NAME = "cluster.json";
const SAVE_MS = 500;
/** A large cluster that keeps changing is saved less often, so that saving takes 1 part in this many of the time. */
const SAVE_SHARE = 100;
const MAX_SAVE_MS = 30_000;

export async function lastKnownCluster(records: RecordStore, self: string): Promise<ClusterState | undefined> {
  try {
    const stored = records.read(CLUSTER_RECORD, RECORD_NAME);
    return stored && (await ClusterState.restore(self, stored));
  } catch (error) {
    if (error instanceof DamagedRecord) return undefined;
    throw error;
  }
}

/** Keeps a `ClusterState` and its record in step with the API server. */
export class ClusterFollower {
  readonly state: ClusterState;
  /** This is called after each change, once the state is whole. */
  onChange: () => void = () => {};
  readonly #records: RecordStore;
  readonly #log: Log;
  readonly #stopping = new AbortController();
  #timer: NodeJS.Timeout | undefined;
  #saving = Promise.resolve();
  #pauseMs = SAVE_MS;

  constructor(state: ClusterState, records: RecordStore, log: Log) {
    this.state = state;
    this.#records = records;
    this.#log = log;
  }

  /** Starts watching. `listed` is called when the server has given the whole cluster, and at each change after that. */
  async start({ node, kubernetes = {} }: Settings, listed: () => void): Promise<void> {
    const [{ ApiClient }, { watchCluster }] = await Promise.all([import("./client.ts"), import("./watch.ts")]);
    const changed = (): void => {
      this.#timer ??= setTimeout(() => void this.save(), this.#pauseMs).unref();
      listed();
      this.onChange();
    };
    const warn = (message: string): void => void this.#log.warn(message);
    watchCluster(await ApiClient.open(kubernetes), node, this.state, { signal: this.#stopping.signal, changed, warn });
  }

  /** Writes the record now. A failure is only logged. */
  save(): Promise<void> {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#saving = this.#saving.then(async () => {
      const start = performance.now();
      await this.#records
        .writeInSlices(CLUSTER_RECORD, RECORD_NAME, this.state.toJsonPieces())
        .catch((error: Error) => this.#log.warn(`cannot write ${RECORD_NAME}: ${error.message}`));
      this.#pauseMs = Math.min(MAX_SAVE_MS, Math.max(SAVE_MS, (performance.now() - start) * SAVE_SHARE));
    });
    return this.#saving;
  }

  stop(): Promise<void> {
    this.#stopping.abort();
    return this.#timer ? this.save() : this.#saving;
  }
}
