import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { ROOT } from "./machine.js";

/** What this release offered and stored must go on working. */
export const LAST_RELEASE = "26d1a12";

/** The root of its package, built. Like ROOT, it ends in a slash. */
export async function lastRelease() {
  const { stdout } = await promisify(execFile)("sh", [`${ROOT}test/rig/last-release.sh`, LAST_RELEASE]);
  return `${stdout.trim()}/`;
}

/** Has a lab node run the agent, the commands and the CNI plugin of the package at `root`. */
export function usePackage(node, root) {
  node.command = [process.execPath, `${root}dist/src/cli/main.js`];
  node.plugin = `${root}dist/native/tapwright-cni`;
}
