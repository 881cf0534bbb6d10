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

export interface ConfigWatch {
  /** Asks for a reload although the file has not changed. */
  request(): void;
  stop(): void;
}

/** Calls `reload` on SIGHUP, and when the file has changed since it was last read. */
export function reloadOnChange(
  file: string,
  reload: () => Promise<void>,
  onError: (error: Error) => void,
): ConfigWatch {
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
  const request = (): void => turns.mark(afterSignal);
  process.on("SIGHUP", request);
  return {
    request,
    stop() {
      clearTimeout(settling);
      unwatchFile(file);
      process.off("SIGHUP", request);
    },
  };
}
