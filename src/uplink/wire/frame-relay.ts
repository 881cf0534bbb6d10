/**
 * The frame relay carries to the wire the few frames that VPP would swallow: the host's ARP and IPv6 announcements, its IGMP
 * reports, and frames that are not IP, such as LLDP. Unlike all other traffic, these need the agent to be running.
 */
import { closeSync } from "node:fs";
import { ignoring, libc, MSG_DONTWAIT } from "../../linux/libc.ts";
import type { Namespace } from "../../linux/namespace.ts";
import { assemble, type Line } from "../../linux/packets/classic-bpf.ts";
import { IS_OUTGOING, openPacketSocket, readFrames } from "../../linux/packets/packet-sockets.ts";
import { toNumber } from "../../model/address.ts";
import { HOST_HOP } from "../../vpp/uplink-view.ts";

// biome-ignore format: one instruction a line
const FILTER: readonly Line[] = [
  ...IS_OUTGOING,
  ["load16", 12], ["if", 0x0800, "ip4"], ["if", 0x86dd, "ip6"], ["unless", 0x0806, "relay"],
  // ARP: a reply that is not for the agent, or a request for the sender's own address.
  ["load", 38], ["if", Number(toNumber(HOST_HOP[4])), "skip"],
  ["load16", 20], ["if", 2, "relay"],
  ["load", 28], ["keep"], ["load", 38], ["if kept", "relay"], ["return", 0],
  "ip4", ["load8", 23], ["if", 2, "relay"], ["return", 0],
  // A neighbour advertisement to a group, from an address that is not link-local: the ND proxy drops those.
  "ip6", ["load8", 20], ["unless", 58, "skip"], ["load8", 54], ["unless", 136, "skip"],
  ["load8", 38], ["unless", 0xff, "skip"], ["load8", 22], ["if", 0xfe, "skip"],
  "relay", ["return", 0xffff],
  "skip", ["return", 0],
];

const BOTH_MACS = 12;

const tagged = (frame: Buffer, vlan: number): Buffer =>
  Buffer.concat([frame.subarray(0, BOTH_MACS), Buffer.of(0x81, 0, vlan >> 8, vlan & 0xff), frame.subarray(BOTH_MACS)]);

/** Each frame gets the tag of `vlan`, if that is given. Returns what stops it. */
export function relayFrames(tap: number, parking: Namespace, nic: number, vlan?: number): () => void {
  const from = openPacketSocket(tap, assemble(FILTER));
  const to = parking.run(() => openPacketSocket(nic));
  // As on any link, a frame that cannot be sent now is lost.
  const stop = readFrames(from, (read) => {
    const frame = vlan === undefined ? read : tagged(read, vlan);
    ignoring(["EAGAIN", "ENETDOWN", "ENOBUFS", "ENXIO", "EMSGSIZE", "EINVAL"], () =>
      libc.send(to, frame, frame.length, MSG_DONTWAIT),
    );
  });
  return () => {
    stop();
    closeSync(to);
  };
}
