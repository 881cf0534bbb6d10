/** `tapwright monitor` prints each drop. */
import type { DescribedDrop } from "../agent/drops.ts";
import { recordDrops } from "../ebpf/events.ts";
import { Pins } from "../ebpf/pins.ts";
import { ask } from "../linux/unix-socket.ts";
import { type Drop, endText, protocolName, type Recorder } from "../model/flow.ts";
import { RunPaths } from "../model/paths.ts";
import { lockFile } from "../store/lock.ts";
import { runDirOf } from "./run-dir.ts";
import { askingAgent, following, type Source } from "./watch.ts";

function lineOf(time: string, drop: DescribedDrop): string {
  const { reason, detail, origin, link, protocol, length } = drop;
  const end = (address: string, port: number, pod: string | undefined): string =>
    `${endText(address, port)}${pod ? ` (${pod})` : ""}`;
  const flow = `${end(drop.source, drop.sourcePort, drop.sourcePod)} > ${end(drop.destination, drop.destinationPort, drop.destinationPod)}`;
  const where = `from ${origin}${link === "-" ? "" : ` on ${link}`}`;
  return `${time} ${reason} ${where}: ${protocolName(protocol)} ${flow}, ${length} bytes${detail ? ` [${detail}]` : ""}`;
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
function dropsOf(paths: RunPaths): Source<DescribedDrop> {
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

export async function monitor(file: string, json: boolean): Promise<number> {
  const paths = new RunPaths(await runDirOf(file));
  if (!Pins.find(paths) && !(await ask(paths.control, "ping")))
    throw new Error(`no agent is running at ${paths.control}, and no eBPF datapath is loaded.`);
  for await (const drop of following(dropsOf(paths), "watching for drops")) {
    const time = new Date().toISOString();
    console.log(json ? JSON.stringify({ time, ...drop, protocol: protocolName(drop.protocol) }) : lineOf(time, drop));
  }
  return 0;
}
