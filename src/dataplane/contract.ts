import type { Log } from "../agent/log.ts";
import type { Host } from "../linux/host.ts";
import type { Tunnel } from "../model/cluster.ts";
import type { RunPaths } from "../model/paths.ts";
import type { Pod } from "../model/pod.ts";
import type { Sample } from "../model/sample.ts";
import type { Frontend } from "../model/service.ts";
import type { Config, DataplaneName } from "../model/settings.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";

/** What should exist, given one config and one reading of the host's links and addresses. */
export interface ResourceBuilder {
  readonly podMtu: number;
  /** Those of the uplinks that are not link-local. */
  readonly addresses: readonly string[];
  /** `exposed` has the frontends that are external or have a backend here, with only those backends. */
  node(exposed: readonly Frontend[]): Resource[];
  frontend(frontend: Frontend): Resource[];
  /** What the node is better off with, but can run without. */
  extras?(): Resource[];
  peer(tunnel: Tunnel): Resource[];
  pod(pod: Pod): Resource[];
  /** For the host's routes to one prefix, where the dataplane has a table of its own. */
  mirror?(prefix: string): Resource[];
}

export interface DataplaneStatus {
  readonly uplinks: readonly { name: string; driver: string; mac: string; mtu: number }[];
  readonly drops: Readonly<Record<string, number>>;
  readonly warnings: readonly string[];
  readonly [detail: string]: unknown;
}

export interface Dataplane {
  readonly name: DataplaneName;
  /** In the order of creation. */
  readonly handlers: readonly Handler[];
  /** After `start`: it has prepared the way for another, and must be opened anew. */
  readonly provisional?: boolean;
  design(config: Config, host: Host): ResourceBuilder;
  /** Surrounds the first pass with whatever proves that it did no harm. */
  start(config: Config, host: Host, firstPass: () => Promise<void>): Promise<void>;
  /** Why the dataplane must be opened anew, if it must. Only a `thorough` look may cost more on a larger node. */
  broken(thorough: boolean): string | undefined;
  /** Why, if a process that it depends on has ended. */
  died?(): string | undefined;
  /** Told after the host's own configuration has changed. */
  hostChanged?(): void;
  status(config: Config, host: Host): DataplaneStatus;
  samples(): Promise<Sample[]>;
  /** Lets go of it. Forwarding goes on. */
  close(): void;
}

export interface DataplaneContext {
  readonly paths: RunPaths;
  readonly log: Log;
  /** The agent is stopping. */
  readonly signal: AbortSignal;
  /** Something has changed that only a full pass would find. */
  readonly stale: () => void;
  /** The dataplane has stopped working. */
  readonly lost: (reason: string) => void;
}
