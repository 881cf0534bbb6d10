import { mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { packaged, type RunPaths } from "../model/paths.ts";

const PLUGIN = "tapwright";
const NETWORK = "10-tapwright.conflist";

/** By renaming: a runtime may read the file, or be running the plugin, at any moment. */
function place(path: string, content: string | Buffer, mode: number): string {
  const temporary = join(dirname(path), `.${basename(path)}.new`);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(temporary, content, { mode });
  renameSync(temporary, path);
  return path;
}

/** The plugin goes first, since the runtime starts to call it once the network config appears. */
export function installCni(paths: RunPaths, binDir: string, confDir: string): string[] {
  // A runtime that knows `cniVersions` takes the highest that it can. Older ones would refuse 1.1.0.
  const network = {
    cniVersion: "1.0.0",
    cniVersions: ["1.0.0", "1.1.0"],
    name: "tapwright",
    plugins: [{ type: "tapwright", socket: paths.cni, capabilities: { portMappings: true } }],
  };
  return [
    place(join(binDir, PLUGIN), readFileSync(packaged("dist/native/tapwright-cni")), 0o755),
    place(join(confDir, NETWORK), `${JSON.stringify(network, null, 2)}\n`, 0o644),
  ];
}

export function uninstallCni(binDir: string, confDir: string): void {
  for (const path of [join(confDir, NETWORK), join(binDir, PLUGIN)]) rmSync(path, { force: true });
}
