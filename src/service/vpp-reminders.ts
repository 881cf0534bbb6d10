/**
 * cnat forgets a connection 5 s after its first FIN, although the other end may answer much later. So the loop copies
 * each FIN and RST to the fragment guard's port, where the agent reads them. For a connection that stays half closed,
 * it sends reminders back: segments without any flag, which refresh cnat's session and are then dropped. No packet of
 * the connection waits for the agent, and without it cnat behaves as it always does.
 */
import { closeSync } from "node:fs";
import { assemble, type Line } from "../linux/classic-bpf.ts";
import { ignoring, libc, MSG_DONTWAIT, setReceiveBuffer } from "../linux/libc.ts";
import { findLink, isUp } from "../linux/link.ts";
import type { Namespace } from "../linux/namespace.ts";
import { openPacketSocket } from "../linux/packet-sockets.ts";
import { macToBytes } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { ETHERNET_HEADER, TCP_FLAG } from "../vpp/classifier/match.ts";
import { LOOPBACK_MAC } from "../vpp/loopback-kind.ts";
import { GUARD_MAC, LINUX_END } from "../vpp/reassembly/kinds.ts";
import { type Closing, HalfClosed } from "./half-closed.ts";

/** The copies are read in batches, which costs far less than waking for each. */
const ROUND_MS = 250;
const MAX_BATCH = 4096;
const BUFFER_BYTES = 8 * 1024 * 1024;
const [IPV4, IPV6] = [0x0800, 0x86dd];
const [IPV4_HEADER, IPV6_HEADER, TCP_HEADER] = [20, 40, 20];
const HEADERS = ETHERNET_HEADER + IPV6_HEADER + TCP_HEADER;
/** A frame from this source goes on in the loop as a reassembled datagram does. */
const MACS = Buffer.concat([GUARD_MAC, LOOPBACK_MAC].map(macToBytes));

// biome-ignore format: one test a line
const WHOLE_TCP: readonly Line[] = [
  ["load16", 12], ["if", IPV6, "ip6"], ["unless", IPV4, "skip"],
  ["load8", 14], ["unless", 0x45, "skip"],
  ["load8", 23], ["unless", PROTOCOLS.tcp, "skip"],
  ["load16", 20], ["if", 0, "read"], ["if", 0x4000, "read"], ["return", 0],
  "ip6", ["load8", 20], ["unless", PROTOCOLS.tcp, "skip"],
  "read", ["return", HEADERS],
  "skip", ["return", 0],
];

interface Copy extends Closing {
  readonly frame: Buffer;
}

const tcpStart = (frame: Buffer): number =>
  ETHERNET_HEADER + (frame.readUInt16BE(12) === IPV4 ? IPV4_HEADER : IPV6_HEADER);

function parse(frame: Buffer): Copy | undefined {
  const tcp = tcpStart(frame);
  if (frame.length < tcp + TCP_HEADER) return undefined;
  const isIpv4 = frame.readUInt16BE(12) === IPV4;
  const segment = isIpv4
    ? frame.readUInt16BE(ETHERNET_HEADER + 2) - IPV4_HEADER
    : frame.readUInt16BE(ETHERNET_HEADER + 4);
  const data = segment - (frame.readUInt8(tcp + 12) >> 4) * 4;
  const flags = frame.readUInt8(tcp + 13);
  return {
    frame,
    // The two addresses end the IP header, and the two ports follow.
    key: frame.toString("latin1", tcp - (isIpv4 ? 8 : 32), tcp + 4),
    isReset: (flags & TCP_FLAG.RST) !== 0,
    end: (frame.readUInt32BE(tcp + 4) + data) >>> 0,
    acknowledged: flags & TCP_FLAG.ACK ? frame.readUInt32BE(tcp + 8) : undefined,
  };
}

function reminderOf({ frame }: Copy): Buffer {
  const tcp = tcpStart(frame);
  const reminder = Buffer.from(frame.subarray(0, tcp + TCP_HEADER));
  MACS.copy(reminder);
  reminder.writeUInt16BE((TCP_HEADER / 4) << 12, tcp + 12);
  if (frame.readUInt16BE(12) === IPV6) {
    reminder.writeUInt16BE(TCP_HEADER, ETHERNET_HEADER + 4);
    return reminder;
  }
  reminder.writeUInt16BE(IPV4_HEADER + TCP_HEADER, ETHERNET_HEADER + 2);
  reminder.writeUInt16BE(0, ETHERNET_HEADER + 10);
  let sum = 0;
  for (let at = ETHERNET_HEADER; at < tcp; at += 2) sum += reminder.readUInt16BE(at);
  reminder.writeUInt16BE(0xffff - (sum % 0xffff || 0xffff), ETHERNET_HEADER + 10);
  return reminder;
}

/** `parking` is VPP's network namespace. Returns what stops the reminders. */
export function remindOfHalfClosed(parking: Namespace): () => void {
  const connections = new HalfClosed<Copy>();
  const received = Buffer.alloc(HEADERS);
  let port: number | undefined;
  const closePort = (): void => {
    if (port !== undefined) closeSync(port);
    port = undefined;
  };

  function openPort(): number | undefined {
    const link = findLink(parking.netlink, LINUX_END.name);
    if (!link || !isUp(link)) return undefined;
    port = parking.run(() => openPacketSocket(link.index, assemble(WHOLE_TCP)));
    setReceiveBuffer(port, BUFFER_BYTES);
    return port;
  }

  function round(): void {
    const [socket, now] = [port ?? openPort(), performance.now()];
    if (socket === undefined) return;
    let count = 0;
    for (; count < MAX_BATCH; count++) {
      const size = ignoring(["EAGAIN"], () => libc.recv(socket, received, received.length, MSG_DONTWAIT));
      if (size === undefined) break;
      const copy = parse(Buffer.from(received.subarray(0, size)));
      if (copy) connections.note(copy, now);
    }
    if (count === MAX_BATCH) connections.forgetNewest(now);
    for (const reminder of connections.takeDue(now).map(reminderOf))
      ignoring(["EAGAIN", "ENOBUFS"], () => libc.send(socket, reminder, reminder.length, MSG_DONTWAIT));
  }

  const tryRound = (): void => {
    try {
      round();
    } catch {
      // The port is gone or down, which the reconciler reports and mends. The next round opens it again.
      closePort();
    }
  };
  tryRound();
  const timer = setInterval(tryRound, ROUND_MS).unref();
  return () => {
    clearInterval(timer);
    closePort();
  };
}
