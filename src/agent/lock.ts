import { closeSync, constants, ftruncateSync, mkdirSync, openSync, readFileSync, writeSync } from "node:fs";
import { ignoring, libc } from "../linux/libc.ts";
import type { RunPaths } from "../model/paths.ts";

const EXCLUSIVE_NOW = 2 | 4;

export class Locked extends Error {}

/** Makes this process the only one that may change what `paths` covers. The kernel lets go when it dies. */
export function lock(paths: RunPaths, command: string): () => void {
  mkdirSync(paths.root, { recursive: true, mode: 0o700 });
  const fd = openSync(paths.lock, constants.O_RDWR | constants.O_CREAT, 0o600);
  if (ignoring(["EAGAIN"], () => libc.flock(fd, EXCLUSIVE_NOW)) === undefined) {
    closeSync(fd);
    throw new Locked(`${paths.root} is in use by ${readFileSync(paths.lock, "utf8") || "another tapwright"}`);
  }
  ftruncateSync(fd);
  // Only a courtesy to the next caller, and `release` has to work on a full disk.
  ignoring(["ENOSPC"], () => writeSync(fd, `tapwright ${command} (pid ${process.pid})`));
  return () => closeSync(fd);
}
