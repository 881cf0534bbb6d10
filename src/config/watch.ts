import { unwatchFile, watchFile } from "node:fs";
import { stat } from "node:fs/promises";
import { Writer } from "../reconcile/writer.ts";

const WATCH_MS = 500;
/** A file that is still being written can be valid, and short of some peers. */
const SETTLE_MS = 600;

const versionOf = (file: string): Promise<string> =>
  stat(file, { bigint: true }).then(
    ({ dev, ino, size, ctimeNs }) => `${dev} ${ino} ${size} ${ctimeNs}`,
    (error: Error) => error.message,
  );

/** Calls `reload` on SIGHUP, and when the file has changed since it was last read. Returns what stops watching. */
export function reloadOnChange(file: string, reload: () => Promise<void>, onError: (error: Error) => void): () => void {
  let settling: NodeJS.Timeout | undefined;
  let lastRead: string | undefined;
  const attempt = async (signalled: boolean): Promise<void> => {
    const version = await versionOf(file);
    if (version === lastRead && !signalled) return;
    lastRead = version;
    await reload();
  };
  // Reloads take turns, so that an older file never wins. Signals that pile up lead to one more.
  const turns = new Writer(onError);
  const [afterChange, afterSignal] = [() => attempt(false), () => attempt(true)];
  // Polling the path, unlike inotify, follows a file that is replaced, as a mounted ConfigMap is.
  watchFile(file, { interval: WATCH_MS }, () => {
    clearTimeout(settling);
    settling = setTimeout(() => turns.mark(afterChange), SETTLE_MS);
  });
  process.on("SIGHUP", () => turns.mark(afterSignal));
  return () => {
    clearTimeout(settling);
    unwatchFile(file);
  };
}
