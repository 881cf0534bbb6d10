/** Keeps the plugin and its network config in place, and tells whether the runtime will really pick that config. */

import { existsSync } from "node:fs";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import type { Log } from "../model/log.ts";
import type { RunPaths } from "../model/paths.ts";
import type { ChainedPlugin } from "../model/settings.ts";
import type { RecordStore } from "../store/records.ts";
import {
  type CniFolders,
  chainedAfterOurs,
  installedFolders,
  isBehindMultus,
  NETWORK,
  offersTooMuch,
  ownEntry,
  PLUGIN,
  pickedIn,
  placeNetwork,
  placePlugin,
  pluginsIn,
} from "./install.ts";

const CHECK_MS = 2000;

/** Says why the runtime would not call our plugin, or could not call one that is chained after it. */
export function cniProblems({ binDir, confDir }: CniFolders): string[] {
  const picked = pickedIn(confDir);
  if (!picked) return [`${confDir} has no CNI config. Run tapwright cni install.`];
  // Multus is meant to come first, and hands each pod on to the next config.
  if (isBehindMultus(confDir)) return [];
  const chained = chainedAfterOurs(pluginsIn(picked));
  if (!chained) return [`the runtime picks the CNI config ${picked}, and not ${NETWORK}. Remove that file.`];
  return [PLUGIN, ...chained.map(({ type }) => type)]
    .filter((type) => !existsSync(join(binDir, type)))
    .map((type) => `${picked} names the CNI plugin ${type}, which is not in ${binDir}.`);
}

export interface KeeperParts {
  readonly paths: RunPaths;
  readonly records: RecordStore;
  readonly log: Log;
  /** Returns the config's `cni.chained`. */
  wanted(): readonly ChainedPlugin[] | undefined;
}

/** It does nothing until `cni install` has been run for this runDir. */
export class CniKeeper {
  problems: readonly string[] = [];
  readonly #parts: KeeperParts;
  readonly #timer: NodeJS.Timeout;
  /** The plugins that followed ours in our own file, when that was last whole. */
  #lastSeen: readonly ChainedPlugin[] = [];
  #wasConfigured = false;
  #wasUnreadable = false;

  constructor(parts: KeeperParts) {
    this.#parts = parts;
    this.#timer = setInterval(() => this.#check(), CHECK_MS).unref();
    this.#check();
  }

  /** The plugins that the runtime calls after ours. */
  get chained(): readonly ChainedPlugin[] {
    const folders = installedFolders(this.#parts.records);
    const picked = folders && pickedIn(folders.confDir);
    return (picked ? chainedAfterOurs(pluginsIn(picked)) : undefined) ?? [];
  }

  stop(): void {
    clearInterval(this.#timer);
  }

  #check(): void {
    try {
      const folders = installedFolders(this.#parts.records);
      if (folders) this.#restore(folders);
      this.problems = folders ? cniProblems(folders) : [];
    } catch (error) {
      this.problems = [`cannot keep the CNI plugin in place: ${(error as Error).message}`];
    }
  }

  #restore({ binDir, confDir }: CniFolders): void {
    const { paths, log } = this.#parts;
    const network = join(confDir, NETWORK);
    const plugins = pluginsIn(network);
    // An editor empties the file before it writes it, so a file that cannot be read gets until the next check.
    const isBeingWritten = !plugins && existsSync(network) && !this.#wasUnreadable;
    this.#wasUnreadable = isBeingWritten;
    if (isBeingWritten) return;
    const found = chainedAfterOurs(plugins);
    const configured = this.#parts.wanted();
    // The plugins that the config named go when it stops naming them.
    this.#lastSeen = configured ?? (this.#wasConfigured ? [] : (found ?? this.#lastSeen));
    this.#wasConfigured = configured !== undefined;
    if (!existsSync(join(binDir, PLUGIN))) log.info(`restored ${placePlugin(binDir)}`);
    if (!isDeepStrictEqual(found, this.#lastSeen) || offersTooMuch(network))
      log.info(`restored ${placeNetwork(network, [ownEntry(paths), ...this.#lastSeen])}`);
  }
}
