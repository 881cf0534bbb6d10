/** Opens a capture of a pod, an uplink or the host. */

import { Namespace } from "../linux/namespace.ts";
import { ETHERNET, requireLink } from "../linux/netlink/link.ts";
import { captureLink } from "../linux/packets/capture.ts";
import { compileFilter } from "../linux/packets/capture-filter.ts";
import { inPod } from "../linux/pod/link.ts";
import { addressOf, parseAddress } from "../model/address.ts";
import type { CapturedPacket } from "../model/flow.ts";
import { interfaceName } from "../model/network.ts";
import { flowOf } from "../model/packet.ts";
import type { LinkType } from "../model/pcap.ts";
import { isCalled, podKey, podName } from "../model/pod.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { ConfigProblems } from "../model/problems.ts";
import { tunnelPorts } from "../model/settings.ts";
import { interfacePortName } from "../network/vpp.ts";
import { InterfaceStore } from "../pod/interface-store.ts";
import { PodStore } from "../pod/store.ts";
import { memifName } from "../pod/vpp-memif.ts";
import type { Source } from "./recordings.ts";
import { askingAgent } from "./recordings.ts";
import type { Survey } from "./survey.ts";
import { survey } from "./survey.ts";

export interface Capture {
  readonly type: LinkType;
  readonly source: Source<CapturedPacket>;
  /** This says what is not captured, if anything. */
  readonly gap?: string;
  close?(): Promise<void>;
}

const EVERY_LINK = 0;

function captureIn(namespace: Namespace, name: string | undefined, filter: string | undefined): Capture {
  const link = name === undefined ? undefined : requireLink(namespace.netlink, name);
  const type = link?.type === ETHERNET ? "ethernet" : "ip";
  const instructions = filter === undefined ? undefined : compileFilter(filter, type).instructions;
  const recorder = namespace.run(() => captureLink(link?.index ?? EVERY_LINK, type, instructions));
  return { type, source: () => recorder.take(), close: () => recorder.close() };
}

function only(accepts: (packet: CapturedPacket) => boolean, capture: Capture): Capture {
  const source: Source<CapturedPacket> = async () => {
    const recording = await capture.source();
    return { ...recording, items: recording.items.filter(accepts) };
  };
  return { ...capture, source };
}

/** Linux does not see what VPP sends on a NIC or a memif, so VPP records that. */
function captureInVpp(
  { local }: Survey,
  name: string,
  filter: string | undefined,
  type: LinkType = "ethernet",
): Capture {
  const compiled = filter === undefined ? undefined : compileFilter(filter, type);
  const fromAgent = askingAgent<Omit<CapturedPacket, "bytes"> & { bytes: string }>(local.paths, name);
  const source: Source<CapturedPacket> = async () => {
    const answer = await fromAgent();
    if (!answer) throw new Error("VPP's own ports can be captured only while the agent runs");
    return {
      ...answer,
      items: answer.items.map((packet) => ({ ...packet, bytes: Buffer.from(packet.bytes, "base64") })),
    };
  };
  return only((packet) => compiled?.accepts(packet) ?? true, { type, source });
}

/** An eBPF node's host has no port of its own. This takes from all links what a VPP node's tap would carry. */
function captureEbpfHost({ local, model }: Survey, filter: string | undefined): Capture {
  const own = new Set(["127.0.0.1", "::1", ...local.host.localPrefixes().map(addressOf)]);
  const tunnels = tunnelPorts(model.settings);
  const isTheHosts = ({ bytes }: CapturedPacket): boolean => {
    const flow = flowOf(bytes);
    if (!flow || own.has(flow.source) === own.has(flow.destination)) return false;
    return flow.protocol !== PROTOCOLS.udp || !tunnels.includes(flow.destinationPort);
  };
  return only(isTheHosts, captureIn(Namespace.own, undefined, filter));
}

export async function openCapture(file: string, where: string, filter: string | undefined): Promise<Capture> {
  const surveyed = await survey(file);
  const { model, local } = surveyed;
  const uplinks = model.settings.uplinks.map(({ name }) => name);
  const isVpp = local.takeover.record !== undefined;
  if (where === "host") return isVpp ? captureIn(Namespace.own, uplinks[0], filter) : captureEbpfHost(surveyed, filter);
  const uplink = where === "uplink" ? uplinks[0] : uplinks.find((name) => name === where);
  if (uplink) return isVpp ? captureInVpp(surveyed, uplink, filter) : captureIn(Namespace.own, uplink, filter);
  const further = [...new InterfaceStore(local.records, model.interfaces).interfaces.values()].find(
    (each) => interfaceName(each) === where || podKey(each) === where,
  );
  if (further?.isMemif) return captureInVpp(surveyed, interfacePortName(further), filter);
  const ofInterface = further && inPod(further, (namespace) => captureIn(namespace, further.ifName, filter));
  if (ofInterface) return ofInterface;
  const pods = [...new PodStore(local.records, model.pods).pods.values()];
  const name = where.replace(/:memif$/, "");
  const pod = pods.find((each) => isCalled(each, name) || each.addresses.includes(parseAddress(name) ?? ""));
  if (!pod)
    throw new ConfigProblems([
      `${JSON.stringify(where)} is no pod of this node. Give uplink, host, or a name or an address that \`tapwright status pods\` or \`networks\` lists.`,
    ]);
  if (name !== where) {
    if (!pod.memif) throw new ConfigProblems([`the pod ${podName(pod)} has no memif.`]);
    return captureInVpp(surveyed, memifName(pod), filter, pod.memif.layer === 2 ? "ethernet" : "ip");
  }
  const capture = inPod(pod, (namespace) => captureIn(namespace, pod.ifName, filter));
  if (!capture) throw new Error(`the network namespace of ${podName(pod)} is gone`);
  return pod.memif
    ? { ...capture, gap: `this leaves out the pod's memif. Give ${podName(pod)}:memif for that` }
    : capture;
}
