/** The plugin and its network config, in the folders where the runtime looks for them. */
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { ignoring } from "../linux/libc.ts";
import { architectureProblems } from "../linux/process/architecture.ts";
import { packaged, RunPaths } from "../model/paths.ts";
import type { ChainedPlugin } from "../model/settings.ts";
import { DamagedRecord, RecordStore, type RecordType } from "../store/records.ts";

export const PLUGIN = "tapwright";
export const NETWORK = "10-tapwright.conflist";
/** These are left by `uninstall` while pods remain. The config sorts last, so that any other network's is preferred. */
export const FAREWELL = { network: "zz-tapwright-uninstalled.conflist", pods: ".tapwright-pods" } as const;

export interface CniFolders {
  readonly binDir: string;
  readonly confDir: string;
}

/** The agent looks after the folders that this record names. */
const INSTALLED: RecordType<CniFolders> = { migrations: [], vital: false };
const RECORD_NAME = "cni.json";

/** By renaming: a runtime may read the file, or be running the plugin, at any moment. */
function place(path: string, content: string | Buffer, mode: number): string {
  const temporary = join(dirname(path), `.${basename(path)}.new`);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(temporary, content, { mode });
  renameSync(temporary, path);
  return path;
}

export function placePlugin(binDir: string): string {
  const [problem] = architectureProblems();
  if (problem) throw new Error(problem);
  return place(join(binDir, PLUGIN), readFileSync(packaged("dist/native/tapwright-cni")), 0o755);
}

/** Returns the file that containerd and CRI-O take: the first by name. */
export function pickedIn(confDir: string): string | undefined {
  const names = ignoring(["ENOENT", "ENOTDIR"], () => readdirSync(confDir)) ?? [];
  const [first] = names.filter((name) => /\.(conf|conflist|json)$/.test(name)).sort();
  return first && join(confDir, first);
}

export function isBehindMultus(confDir: string): boolean {
  const picked = pickedIn(confDir);
  return picked !== undefined && pluginsIn(picked)?.[0]?.type.startsWith("multus") === true;
}

/** Multus would take 1.1.0, and hand that result to a runtime that may not know it. */
export const offersTooMuch = (path: string): boolean =>
  isBehindMultus(dirname(path)) && readFileSync(path, "utf8").includes('"1.1.0"');

export function placeNetwork(path: string, plugins: readonly ChainedPlugin[]): string {
  // A runtime that knows `cniVersions` takes the highest that it can. Older ones would refuse 1.1.0, and so do the
  // chained plugins that distributions ship.
  const cniVersions = plugins.length > 1 || isBehindMultus(dirname(path)) ? ["1.0.0"] : ["1.0.0", "1.1.0"];
  const network = { cniVersion: "1.0.0", cniVersions, name: "tapwright", plugins };
  return place(path, `${JSON.stringify(network, null, 2)}\n`, 0o644);
}

export const ownEntry = (paths: RunPaths): ChainedPlugin => ({
  type: PLUGIN,
  socket: paths.cni,
  capabilities: { portMappings: true, bandwidth: true },
});

/** Returns the plugins of a network config, or `undefined` if the file is missing or is no such config. */
export function pluginsIn(path: string): ChainedPlugin[] | undefined {
  try {
    const network = JSON.parse(readFileSync(path, "utf8")) as ChainedPlugin & { plugins?: ChainedPlugin[] };
    const plugins = network.plugins ?? [network];
    return plugins.every(({ type }) => typeof type === "string") ? plugins : undefined;
  } catch {
    return undefined;
  }
}

/** Returns the plugins that follow ours, or `undefined` if ours is not among them. */
export function chainedAfterOurs(plugins: readonly ChainedPlugin[] = []): ChainedPlugin[] | undefined {
  const position = plugins.findIndex(({ type }) => type === PLUGIN);
  return position < 0 ? undefined : plugins.slice(position + 1);
}

export function installedFolders(records: RecordStore): CniFolders | undefined {
  try {
    return records.read(INSTALLED, RECORD_NAME);
  } catch (error) {
    if (error instanceof DamagedRecord) return undefined;
    throw error;
  }
}

function removeFarewell({ binDir, confDir }: CniFolders): void {
  for (const path of [join(confDir, FAREWELL.network), join(binDir, FAREWELL.pods)])
    rmSync(path, { force: true, recursive: true });
}

/** Without `chained`, the plugins that the operator has added to the file stay. Returns the paths that were written. */
export function installCni(paths: RunPaths, folders: CniFolders, chained?: readonly ChainedPlugin[]): string[] {
  const [binDir, confDir] = [resolve(folders.binDir), resolve(folders.confDir)];
  const network = join(confDir, NETWORK);
  const after = chained ?? chainedAfterOurs(pluginsIn(network)) ?? [];
  // The plugin goes first, since the runtime starts to call it once the network config appears.
  const written = [placePlugin(binDir), placeNetwork(network, [ownEntry(paths), ...after])];
  removeFarewell(folders);
  // Only root can write to a runDir, and anyone may install to folders of their own.
  if (process.geteuid?.() === 0) new RecordStore(paths).write(INSTALLED, RECORD_NAME, { binDir, confDir });
  return written;
}

/** Removes our network config, and keeps the agent from putting it back. The config itself says which agent that is. */
export function withdrawNetwork(confDir: string): void {
  const network = join(confDir, NETWORK);
  const socket = pluginsIn(network)?.find(({ type }) => type === PLUGIN)?.socket;
  if (typeof socket === "string") new RecordStore(new RunPaths(dirname(socket))).remove(INSTALLED, RECORD_NAME);
  rmSync(network, { force: true });
}

export function uninstallCni(folders: CniFolders): void {
  withdrawNetwork(folders.confDir);
  removeFarewell(folders);
  rmSync(join(folders.binDir, PLUGIN), { force: true });
}
