/** Puts the UDP datagrams together that reach one pod in IP fragments, and cuts up those that it cannot take whole (RFC 791, RFC 8200). */
import { randomBytes } from "node:crypto";
import { PROTOCOLS } from "../../model/policy.ts";

const FRAGMENT_HEADER = 44;
/** The oldest datagram is forgotten beyond the first number, and any that has more pieces than the second. */
const [MAX_DATAGRAMS, MAX_PIECES] = [8, 64];

interface Piece {
  readonly key: string;
  readonly protocol: number;
  readonly offset: number;
  readonly isLast: boolean;
  readonly data: Buffer;
}

/** Gives `undefined` for a packet that is no fragment. */
export function pieceIn(packet: Buffer): Piece | undefined {
  if (packet.readUInt8() >> 4 === 4) {
    const field = packet.readUInt16BE(6);
    const [offset, isLast] = [(field & 0x1fff) * 8, !(field & 0x2000)];
    const key = packet.toString("hex", 4, 6) + packet.toString("hex", 12, 20);
    const data = packet.subarray((packet.readUInt8() & 15) * 4);
    return offset || !isLast ? { key, protocol: packet.readUInt8(9), offset, isLast, data } : undefined;
  }
  if (packet.readUInt8(6) !== FRAGMENT_HEADER || packet.length < 48) return undefined;
  const field = packet.readUInt16BE(42);
  const key = packet.toString("hex", 44, 48) + packet.toString("hex", 8, 40);
  return { key, protocol: packet.readUInt8(40), offset: field & ~7, isLast: !(field & 1), data: packet.subarray(48) };
}

export class Reassembly {
  readonly #datagrams = new Map<string, Map<number, Piece>>();

  /** Returns the datagram, from its UDP header on, if this piece completes it. */
  add(piece: Piece): Buffer | undefined {
    if (piece.protocol !== PROTOCOLS.udp || piece.data.length === 0) return undefined;
    const pieces = this.#datagrams.get(piece.key) ?? new Map<number, Piece>();
    this.#datagrams.set(piece.key, pieces.set(piece.offset, piece));
    const parts: Buffer[] = [];
    for (let next = pieces.get(0); next; next = pieces.get(next.offset + next.data.length)) {
      parts.push(next.data);
      if (!next.isLast) continue;
      this.#datagrams.delete(piece.key);
      return Buffer.concat(parts);
    }
    if (pieces.size > MAX_PIECES) this.#datagrams.delete(piece.key);
    for (const oldest of this.#datagrams.keys())
      if (this.#datagrams.size > MAX_DATAGRAMS) this.#datagrams.delete(oldest);
    return undefined;
  }
}

function setChecksum(header: Buffer): void {
  let sum = 0;
  header.writeUInt16BE(0, 10);
  for (let at = 0; at < header.length; at += 2) sum += header.readUInt16BE(at);
  header.writeUInt16BE(0xffff - (sum % 0xffff || 0xffff), 10);
}

/** Returns the packet in fragments of at most this size. An IPv4 packet may itself be a fragment. */
export function cutUp(packet: Buffer, mtu: number): Buffer[] {
  if (packet.length <= mtu) return [packet];
  const isIPv4 = packet.readUInt8() >> 4 === 4;
  const dataAt = isIPv4 ? (packet.readUInt8() & 15) * 4 : 40;
  const fragmentHeader = isIPv4 ? [] : [Buffer.of(packet.readUInt8(6), 0, 0, 0), randomBytes(4)];
  const shared = Buffer.concat([packet.subarray(0, dataAt), ...fragmentHeader]);
  const step = (mtu - shared.length) & ~7;
  return Array.from({ length: Math.ceil((packet.length - dataAt) / step) }, (_, number) => {
    const offset = number * step;
    const piece = Buffer.concat([shared, packet.subarray(dataAt + offset, dataAt + offset + step)]);
    const hasMore = dataAt + offset + step < packet.length;
    if (isIPv4) {
      piece.writeUInt16BE(piece.length, 2);
      piece.writeUInt16BE(((packet.readUInt16BE(6) & 0x3fff) + offset / 8) | (hasMore ? 0x2000 : 0), 6);
      setChecksum(piece.subarray(0, dataAt));
    } else {
      piece.writeUInt16BE(piece.length - dataAt, 4);
      piece.writeUInt8(FRAGMENT_HEADER, 6);
      piece.writeUInt16BE(offset | Number(hasMore), 42);
    }
    return piece;
  });
}
