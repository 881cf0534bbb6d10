/** Lists and watches Nodes, Services and EndpointSlices. */
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import type { KubernetesListObject, KubernetesObject } from "@kubernetes/client-node";
import { forEachInSlices, nextSlice, sliceIsOver } from "../model/slices.ts";
import { type ApiClient, ApiError } from "./client.ts";
import { slimNode, slimService, slimSlice } from "./objects.ts";
import type { ClusterState, Collection, Slim } from "./state.ts";

/** A page is parsed in one go, and a Node can be 20 kB. */
const PAGE = 200;
const PAGE_MS = 60_000;
/** The server ends each watch then. One that outlasts it has a dead connection. */
const WATCH_SECONDS = 120;
const FIRST_PAUSE_MS = 250;
const MAX_PAUSE_MS = 10_000;
const EXPIRED = 410;

interface Source<Name extends Collection = Collection> {
  readonly collection: Name;
  readonly path: string;
  slim(item: KubernetesObject): Slim<Name> | undefined;
}

/** How far a collection has been followed. Without a version it has to be listed. */
interface Progress {
  version: string | undefined;
}

export interface Listener {
  readonly signal: AbortSignal;
  /** This is called only once all three collections have been listed whole. */
  changed(): void;
  warn(message: string): void;
}

const keyOf = ({ metadata }: KubernetesObject): string =>
  metadata?.namespace ? `${metadata.namespace}/${metadata.name}` : (metadata?.name ?? "");

class Watcher {
  readonly #client: ApiClient;
  readonly #state: ClusterState;
  readonly #listener: Listener;
  readonly #listed = new Set<Collection>();

  constructor(client: ApiClient, state: ClusterState, listener: Listener) {
    this.#client = client;
    this.#state = state;
    this.#listener = listener;
  }

  async follow(source: Source): Promise<void> {
    const { signal } = this.#listener;
    const progress: Progress = { version: undefined };
    for (let pause = FIRST_PAUSE_MS, said = ""; !signal.aborted; ) {
      try {
        progress.version ??= await this.#list(source);
        await this.#watch(source, progress);
        [pause, said] = [FIRST_PAUSE_MS, ""];
      } catch (error) {
        const reason = (error as Error).message.replace(/\s+/g, " ").slice(0, 300);
        const remedy =
          this.#listed.size === 0 ? " If that is a service's address, set kubernetes.server to the real one." : "";
        if (reason !== said && !signal.aborted)
          this.#listener.warn(`cannot read ${source.collection} from ${this.#client.server}: ${reason}.${remedy}`);
        [pause, said] = [Math.min(pause * 2, MAX_PAUSE_MS), reason];
      }
      await sleep(pause * (0.5 + Math.random()), undefined, { signal }).catch(() => {});
    }
  }

  #changed(): void {
    if (this.#listed.size === 3) this.#listener.changed();
  }

  /** Runs a request with a signal that aborts at the listener's, after `limitMs`, and when the request is over. */
  async #within<T>(limitMs: number, request: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const over = new AbortController();
    const timer = setTimeout(() => over.abort(), limitMs);
    this.#listener.signal.throwIfAborted();
    this.#listener.signal.addEventListener("abort", () => over.abort(), { signal: over.signal });
    try {
      return await request(over.signal);
    } finally {
      clearTimeout(timer);
      over.abort();
    }
  }

  /** The state hears of a list only when its last page has come. Returns the version to watch from. */
  async #list(source: Source): Promise<string> {
    const all = new Map<string, Slim<Collection>>();
    for (let next = ""; ; ) {
      const query = { limit: String(PAGE), ...(next && { continue: next }) };
      const page = await this.#within(PAGE_MS, async (signal) =>
        json(await this.#client.get(source.path, query, signal)),
      );
      const { items, metadata } = page as KubernetesListObject<KubernetesObject> & { metadata?: { continue?: string } };
      await forEachInSlices(items, (item) => {
        const slim = source.slim(item);
        if (slim) all.set(keyOf(item), slim);
      });
      next = metadata?.continue ?? "";
      if (next) continue;
      await this.#state.replace(source.collection, all);
      this.#listed.add(source.collection);
      this.#changed();
      return metadata?.resourceVersion ?? "";
    }
  }

  async #watch(source: Source, progress: Progress): Promise<void> {
    const { version: from = "" } = progress;
    const query = {
      watch: "true",
      resourceVersion: from,
      allowWatchBookmarks: "true",
      timeoutSeconds: String(WATCH_SECONDS),
    };
    try {
      await this.#within((WATCH_SECONDS + 15) * 1000, async (signal) => {
        for await (const line of createInterface(await this.#client.get(source.path, query, signal))) {
          const { type, object } = JSON.parse(line) as { type: string; object: KubernetesObject };
          if (type === "ERROR") throw new ApiError(EXPIRED, line);
          if (type !== "BOOKMARK") this.#put(source, type, object);
          // Only now is the event behind us. Had it thrown, the next watch would have brought it again.
          progress.version = object.metadata?.resourceVersion;
          if (sliceIsOver()) await nextSlice();
        }
      });
    } catch (error) {
      if (error instanceof ApiError && error.status === EXPIRED) progress.version = undefined;
      else if (progress.version === from) throw error;
    }
  }

  #put(source: Source, type: string, item: KubernetesObject): void {
    const slim = type === "DELETED" ? undefined : source.slim(item);
    if (this.#state.put(source.collection, keyOf(item), slim)) this.#changed();
  }
}

/** Keeps `state` current until the listener's signal. While the server is away, `state` stays as it is. */
export function watchCluster(client: ApiClient, self: string, state: ClusterState, listener: Listener): void {
  const watcher = new Watcher(client, state, listener);
  void watcher.follow({ collection: "nodes", path: "/api/v1/nodes", slim: (node) => slimNode(node, self) });
  void watcher.follow({ collection: "services", path: "/api/v1/services", slim: slimService });
  void watcher.follow({ collection: "slices", path: "/apis/discovery.k8s.io/v1/endpointslices", slim: slimSlice });
}
