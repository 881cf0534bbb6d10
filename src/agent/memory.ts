import { Session } from "node:inspector/promises";
import { setFlagsFromString } from "node:v8";
import { libc } from "../linux/libc.ts";

/** On a machine with much memory, V8 lets the heap grow to four times what is live. This costs bursts some speed. */
export const keepHeapSmall = (): void => setFlagsFromString("--heap-growing-percent=30");

/** Memory is given back once the process has grown by this much. */
const SLACK_BYTES = 24 * 2 ** 20;

let settledBytes = process.memoryUsage.rss();

/** An idle agent allocates too little to set off a collection by itself. */
export async function returnMemory(): Promise<void> {
  if (process.memoryUsage.rss() <= settledBytes + SLACK_BYTES) return;
  const session = new Session();
  session.connect();
  await session.post("HeapProfiler.collectGarbage");
  // Within the answer's own callback, disconnecting would deadlock.
  setImmediate(() => session.disconnect());
  libc.malloc_trim(0);
  settledBytes = process.memoryUsage.rss();
}
