/** `tapwright capture` writes pcap of a pod, an uplink or the host. */
import { createWriteStream, openSync } from "node:fs";
import { pipeline } from "node:stream/promises";
import { isatty } from "node:tty";
import { captureLink } from "../linux/capture.ts";
import { compileFilter } from "../linux/capture-filter.ts";
import { ETHERNET, requireLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { inPod } from "../linux/pod-link.ts";
import { addressOf, parseAddress } from "../model/address.ts";
import type { CapturedPacket } from "../model/flow.ts";
import { flowOf } from "../model/packet.ts";
import { type LinkType, pcapHeader, pcapRecord } from "../model/pcap.ts";
import { isCalled, podName } from "../model/pod.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { ConfigProblems } from "../model/problems.ts";
import { tunnelPorts } from "../model/settings.ts";
import { PodStore } from "../pod/store.ts";
import { type Survey, survey } from "./config.ts";
import { askingAgent, following, type Source } from "./watch.ts";

export interface CaptureOptions {
  /** This is "-" for standard output. */
  readonly output: string;
  readonly filter?: string | undefined;
  readonly count?: number | undefined;
  readonly seconds?: number | undefined;
  readonly megabytes: number;
}

interface Tap {
  readonly type: LinkType;
  readonly source: Source<CapturedPacket>;
  close?(): Promise<void>;
}

const EVERY_LINK = 0;

function tapLink(namespace: Namespace, name: string | undefined, filter: string | undefined): Tap {
  const link = name === undefined ? undefined : requireLink(namespace.netlink, name);
  const type = link?.type === ETHERNET ? "ethernet" : "ip";
  const instructions = filter === undefined ? undefined : compileFilter(filter, type).instructions;
  const recorder = namespace.run(() => captureLink(link?.index ?? EVERY_LINK, type, instructions));
  return { type, source: () => recorder.take(), close: () => recorder.close() };
}

function only(accepts: (packet: CapturedPacket) => boolean, tap: Tap): Tap {
  const source: Source<CapturedPacket> = async () => {
    const recording = await tap.source();
    return { ...recording, items: recording.items.filter(accepts) };
  };
  return { ...tap, source };
}

/** Linux does not see what VPP sends on a NIC, so VPP records that. */
function tapVppUplink({ local }: Survey, name: string, filter: string | undefined): Tap {
  const compiled = filter === undefined ? undefined : compileFilter(filter, "ethernet");
  const fromAgent = askingAgent<Omit<CapturedPacket, "bytes"> & { bytes: string }>(local.paths, name);
  const source: Source<CapturedPacket> = async () => {
    const answer = await fromAgent();
    if (!answer) throw new Error("a VPP node's uplink can be captured only while its agent runs");
    return {
      ...answer,
      items: answer.items.map((packet) => ({ ...packet, bytes: Buffer.from(packet.bytes, "base64") })),
    };
  };
  return only((packet) => compiled?.accepts(packet) ?? true, { type: "ethernet", source });
}

/** An eBPF node's host has no port of its own. This takes from all links what a VPP node's tap would carry. */
function tapEbpfHost({ local, model }: Survey, filter: string | undefined): Tap {
  const own = new Set(["127.0.0.1", "::1", ...local.host.localPrefixes().map(addressOf)]);
  const tunnels = tunnelPorts(model.settings);
  const isTheHosts = ({ bytes }: CapturedPacket): boolean => {
    const flow = flowOf(bytes);
    if (!flow || own.has(flow.source) === own.has(flow.destination)) return false;
    return flow.protocol !== PROTOCOLS.udp || !tunnels.includes(flow.destinationPort);
  };
  return only(isTheHosts, tapLink(Namespace.own, undefined, filter));
}

async function openTap(file: string, where: string, filter: string | undefined): Promise<Tap> {
  const surveyed = await survey(file);
  const { model, local } = surveyed;
  const uplinks = model.settings.uplinks.map(({ name }) => name);
  const isVpp = local.takeover.record !== undefined;
  if (where === "host") return isVpp ? tapLink(Namespace.own, uplinks[0], filter) : tapEbpfHost(surveyed, filter);
  const uplink = where === "uplink" ? uplinks[0] : uplinks.find((name) => name === where);
  if (uplink) return isVpp ? tapVppUplink(surveyed, uplink, filter) : tapLink(Namespace.own, uplink, filter);
  const pods = [...new PodStore(local.records, model.pods).pods.values()];
  const pod = pods.find((each) => isCalled(each, where) || each.addresses.includes(parseAddress(where) ?? ""));
  if (!pod)
    throw new ConfigProblems([
      `${JSON.stringify(where)} is no pod of this node. Give uplink, host, or a name or an address that \`tapwright status pods\` lists.`,
    ]);
  const tap = inPod(pod, (namespace) => tapLink(namespace, pod.ifName, filter));
  if (!tap) throw new Error(`the network namespace of ${podName(pod)} is gone`);
  if (pod.memif)
    console.error("tapwright: the packets of this pod's memif port do not pass Linux, and are not captured");
  return tap;
}

export async function capture(file: string, where: string, options: CaptureOptions): Promise<number> {
  const { output, filter, count, seconds, megabytes } = options;
  if (output === "-" && isatty(1)) throw new ConfigProblems(["give --output FILE, or pipe this into `tcpdump -nr -`"]);
  const tap = await openTap(file, where, filter);
  let [packets, bytes] = [0, 0];
  async function* pcap(): AsyncIterable<Buffer> {
    yield pcapHeader(tap.type);
    for await (const packet of following(tap.source, `capturing ${where}`, seconds)) {
      const record = pcapRecord(packet);
      bytes += record.length;
      if (bytes > megabytes * 1e6) return console.error(`stopping at ${megabytes} MB, as --megabytes says`);
      yield record;
      if (++packets === count) return;
    }
  }
  try {
    await pipeline(pcap, output === "-" ? process.stdout : createWriteStream("", { fd: openSync(output, "w", 0o600) }));
  } catch (error) {
    // A reader that has seen enough closes the pipe.
    if ((error as NodeJS.ErrnoException).code !== "EPIPE") throw error;
  } finally {
    await tap.close?.();
  }
  console.error(`captured ${packets} packets`);
  return 0;
}
