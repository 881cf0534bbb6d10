/** Where drops and captured packets come from. */

import type { WatchAnswer } from "../control/requests.ts";
import { askAgent } from "../control/requests.ts";
import { recordDrops } from "../ebpf/events.ts";
import { Pins } from "../ebpf/pins.ts";
import type { DescribedDrop, Drop, Recorder, Recording } from "../model/flow.ts";
import { RunPaths } from "../model/paths.ts";
import { lockFile } from "../store/lock.ts";

/** Gives what is new. `paused` says why nothing is being recorded, and is empty if that is about to change. */
export type Source<Item> = () => Promise<Recording<Item> & { readonly paused?: string }>;

/** The function that this returns gives `undefined` while no agent records for the node. */
export function askingAgent<Item>(paths: RunPaths, port?: string): () => Promise<WatchAnswer<Item> | undefined> {
  let after: number | undefined;
  return async () => {
    const answer = await askAgent(paths, "watch", { details: { port, after } });
    after = answer?.cursor;
    return answer as WatchAnswer<Item> | undefined;
  };
}

interface OwnDrops {
  readonly recorder: Recorder<Drop>;
  unlock(): void;
}

function openDrops(paths: RunPaths, pins: Pins): OwnDrops {
  const unlock = lockFile(`${paths.root}/monitor.lock`, "monitor", "the stream of drops");
  try {
    return { recorder: recordDrops(pins), unlock };
  } catch (error) {
    unlock();
    throw error;
  }
}

/** The agent shares the drops among all monitors. While there is none, one monitor can read an eBPF datapath itself. */
export async function dropsOf(paths: RunPaths): Promise<Source<DescribedDrop>> {
  if (!Pins.find(paths) && !(await askAgent(paths, "ping")))
    throw new Error(`no agent is running at ${paths.control}, and no eBPF datapath is loaded.`);
  const fromAgent = askingAgent<DescribedDrop>(paths);
  let own: OwnDrops | undefined;
  return async () => {
    const answer = await fromAgent();
    if (answer) {
      await own?.recorder.close();
      own?.unlock();
      own = undefined;
      return answer;
    }
    try {
      const pins = Pins.find(paths);
      if (!pins) throw new Error("no agent is running");
      own ??= openDrops(paths, pins);
      return await own.recorder.take();
    } catch (error) {
      return { items: [], overflowed: false, paused: (error as Error).message };
    }
  };
}
