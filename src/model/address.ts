/** Addresses and prefixes travel as canonical text, so that equal values are equal strings and can be keys. */
import ipaddr from "ipaddr.js";

export type Family = 4 | 6;
export const FAMILIES: readonly Family[] = [4, 6];

export const familyOf = (text: string): Family => (text.includes(":") ? 6 : 4);
export const bitsOf = (family: Family): number => (family === 4 ? 32 : 128);
export const addressOf = (prefix: string): string => prefix.slice(0, prefix.indexOf("/"));
export const lengthOf = (prefix: string): number => Number(prefix.slice(prefix.indexOf("/") + 1));
export const hostPrefix = (address: string): string => `${address}/${bitsOf(familyOf(address))}`;
export const defaultPrefix = (family: Family): string => (family === 4 ? "0.0.0.0/0" : "::/0");
export const isLinkLocal6 = (text: string): boolean => /^fe[89ab][0-9a-f]:/.test(text);
export const ofFamily = (texts: readonly string[], family: Family): string[] =>
  texts.filter((text) => familyOf(text) === family);

export function toBytes(address: string): Uint8Array {
  if (familyOf(address) === 6) return Uint8Array.from(ipaddr.IPv6.parse(address).toByteArray());
  const [a, b, c, d] = address.split(".");
  return Uint8Array.of(Number(a), Number(b), Number(c), Number(d));
}

export function fromBytes(bytes: Uint8Array): string {
  if (bytes.length === 4) return `${bytes[0]}.${bytes[1]}.${bytes[2]}.${bytes[3]}`;
  return new ipaddr.IPv6([...bytes]).toRFC5952String();
}

export const toNumber = (address: string): bigint => BigInt(`0x${Buffer.from(toBytes(address)).toString("hex")}`);

export function fromNumber(value: bigint, family: Family): string {
  return fromBytes(Buffer.from(value.toString(16).padStart(bitsOf(family) / 4, "0"), "hex"));
}

/** The canonical form of what a person typed, unless it is no address. Short and octal IPv4 forms are refused. */
export function parseAddress(text: string): string | undefined {
  if (ipaddr.IPv4.isValidFourPartDecimal(text)) return text;
  return ipaddr.IPv6.isValid(text) && !text.includes("%") ? fromBytes(toBytes(text)) : undefined;
}

export function parsePrefix(text: string): string | undefined {
  const [, written = "", length] = /^(.+)\/(\d{1,3})$/.exec(text) ?? [];
  const address = parseAddress(written);
  return address && Number(length) <= bitsOf(familyOf(address)) ? `${address}/${Number(length)}` : undefined;
}

/** The first and last address of a prefix. */
export function rangeOf(prefix: string): [bigint, bigint] {
  const hosts = (1n << BigInt(bitsOf(familyOf(prefix)) - lengthOf(prefix))) - 1n;
  const value = toNumber(addressOf(prefix));
  return [value & ~hosts, value | hosts];
}

export const networkOf = (prefix: string): string =>
  `${fromNumber(rangeOf(prefix)[0], familyOf(prefix))}/${lengthOf(prefix)}`;

/** Whether `outer` holds all of `inner`, an address or a prefix. */
export function contains(outer: string, inner: string): boolean {
  if (familyOf(outer) !== familyOf(inner)) return false;
  const [first, last] = rangeOf(outer);
  const [innerFirst, innerLast] = rangeOf(inner.includes("/") ? inner : hostPrefix(inner));
  return first <= innerFirst && innerLast <= last;
}

/** For testing many addresses against the same few prefixes. */
export function within(prefixes: readonly string[]): (address: string) => boolean {
  const ranges = prefixes.map((prefix) => [familyOf(prefix), ...rangeOf(prefix)] as const);
  return (address) => {
    const value = toNumber(address);
    return ranges.some(([family, first, last]) => family === familyOf(address) && first <= value && value <= last);
  };
}

export const overlaps = (a: string, b: string): boolean => contains(a, b) || contains(b, a);

export const macToBytes = (mac: string): Uint8Array => Buffer.from(mac.replaceAll(":", ""), "hex");
export const macFromBytes = (bytes: Uint8Array): string =>
  Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(":");
