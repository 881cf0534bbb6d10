import { Session } from "node:inspector/promises";
import { setFlagsFromString } from "node:v8";
import { libc } from "../linux/libc.ts";

/** On a machine with much memory, V8 lets the heap grow to four times what is live. This costs bursts some speed. */
export const keepHeapSmall = (): void => setFlagsFromString("--heap-growing-percent=30");

/** An idle agent allocates too little to set off a collection by itself. */
export async function returnMemory(): Promise<void> {
  const session = new Session();
  session.connect();
  await session.post("HeapProfiler.collectGarbage");
  // Within the answer's own callback, disconnecting would deadlock.
  setImmediate(() => session.disconnect());
  libc.malloc_trim(0);
}
