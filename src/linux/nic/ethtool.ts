/** Each acts in the calling thread's namespace. */
import { closeSync } from "node:fs";
import { ignoring, libc, SOCK_CLOEXEC } from "../libc.ts";
import { u32 } from "../netlink/attributes.ts";

const AF_INET = 2;
const SOCK_DGRAM = 2;
const SIOCETHTOOL = 0x8946;
export const COMMAND = {
  DRIVER: 0x3,
  GET_TX_CHECKSUM: 0x16,
  SET_TX_CHECKSUM: 0x17,
  STRINGS: 0x1b,
  GET_CHANNELS: 0x3c,
  GET_FEATURES: 0x3a,
  SET_FEATURES: 0x3b,
} as const;
const FEATURE_NAMES = 4;
const NAME_SIZE = 32;
/** More than any kernel has. The call that lists their names takes no size. */
const MAX_FEATURES = 256;

export function ethtool(name: string, request: Buffer, size = request.length): Buffer {
  const fd = libc.socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const data = Buffer.allocUnsafeSlow(size).fill(0);
  request.copy(data);
  try {
    libc.ioctl(fd, SIOCETHTOOL, { name, data });
  } finally {
    closeSync(fd);
  }
  return data;
}

const textAt = (data: Buffer, at: number): string => data.toString("latin1", at, at + NAME_SIZE).replace(/\0.*/s, "");

/** All are empty where the driver does not say. `bus` is a PCI address, for a NIC that has one. */
export function driverInfo(link: string): { driver: string; firmware: string; bus: string } {
  const data = ignoring(["ENOTSUP", "ENODEV"], () => ethtool(link, u32(COMMAND.DRIVER), 196)) ?? Buffer.alloc(196);
  return { driver: textAt(data, 4), firmware: textAt(data, 68), bus: textAt(data, 100) };
}

/** Receive queues: in use, and possible. `set` fails past `most`. */
export function queuesOf(link: string): { count: number; most: number; set: (count: number) => void } {
  const data = ignoring(["ENOTSUP"], () => ethtool(link, u32(COMMAND.GET_CHANNELS), 36)) ?? Buffer.alloc(36);
  const word = (position: number): number => data.readUInt32LE(position * 4);
  // A driver has either combined channels or separate ones. Each count lies four words after its maximum.
  const maximum = word(4) > 0 ? 4 : 1;
  return {
    count: Math.max(1, word(maximum + 4)),
    most: Math.max(1, word(maximum)),
    set(count) {
      if (count === Math.max(1, word(maximum + 4))) return;
      data.writeUInt32LE(COMMAND.GET_CHANNELS + 1);
      data.writeUInt32LE(count, (maximum + 4) * 4);
      if (!ignoring(["ENOTSUP"], () => ethtool(link, data)))
        throw new Error("the NIC's driver cannot change the number of its queues. Set rxQueues to that number.");
    },
  };
}

export const hasTxOffload = (link: string): boolean =>
  ethtool(link, u32(COMMAND.GET_TX_CHECKSUM, 0)).readUInt32LE(4) !== 0;

/** Segmentation offload depends on checksum offload, and follows it. */
export const setTxOffload = (link: string, on: boolean): void =>
  void ethtool(link, u32(COMMAND.SET_TX_CHECKSUM, Number(on)));

/** By bit. They are the same for every link. */
let featureNames: string[] | undefined;

export function namesOfFeatures(link: string): string[] {
  if (featureNames) return featureNames;
  const names = ethtool(link, u32(COMMAND.STRINGS, FEATURE_NAMES, 0), 12 + MAX_FEATURES * NAME_SIZE);
  featureNames = Array.from({ length: names.readUInt32LE(8) }, (_, bit) => textAt(names, 12 + bit * NAME_SIZE));
  return featureNames;
}

function setFeatures(link: string, chosen: RegExp, on: boolean): void {
  const names = namesOfFeatures(link);
  const masks = Array.from({ length: Math.ceil(names.length / 32) }, (_, word) =>
    names
      .slice(word * 32, word * 32 + 32)
      .reduce((mask, name, bit) => (chosen.test(name) ? mask | (1 << bit) : mask), 0),
  );
  ethtool(link, u32(COMMAND.SET_FEATURES, masks.length, ...masks.flatMap((mask) => [mask, on ? mask : 0])));
}

/** Leaves the offloads that a packet socket can describe to its reader: TCP segments, and TCP and UDP checksums. */
export const keepOnlyPlainOffloads = (link: string): void =>
  setFeatures(link, /^tx-(udp|gre|ipxip|sctp|gso-list|checksum-sctp)/, false);

/** Has Linux finish every frame before it sends it. Segmentation is turned off with the checksums. */
export const turnOffOffloads = (link: string): void => setFeatures(link, /^tx-checksum/, false);

/** Leaves those, and the segments of TCP in a UDP tunnel, which VPP's plugin reads. */
export function keepReadableOffloads(link: string): void {
  keepOnlyPlainOffloads(link);
  setFeatures(link, /^tx-udp_tnl/, true);
}

export const keepVlanTags = (link: string): void => setFeatures(link, /^rx-vlan-(hw-parse|stag-hw-parse)$/, false);
