/** Lists and watches Nodes, Services and EndpointSlices. Import it lazily: the client takes a second to load. */
import { setTimeout as sleep } from "node:timers/promises";
import {
  type ConfigurationOptions,
  CoreV1Api,
  DiscoveryV1Api,
  KubeConfig,
  type KubernetesListObject,
  type KubernetesObject,
  Observable,
  Watch,
} from "@kubernetes/client-node";
import { type Config, Problems } from "../model/settings.ts";
import { slimNode, slimService, slimSlice } from "./objects.ts";
import type { ClusterState, Collection, Slim } from "./state.ts";

const PAGE = 500;
const PAGE_MS = 60_000;
/** The server ends each watch then. One that outlasts it has a dead connection. */
const WATCH_SECONDS = 120;
const FIRST_PAUSE_MS = 250;
const MAX_PAUSE_MS = 10_000;
const EXPIRED = 410;

interface Page {
  limit: number;
  _continue?: string | undefined;
}

interface Source<Name extends Collection, Item extends KubernetesObject> {
  readonly collection: Name;
  readonly path: string;
  list(page: Page, options: ConfigurationOptions): Promise<KubernetesListObject<Item>>;
  slim(item: Item): Slim<Name> | undefined;
}

export interface Listener {
  readonly signal: AbortSignal;
  /** Called only once all three have been listed whole. */
  changed(): void;
  warn(message: string): void;
}

function connect({ kubeconfig, server }: NonNullable<Config["kubernetes"]>): KubeConfig {
  const client = new KubeConfig();
  const file = kubeconfig ?? process.env.KUBECONFIG;
  if (!file && !process.env.KUBERNETES_SERVICE_HOST)
    throw new Problems(["kubernetes: this is no pod of a cluster. Set kubernetes.kubeconfig."]);
  if (file) client.loadFromFile(file);
  else client.loadFromCluster();
  if (server) client.clusters = client.clusters.map((cluster) => ({ ...cluster, server: server.replace(/\/+$/, "") }));
  return client;
}

const keyOf = ({ metadata }: KubernetesObject): string =>
  metadata?.namespace ? `${metadata.namespace}/${metadata.name}` : (metadata?.name ?? "");

class Watcher {
  readonly #client: KubeConfig;
  readonly #state: ClusterState;
  readonly #listener: Listener;
  readonly #listed = new Set<Collection>();

  constructor(client: KubeConfig, state: ClusterState, listener: Listener) {
    this.#client = client;
    this.#state = state;
    this.#listener = listener;
  }

  async follow<Name extends Collection, Item extends KubernetesObject>(source: Source<Name, Item>): Promise<void> {
    const { signal } = this.#listener;
    let version: string | undefined;
    for (let pause = FIRST_PAUSE_MS, said = ""; !signal.aborted; ) {
      try {
        version ??= await this.#list(source);
        version = await this.#watch(source, version);
        [pause, said] = [FIRST_PAUSE_MS, ""];
      } catch (error) {
        const reason = (error as Error).message.replace(/\s+/g, " ").slice(0, 300);
        const server = this.#client.getCurrentCluster()?.server;
        const remedy =
          this.#listed.size === 0 ? " If that is a service's address, set kubernetes.server to the real one." : "";
        if (reason !== said && !signal.aborted)
          this.#listener.warn(`cannot read ${source.collection} from ${server}: ${reason}.${remedy}`);
        [pause, said] = [Math.min(pause * 2, MAX_PAUSE_MS), reason];
      }
      await sleep(pause * (0.5 + Math.random()), undefined, { signal }).catch(() => {});
    }
  }

  #changed(): void {
    if (this.#listed.size === 3) this.#listener.changed();
  }

  /** The state hears of it only when the last page has come. */
  async #list<Name extends Collection, Item extends KubernetesObject>(source: Source<Name, Item>): Promise<string> {
    const all = new Map<string, Slim<Name>>();
    for (let next: string | undefined; ; ) {
      const signal = AbortSignal.any([this.#listener.signal, AbortSignal.timeout(PAGE_MS)]);
      const options: ConfigurationOptions = {
        middlewareMergeStrategy: "append",
        middleware: [
          {
            pre(request) {
              request.setSignal(signal);
              return new Observable(Promise.resolve(request));
            },
            post: (response) => new Observable(Promise.resolve(response)),
          },
        ],
      };
      const { items, metadata } = await source.list({ limit: PAGE, _continue: next }, options);
      for (const item of items) {
        const slim = source.slim(item);
        if (slim) all.set(keyOf(item), slim);
      }
      next = metadata?._continue;
      if (next) continue;
      this.#state.replace(source.collection, all);
      this.#listed.add(source.collection);
      this.#changed();
      return metadata?.resourceVersion ?? "";
    }
  }

  /** Gives the version to go on from, unless the server no longer has it. */
  async #watch<Name extends Collection, Item extends KubernetesObject>(
    source: Source<Name, Item>,
    from: string,
  ): Promise<string | undefined> {
    let version: string | undefined = from;
    const onEvent = (type: string, item: Item): void => {
      version = type === "ERROR" ? undefined : item.metadata?.resourceVersion;
      if (type === "ERROR" || type === "BOOKMARK") return;
      if (this.#state.put(source.collection, keyOf(item), type === "DELETED" ? undefined : source.slim(item)))
        this.#changed();
    };
    const query = { resourceVersion: from, allowWatchBookmarks: true, timeoutSeconds: WATCH_SECONDS };
    const over = new AbortController();
    const end = (error?: unknown): void => over.abort(error ?? null);
    const timer = setTimeout(end, (WATCH_SECONDS + 15) * 1000);
    this.#listener.signal.addEventListener("abort", () => end(), { signal: over.signal });
    const started = new Watch(this.#client).watch(source.path, query, onEvent, end).catch(end);
    await new Promise((resolve) => over.signal.addEventListener("abort", resolve));
    clearTimeout(timer);
    void started.then((request) => request?.abort());
    const failure = over.signal.reason as (Error & { statusCode?: number }) | null;
    if (failure?.statusCode === EXPIRED) return undefined;
    if (failure && version === from) throw failure;
    return version;
  }
}

/** Keeps `state` current until the listener's signal. While the server is away, `state` stays as it is. */
export function watchCluster(config: Config, state: ClusterState, listener: Listener): void {
  const client = connect(config.kubernetes ?? {});
  const [core, discovery] = [client.makeApiClient(CoreV1Api), client.makeApiClient(DiscoveryV1Api)];
  const watcher = new Watcher(client, state, listener);
  void watcher.follow({
    collection: "nodes",
    path: "/api/v1/nodes",
    list: (page, options) => core.listNode(page, options),
    slim: (node) => slimNode(node, config.self.name),
  });
  void watcher.follow({
    collection: "services",
    path: "/api/v1/services",
    list: (page, options) => core.listServiceForAllNamespaces(page, options),
    slim: slimService,
  });
  void watcher.follow({
    collection: "slices",
    path: "/apis/discovery.k8s.io/v1/endpointslices",
    list: (page, options) => discovery.listEndpointSliceForAllNamespaces(page, options),
    slim: slimSlice,
  });
}
