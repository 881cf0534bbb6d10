/**
 * The frame relay carries to the wire the few frames that VPP would swallow: the host's ARP and IPv6 announcements, its IGMP
 * reports, and frames that are not IP, such as LLDP. Unlike all other traffic, these need the agent to be running.
 */
import { closeSync } from "node:fs";
import { assemble, type Line } from "../linux/classic-bpf.ts";
import { ignoring, libc, MSG_DONTWAIT, watchDescriptor } from "../linux/libc.ts";
import type { Namespace } from "../linux/namespace.ts";
import { openPacketSocket } from "../linux/packet-sockets.ts";

const OUTGOING = 4;
const PACKET_TYPE = 0xfffff004;
/** Frames relayed in one turn of the event loop. */
const BATCH = 64;

// biome-ignore format: one instruction a line
const FILTER: readonly Line[] = [
  ["load", PACKET_TYPE], ["unless", OUTGOING, "skip"],
  ["load16", 12], ["if", 0x0800, "ip4"], ["if", 0x86dd, "ip6"], ["unless", 0x0806, "relay"],
  // ARP: a reply, or a request for the sender's own address.
  ["load16", 20], ["if", 2, "relay"],
  ["load", 28], ["keep"], ["load", 38], ["if kept", "relay"], ["return", 0],
  "ip4", ["load8", 23], ["if", 2, "relay"], ["return", 0],
  // A neighbour advertisement to a group, from an address that is not link-local: the ND proxy drops those.
  "ip6", ["load8", 20], ["unless", 58, "skip"], ["load8", 54], ["unless", 136, "skip"],
  ["load8", 38], ["unless", 0xff, "skip"], ["load8", 22], ["if", 0xfe, "skip"],
  "relay", ["return", 0xffff],
  "skip", ["return", 0],
];

/** Returns what stops it. */
export function relayFrames(tap: number, parking: Namespace, nic: number): () => void {
  const from = openPacketSocket(tap, assemble(FILTER));
  const to = parking.run(() => openPacketSocket(nic));
  const frame = Buffer.alloc(0x10000);
  const stop = watchDescriptor(from, () => {
    for (let count = 0; count < BATCH; count++) {
      const size = ignoring(["EAGAIN", "ENETDOWN"], () => libc.recv(from, frame, frame.length, MSG_DONTWAIT));
      if (size === undefined) return;
      // As on any link, a frame that cannot be sent now is lost.
      ignoring(["EAGAIN", "ENETDOWN", "ENOBUFS", "ENXIO", "EMSGSIZE", "EINVAL"], () =>
        libc.send(to, frame, size, MSG_DONTWAIT),
      );
    }
  });
  return () => {
    stop();
    closeSync(from);
    closeSync(to);
  };
}
