/** The pcap file format, in little-endian order and with microseconds. */
import type { CapturedPacket } from "./flow.ts";

/** What a packet starts with. */
export const LINK_TYPES = { ethernet: 1, ip: 101 } as const;
export type LinkType = keyof typeof LINK_TYPES;

export const SNAP_LENGTH = 262_144;
const MAGIC = 0xa1b2c3d4;
const VERSION_2_4 = 0x0004_0002;
const FILE_HEADER = 24;
const RECORD_HEADER = 16;

const words = (...values: number[]): Buffer => Buffer.from(Uint32Array.from(values).buffer);

export const pcapHeader = (type: LinkType): Buffer => words(MAGIC, VERSION_2_4, 0, 0, SNAP_LENGTH, LINK_TYPES[type]);

export const pcapRecord = ({ time, length, bytes }: CapturedPacket): Buffer =>
  Buffer.concat([words(Math.floor(time / 1e6), time % 1e6, bytes.length, length), bytes]);

export function packetsIn(file: Buffer): CapturedPacket[] {
  const packets: CapturedPacket[] = [];
  for (let at = FILE_HEADER; at + RECORD_HEADER <= file.length; ) {
    const word = (position: number): number => file.readUInt32LE(at + 4 * position);
    const end = at + RECORD_HEADER + word(2);
    packets.push({ time: word(0) * 1e6 + word(1), length: word(3), bytes: file.subarray(at + RECORD_HEADER, end) });
    at = end;
  }
  return packets;
}
