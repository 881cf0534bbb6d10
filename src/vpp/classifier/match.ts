/** Matches for VPP's classifier, which compares a masked frame against sets of values. */
import { addressOf, lengthOf, macToBytes, toBytes } from "../../model/address.ts";

/** Some bits of a frame, by their offset from the start of the Ethernet header. */
export interface Bits {
  readonly at: number;
  readonly value: Uint8Array;
  readonly mask: Uint8Array;
}

export type Exit = "pass" | "punt" | "drop" | "local";

/** One classifier table, in hex. Its matches are sorted. */
export interface Lookup {
  readonly mask: string;
  readonly matches: readonly string[];
  readonly verdict: Exit;
}

export const VECTOR = 16;
export const ETHERNET_HEADER = 14;
const IP = ETHERNET_HEADER;
const PAYLOAD6 = IP + 40;

const exact = (at: number, value: Uint8Array): Bits => ({ at, value, mask: new Uint8Array(value.length).fill(0xff) });
const u16 = (value: number): Uint8Array => Uint8Array.of(value >> 8, value & 0xff);

function prefixAt(at: number, prefix: string): Bits {
  const value = toBytes(addressOf(prefix));
  const mask = value.map((_, position) => 0xff00 >> Math.min(8, Math.max(0, lengthOf(prefix) - position * 8)));
  return { at, value, mask };
}

export const sourceMac = (mac: string): Bits => exact(6, macToBytes(mac));
export const protocol6 = (value: number): Bits => exact(IP + 6, Uint8Array.of(value));
export const icmp6Type = (value: number): Bits => exact(PAYLOAD6, Uint8Array.of(value));
export const payloadLength6 = (length: number): Bits => exact(IP + 4, u16(length));
/** The address that a neighbour solicitation or advertisement is about. */
export const discoveryTarget = (prefix: string): Bits => prefixAt(PAYLOAD6 + 8, prefix);

function render(parts: readonly Bits[], pick: (part: Bits, position: number) => number): string {
  const end = Math.max(1, ...parts.map(({ at, value }) => at + value.length));
  const bytes = Buffer.alloc(Math.ceil(end / VECTOR) * VECTOR);
  for (const part of parts)
    part.mask.forEach((mask, position) => bytes.writeUInt8(mask & pick(part, position), part.at + position));
  return bytes.toString("hex");
}

/** A frame gets `verdict` if it has all the bits of any one alternative. Alternatives with one mask share a table. */
export function when(verdict: Exit, alternatives: readonly (readonly Bits[])[]): Lookup[] {
  const byMask = new Map<string, Set<string>>();
  for (const parts of alternatives) {
    const mask = render(parts, () => 0xff);
    byMask.set(
      mask,
      (byMask.get(mask) ?? new Set<string>()).add(render(parts, ({ value }, position) => value[position] ?? 0)),
    );
  }
  return [...byMask].map(([mask, matches]) => ({ mask, matches: [...matches].sort(), verdict }));
}
