/** What `monitor` and `capture` share: asking the agent for what it has recorded, until they are interrupted. */
import { setTimeout as sleep } from "node:timers/promises";
import type { WatchAnswer } from "../agent/watchers.ts";
import { ask } from "../linux/unix-socket.ts";
import type { Recording } from "../model/flow.ts";
import type { RunPaths } from "../model/paths.ts";

const POLL_MS = 50;

/** Gives what is new. `paused` says why nothing is being recorded, and is empty if that is about to change. */
export type Source<Item> = () => Promise<Recording<Item> & { readonly paused?: string }>;

/** The function that this returns gives `undefined` while no agent records for the node. */
export function askingAgent<Item>(
  { control }: RunPaths,
  uplink?: string,
): () => Promise<WatchAnswer<Item> | undefined> {
  let after: number | undefined;
  return async () => {
    const text = await ask(control, `watch ${JSON.stringify({ uplink, after })}`);
    const answer = JSON.parse(text ?? "{}") as Partial<WatchAnswer<Item>>;
    after = answer.cursor;
    return answer.items && (answer as WatchAnswer<Item>);
  };
}

/** Yields what `source` gives until Ctrl-C, or until the reader of standard output has gone. */
export async function* following<Item>(source: Source<Item>, greeting: string, seconds?: number): AsyncIterable<Item> {
  let isInterrupted = false;
  const interrupt = (): void => {
    isInterrupted = true;
  };
  process.on("SIGINT", interrupt).on("SIGTERM", interrupt).stdout.on("error", interrupt);
  if (seconds) setTimeout(interrupt, seconds * 1000).unref();
  let [said, hasOverflowed] = ["", false];
  for (let isLast = false; !isLast; ) {
    isLast = isInterrupted;
    const { items, overflowed, paused } = await source();
    const state = paused === undefined ? greeting : paused && `waiting: ${paused}`;
    if (state && state !== said) console.error((said = state));
    if (overflowed && !hasOverflowed)
      console.error("tapwright: there is more than can be recorded, so some is left out");
    hasOverflowed ||= overflowed;
    yield* items;
    if (!overflowed) await sleep(POLL_MS);
  }
}
