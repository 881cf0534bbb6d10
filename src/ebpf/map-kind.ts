/** Kinds for the entries of the maps that the agent fills. The maps are ours alone, so any other entry is pruned. */
import { u32 } from "../linux/attributes.ts";
import { ignoring } from "../linux/libc.ts";
import { addressOf, bitsOf, familyOf, lengthOf } from "../model/address.ts";
import { mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Kind } from "../reconcile/kind.ts";
import { addressBytes, addressText, pack, unpack } from "./layouts.ts";
import type { Maps } from "./maps.ts";

/** In an entry that is not as wanted, `value` is hex. */
export interface Entry<Value> {
  readonly key: string;
  readonly value: Value | string;
}

export interface KeyCodec {
  write(key: string): Buffer;
  read(bytes: Buffer): string;
}

export const byNumber: KeyCodec = { write: (key) => u32(Number(key)), read: (bytes) => String(bytes.readUInt32LE()) };
export const byAddress: KeyCodec = { write: addressBytes, read: addressText };
/** An IPv4 address is held in the last 32 of 128 bits. */
export const mappedBits = (address: string): number => 128 - bitsOf(familyOf(address));
export const byPrefix: KeyCodec = {
  write: (key) => pack("prefix", { length: lengthOf(key) + mappedBits(key), address: addressOf(key) }),
  read(bytes) {
    const { length, address } = unpack("prefix", bytes);
    return `${address}/${Number(length) - mappedBits(String(address))}`;
  },
};

export const entryKind = <Value>(map: string): Kind<Entry<Value>> => defineKind(`bpf-${map}`, ({ key }) => key);

export interface EntryFormat<Value> {
  readonly keys: KeyCodec;
  /** Returns the bytes with which the value starts when it is read. Throws ENODEV if it names a link that is gone. */
  bytesOf(value: Value): Buffer;
  /** Give this where what is written differs from what is read back. */
  write?(value: Value, write: (bytes: Buffer) => void): void;
  /** Give the length of `bytesOf` for a large map whose entries depend on nothing else. It then gets a fingerprint. */
  readonly size?: number;
}

export function entryHandler<Value>(kind: Kind<Entry<Value>>, maps: Maps, format: EntryFormat<Value>): Handler {
  const map = maps.get(kind.kind.slice("bpf-".length));
  const { keys, size } = format;
  const put = ({ key, value }: Entry<Value>): void => {
    const write = (bytes: Buffer): void => map.write(keys.write(key), bytes);
    if (format.write) format.write(value as Value, write);
    else write(format.bytesOf(value as Value));
  };
  return handle(kind, {
    list(wanted) {
      const byKey = new Map<string, Entry<Value>>();
      for (const entry of wanted) byKey.set(entry.key, entry);
      return mapInSlices(map.entries(), ([keyBytes, bytes]) => {
        const key = keys.read(keyBytes);
        const entry = byKey.get(key);
        const should = entry && ignoring(["ENODEV"], () => format.bytesOf(entry.value as Value));
        return should?.equals(bytes.subarray(0, should.length)) ? entry : { key, value: bytes.toString("hex", 0, 256) };
      });
    },
    ...(size !== undefined && { fingerprint: () => map.fingerprint(size) }),
    create: put,
    update: put,
    remove: ({ key }) => map.delete(keys.write(key)),
    showCommand: () => map.showCommand,
  });
}
