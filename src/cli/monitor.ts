import { once } from "node:events";
import { type DropEvent, watchDrops } from "../ebpf/events.ts";
import { Pins } from "../ebpf/pins.ts";
import { findLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { RunPaths } from "../model/paths.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { lockFile } from "../store/lock.ts";
import { runDirOf } from "./run-dir.ts";

const NAMES = new Map<number, string>(Object.entries(PROTOCOLS).map(([name, number]) => [number, name]));

function endpoint(address: string, port: number): string {
  if (port === 0) return address;
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

export async function monitor(file: string, json: boolean): Promise<number> {
  const paths = new RunPaths(await runDirOf(file));
  const pins = Pins.find(paths);
  if (!pins) throw new Error(`no eBPF datapath is loaded under ${paths.root}. On a VPP node, use vppctl show errors.`);
  const unlock = lockFile(`${paths.root}/monitor.lock`, "monitor", "the stream of drops");
  const links = new Map<number, string>();
  const print = (event: DropEvent): void => {
    if (!links.has(event.link))
      links.set(event.link, (event.link && findLink(Namespace.own.netlink, event.link)?.name) || "-");
    const full = {
      time: new Date().toISOString(),
      ...event,
      link: links.get(event.link),
      protocol: NAMES.get(event.protocol) ?? event.protocol,
    };
    const flow = `${endpoint(event.source, event.sourcePort)} > ${endpoint(event.destination, event.destinationPort)}`;
    console.log(
      json
        ? JSON.stringify(full)
        : `${full.time} ${event.reason} from ${event.origin} on ${full.link}: ${full.protocol} ${flow}, ${event.length} bytes`,
    );
  };
  const stop = watchDrops(pins, print);
  console.error("watching for drops");
  await Promise.race([once(process, "SIGINT"), once(process, "SIGTERM"), once(process.stdout, "error")]);
  stop();
  unlock();
  return 0;
}
