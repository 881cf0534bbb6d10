import { unwatchFile, watchFile } from "node:fs";
import { stat } from "node:fs/promises";
import type { Log } from "../agent/log.ts";

const WATCH_MS = 500;
/** A file that is still being written can be valid, and short of some peers. */
const SETTLE_MS = 600;

const versionOf = (file: string): Promise<string> =>
  stat(file, { bigint: true }).then(
    ({ dev, ino, size, ctimeNs }) => `${dev} ${ino} ${size} ${ctimeNs}`,
    (error: Error) => error.message,
  );

/** On SIGHUP, and when the file has changed since it was last read. Returns what stops watching. */
export function reloadOnChange(file: string, reload: () => Promise<void>, log: Log): () => void {
  let settling: NodeJS.Timeout | undefined;
  let lastRead: string | undefined;
  const attempt = async (signalled: boolean): Promise<void> => {
    const version = await versionOf(file);
    if (version === lastRead && !signalled) return;
    lastRead = version;
    await reload().then(
      () => log.info("reloaded the config"),
      (error: Error) => log.error(`kept the running config: ${error.message}`),
    );
  };
  // Polling the path, unlike inotify, follows a file that is replaced, as a mounted ConfigMap is.
  watchFile(file, { interval: WATCH_MS }, () => {
    clearTimeout(settling);
    settling = setTimeout(() => void attempt(false), SETTLE_MS);
  });
  process.on("SIGHUP", () => void attempt(true));
  return () => {
    clearTimeout(settling);
    unwatchFile(file);
  };
}
