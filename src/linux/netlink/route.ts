import { uptime } from "node:os";
import { addressOf, bitsOf, type Family, familyOf, fromBytes, lengthOf, toBytes } from "../../model/address.ts";
import { PROTOCOLS } from "../../model/policy.ts";
import { ignoring } from "../libc.ts";
import { AF, secondsLeft } from "./address.ts";
import {
  Attributes,
  align,
  attribute,
  blankAttribute,
  findAttribute,
  join,
  u8Attribute,
  u32,
  u32Attribute,
} from "./attributes.ts";
import { APPEND, CREATE, EXCLUSIVE, type Netlink, REPLACE } from "./socket.ts";

export const RTM_NEWROUTE = 24;
export const RTM_DELROUTE = 25;
const RTM_GETROUTE = 26;

const RTA = {
  DST: 1,
  SRC: 2,
  OIF: 4,
  GATEWAY: 5,
  PRIORITY: 6,
  PREFSRC: 7,
  METRICS: 8,
  MULTIPATH: 9,
  FLOW: 11,
  CACHEINFO: 12,
  TABLE: 15,
  VIA: 18,
  PREF: 20,
  ENCAP: 22,
  EXPIRES: 23,
  IP_PROTO: 27,
  SPORT: 28,
  DPORT: 29,
  NH_ID: 30,
} as const;
const RTAX_MTU = 2;
const ONLINK = 0x4;
const CLONED = 0x200;
/** Without this flag, the answer to an IPv4 lookup always names the main table. */
const WITH_TABLE = 0x1000;
/** Linux answers so for no route, and for a route or rule that is unreachable, prohibited or a black hole. */
const REFUSALS = ["ENETUNREACH", "EHOSTUNREACH", "EACCES", "EINVAL", "ENODEV"];
const TICKS_PER_SECOND = 100;

/** FENCE is the table of peer/fence.ts. */
export const TABLE = { MAIN: 254, LOCAL: 255, FENCE: 0x7477 } as const;
export const ROUTE_TYPE = { UNICAST: 1, LOCAL: 2, BLACKHOLE: 6, UNREACHABLE: 7, PROHIBIT: 8, THROW: 9 } as const;
export const SCOPE = { UNIVERSE: 0, LINK: 253 } as const;
/** OURS marks the routes and neighbours that tapwright makes. They are never mirrored or restored. */
export const PROTOCOL = { KERNEL: 2, BOOT: 3, STATIC: 4, RA: 9, OURS: 119 } as const;

export interface Hop {
  readonly link: number;
  readonly gateway?: string | undefined;
  readonly weight: number;
  readonly onlink: boolean;
}

export interface Route {
  readonly prefix: string;
  readonly table: number;
  readonly type: number;
  readonly protocol: number;
  readonly scope: number;
  readonly metric: number;
  readonly hops: readonly Hop[];
  readonly source?: string | undefined;
  /** The nested RTAX_* attributes (mtu, advmss and so on), in hex. */
  readonly options?: string | undefined;
  readonly realm?: number | undefined;
  readonly preference?: number | undefined;
  /** In seconds since boot. */
  readonly expires?: number | undefined;
  /** What this route does that neither this type nor VPP's FIB can express. */
  readonly unsupported?: string | undefined;
}

export const mtuOption = (mtu: number): string => u32Attribute(RTAX_MTU, mtu).toString("hex");
export const mtuOf = ({ options = "" }: Route): number | undefined =>
  new Attributes(Buffer.from(options, "hex")).u32(RTAX_MTU);

function parseHop(link: number, flags: number, weight: number, attributes: Attributes): Hop {
  const gateway = attributes.bytes(RTA.GATEWAY) ?? attributes.bytes(RTA.VIA)?.subarray(2);
  return { link, gateway: gateway && fromBytes(gateway), weight, onlink: (flags & ONLINK) !== 0 };
}

function unsupportedIn(body: Buffer, attributes: Attributes[]): string | undefined {
  if (body[2]) return "matches on the source address";
  if (body[3]) return "matches on TOS";
  if (attributes.some((each) => each.has(RTA.ENCAP))) return "encapsulates";
  return attributes[0]?.has(RTA.NH_ID) ? "uses a nexthop object" : undefined;
}

export function parseRoute(body: Buffer): Route | undefined {
  const family: Family | undefined = body[0] === AF[4] ? 4 : body[0] === AF[6] ? 6 : undefined;
  const flags = body.readUInt32LE(8);
  if (!family || flags & CLONED) return undefined;
  const attributes = new Attributes(body, 12);
  const seen = [attributes];
  const hops: Hop[] = [];
  const multipath = attributes.bytes(RTA.MULTIPATH);
  const link = attributes.u32(RTA.OIF);
  if (link !== undefined && !multipath) hops.push(parseHop(link, flags, 1, attributes));
  for (let at = 0; multipath && at + 8 <= multipath.length; at += align(multipath.readUInt16LE(at))) {
    const own = new Attributes(multipath.subarray(at, at + multipath.readUInt16LE(at)), 8);
    seen.push(own);
    hops.push(
      parseHop(multipath.readInt32LE(at + 4), multipath.readUInt8(at + 2), multipath.readUInt8(at + 3) + 1, own),
    );
  }
  const destination = attributes.bytes(RTA.DST) ?? new Uint8Array(family === 4 ? 4 : 16);
  const source = attributes.bytes(RTA.PREFSRC);
  const ticks = attributes.bytes(RTA.CACHEINFO)?.readInt32LE(8);
  return {
    prefix: `${fromBytes(destination)}/${body[1]}`,
    table: attributes.u32(RTA.TABLE) ?? body.readUInt8(4),
    protocol: body.readUInt8(5),
    scope: body.readUInt8(6),
    type: body.readUInt8(7),
    metric: attributes.u32(RTA.PRIORITY) ?? 0,
    hops,
    source: source && fromBytes(source),
    options: attributes.bytes(RTA.METRICS)?.toString("hex"),
    realm: attributes.u32(RTA.FLOW),
    preference: attributes.u8(RTA.PREF),
    expires: ticks ? Math.round(uptime() + ticks / TICKS_PER_SECOND) : undefined,
    unsupported: unsupportedIn(body, seen),
  };
}

export const protocolOf = (body: Buffer): number | undefined => body[5];

export const tableOf = (body: Buffer): number => body.readUInt32LE(findAttribute(body, 12, RTA.TABLE));

/** Returns the messages of the routes that `wanted` picks, for a caller that parses them a slice at a time. */
export const dumpRoutes = (netlink: Netlink, wanted: (body: Buffer) => boolean): Buffer[] =>
  netlink.dump("list routes", RTM_GETROUTE, Buffer.alloc(12), (body) => (wanted(body) ? Buffer.from(body) : undefined));

export const fingerprintRoutes = (netlink: Netlink, wanted: (body: Buffer) => boolean): string =>
  netlink.fingerprint("list routes", RTM_GETROUTE, Buffer.alloc(12), (body) =>
    wanted(body) ? blankAttribute(body, 12, RTA.CACHEINFO) : undefined,
  );

/** Lists the routes of both families and every table. */
export function listRoutes(netlink: Netlink, protocol?: number): Route[] {
  const parse = (body: Buffer): Route | undefined =>
    protocol === undefined || protocolOf(body) === protocol ? parseRoute(body) : undefined;
  return netlink.dump("list routes", RTM_GETROUTE, Buffer.alloc(12), parse);
}

/** A packet of the host's. It has ports if it is UDP, and a `link` if it is bound to one. */
export interface RouteQuestion {
  readonly destination: string;
  readonly source?: string | undefined;
  readonly port?: number;
  readonly sourcePort?: number | undefined;
  readonly link?: number | undefined;
}

/** As `ip route get`. Gives `undefined` if Linux would refuse the packet. */
export function lookUpRoute(netlink: Netlink, question: RouteQuestion): { table: number; hop: Hop } | undefined {
  const { destination, source, port, sourcePort, link } = question;
  const family = familyOf(destination);
  const portAttribute = (type: number, value: number): Buffer => attribute(type, Uint8Array.of(value >> 8, value));
  const request = join(
    Uint8Array.of(AF[family], bitsOf(family), source ? bitsOf(family) : 0, 0, 0, 0, 0, 0),
    u32(WITH_TABLE),
    attribute(RTA.DST, toBytes(destination)),
    source && attribute(RTA.SRC, toBytes(source)),
    port && join(u8Attribute(RTA.IP_PROTO, PROTOCOLS.udp), portAttribute(RTA.DPORT, port)),
    sourcePort && portAttribute(RTA.SPORT, sourcePort),
    link && u32Attribute(RTA.OIF, link),
  );
  return ignoring(REFUSALS, () =>
    netlink.get(`look up ${destination}`, RTM_GETROUTE, request, (body) => {
      const attributes = new Attributes(body, 12);
      return { table: tableOf(body), hop: parseHop(attributes.u32(RTA.OIF) ?? 0, 0, 1, attributes) };
    }),
  );
}

function gatewayAttribute({ gateway }: Hop, family: Family): Buffer | undefined {
  if (!gateway) return undefined;
  if (familyOf(gateway) === family) return attribute(RTA.GATEWAY, toBytes(gateway));
  return attribute(RTA.VIA, join(Uint8Array.of(AF[familyOf(gateway)], 0), toBytes(gateway)));
}

function message(route: Route): Buffer {
  const { prefix, table, protocol, scope, type, metric, hops, source, options, realm, preference, expires } = route;
  const family = familyOf(prefix);
  const only = hops.length === 1 ? hops[0] : undefined;
  const several = hops.map((hop) => {
    const gateway = join(gatewayAttribute(hop, family));
    return join(Uint8Array.of(8 + gateway.length, 0, hop.onlink ? ONLINK : 0, hop.weight - 1), u32(hop.link), gateway);
  });
  return join(
    Uint8Array.of(AF[family], lengthOf(prefix), 0, 0, 0, protocol, scope, type),
    u32(only?.onlink ? ONLINK : 0),
    attribute(RTA.DST, toBytes(addressOf(prefix))),
    u32Attribute(RTA.TABLE, table),
    metric && u32Attribute(RTA.PRIORITY, metric),
    only && u32Attribute(RTA.OIF, only.link),
    only && gatewayAttribute(only, family),
    hops.length > 1 && attribute(RTA.MULTIPATH, join(...several)),
    source && attribute(RTA.PREFSRC, toBytes(source)),
    options && attribute(RTA.METRICS, Buffer.from(options, "hex")),
    realm && u32Attribute(RTA.FLOW, realm),
    preference && u8Attribute(RTA.PREF, preference),
    expires && u32Attribute(RTA.EXPIRES, secondsLeft(expires)),
  );
}

const MODES = { append: APPEND, exclusive: EXCLUSIVE, replace: REPLACE } as const;

/** `mode` says what happens to a route with the same prefix and metric. */
export function addRoute(netlink: Netlink, route: Route, mode: keyof typeof MODES): void {
  netlink.request(`add route ${route.prefix}`, RTM_NEWROUTE, CREATE | MODES[mode], message(route));
}

export function deleteRoute(netlink: Netlink, route: Route): void {
  const request = message({ ...route, options: undefined, expires: undefined });
  ignoring(["ESRCH", "ENODEV"], () => netlink.request(`delete route ${route.prefix}`, RTM_DELROUTE, 0, request));
}

/** The fields that all our own routes share. The metric is each family's default. */
export function ownRoute(prefix: string, hop: Omit<Hop, "weight">): Route {
  const v4 = familyOf(prefix) === 4;
  return {
    prefix,
    table: TABLE.MAIN,
    type: ROUTE_TYPE.UNICAST,
    protocol: PROTOCOL.OURS,
    scope: v4 && !hop.gateway ? SCOPE.LINK : SCOPE.UNIVERSE,
    metric: v4 ? 0 : 1024,
    hops: [{ ...hop, weight: 1 }],
  };
}
