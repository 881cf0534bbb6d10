import { setFlagsFromString } from "node:v8";

/**
 * On a machine with much memory, V8 lets the heap grow to four times what is live, and gives young objects 48 MB. Holding
 * both down costs bursts some speed. No collection is ever forced: on a large node, that stops the event loop for 0.2 s.
 */
export const keepHeapSmall = (): void => setFlagsFromString("--heap-growing-percent=30 --semi-space-growth-factor=1");
