import { familyOf, fromBytes, macFromBytes, macToBytes, toBytes } from "../../model/address.ts";
import { ignoring } from "../libc.ts";
import { AF } from "./address.ts";
import { Attributes, attribute, blankAttribute, findAttribute, join, u8Attribute, u32 } from "./attributes.ts";
import { PROTOCOL } from "./route.ts";
import { CREATE, type Netlink, REPLACE } from "./socket.ts";

export const RTM_NEWNEIGH = 28;
export const RTM_DELNEIGH = 29;
const RTM_GETNEIGH = 30;
const RTM_GETNEIGHTBL = 66;

const NDA = { DST: 1, LLADDR: 2, CACHEINFO: 3, PROTOCOL: 12 } as const;
const NDTA_PARMS = 6;
const NDTPA_IFINDEX = 1;
/** The parameters before these are counts and random times. */
const NDTPA_SETTINGS = Array.from({ length: 16 }, (_, position) => 4 + position);
const AF_BRIDGE = 7;

export const NTF = { USE: 0x1, SELF: 0x2, MASTER: 0x4, PROXY: 0x8, ROUTER: 0x80 } as const;
export const NUD = {
  INCOMPLETE: 0x1,
  REACHABLE: 0x2,
  STALE: 0x4,
  PROBE: 0x10,
  FAILED: 0x20,
  NOARP: 0x40,
  PERMANENT: 0x80,
} as const;

export interface Neighbour {
  readonly link: number;
  readonly address: string;
  readonly mac?: string | undefined;
  readonly state: number;
  readonly flags: number;
  readonly protocol?: number | undefined;
}

export const isPermanent = ({ state }: Neighbour): boolean => (state & NUD.PERMANENT) !== 0;

export function parseNeighbour(body: Buffer): Neighbour | undefined {
  const attributes = new Attributes(body, 12);
  const address = attributes.bytes(NDA.DST);
  const mac = attributes.bytes(NDA.LLADDR);
  const state = body.readUInt16LE(8);
  // NOARP entries are the kernel's own notes on multicast groups and links that resolve nothing.
  if (!address || (body[0] !== AF[4] && body[0] !== AF[6]) || state & NUD.NOARP) return undefined;
  return {
    link: body.readInt32LE(4),
    address: fromBytes(address),
    mac: mac?.length === 6 ? macFromBytes(mac) : undefined,
    state,
    flags: body.readUInt8(10),
    protocol: attributes.u8(NDA.PROTOCOL),
  };
}

const header = (family: number, link: number, state: number, flags: number): Buffer =>
  u32(family, link, state | (flags << 16));

/** With NTF.PROXY as `flags`, the addresses that the host answers for on others' behalf. */
export function listNeighbours(netlink: Netlink, flags = 0, wanted?: (body: Buffer) => boolean): Neighbour[] {
  const parse = (body: Buffer): Neighbour | undefined => (wanted?.(body) === false ? undefined : parseNeighbour(body));
  return netlink.dump("list neighbours", RTM_GETNEIGH, header(0, 0, 0, flags), parse);
}

/** Tells from a neighbour's message alone whether tapwright made it. */
export const isOurNeighbour = (body: Buffer): boolean => body[findAttribute(body, 12, NDA.PROTOCOL)] === PROTOCOL.OURS;

export const fingerprintOurNeighbours = (netlink: Netlink): string =>
  netlink.fingerprint("list neighbours", RTM_GETNEIGH, header(0, 0, 0, 0), (body) =>
    isOurNeighbour(body) ? blankAttribute(body, 12, NDA.CACHEINFO) : undefined,
  );

function message({ link, address, mac, state, flags, protocol }: Neighbour): Buffer {
  return join(
    header(AF[familyOf(address)], link, state, flags),
    attribute(NDA.DST, toBytes(address)),
    mac && attribute(NDA.LLADDR, macToBytes(mac)),
    protocol && u8Attribute(NDA.PROTOCOL, protocol),
  );
}

export function putNeighbour(netlink: Netlink, neighbour: Neighbour): void {
  netlink.request(`add neighbour ${neighbour.address}`, RTM_NEWNEIGH, CREATE | REPLACE, message(neighbour));
}

/** Has Linux ask again at the next packet for the neighbours that have not answered yet, and not only after a second. */
export function forgetUnanswered(netlink: Netlink, link: number): void {
  for (const each of listNeighbours(netlink))
    if (each.link === link && each.state === NUD.INCOMPLETE) deleteNeighbour(netlink, each);
}

export function deleteNeighbour(netlink: Netlink, neighbour: Neighbour): void {
  const what = `delete neighbour ${neighbour.address}`;
  ignoring(["ENOENT", "ENODEV"], () => netlink.request(what, RTM_DELNEIGH, 0, message(neighbour)));
}

/** A bridge keeps frames for its ports' own MACs to itself. This makes it forward them. */
export function forgetBridgePortMac(netlink: Netlink, port: number, mac: string): void {
  const request = join(header(AF_BRIDGE, port, NUD.PERMANENT, NTF.MASTER), attribute(NDA.LLADDR, macToBytes(mac)));
  ignoring(["ENOENT"], () => netlink.request(`forget ${mac} on the bridge`, RTM_DELNEIGH, 0, request));
}

/** Returns the values of a link's sysctls under `neigh`, as bytes. */
export const neighBytes = (netlink: Netlink, link: number): Buffer[] =>
  netlink
    .dump("list the neighbour tables", RTM_GETNEIGHTBL, u32(0), (body) =>
      new Attributes(Buffer.from(body), 4).nested(NDTA_PARMS),
    )
    .filter((parameters) => parameters.u32(NDTPA_IFINDEX) === link)
    .flatMap((parameters) => NDTPA_SETTINGS.flatMap((type) => parameters.bytes(type) ?? []));
