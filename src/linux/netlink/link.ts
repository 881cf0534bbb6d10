import { macFromBytes, macToBytes } from "../../model/address.ts";
import { ignoring } from "../libc.ts";
import {
  Attributes,
  attribute,
  join,
  nested,
  textAttribute,
  textOf,
  u8Attribute,
  u32,
  u32Attribute,
} from "./attributes.ts";
import { APPEND, CREATE, EXCLUSIVE, type Netlink } from "./socket.ts";

export const RTM_NEWLINK = 16;
export const RTM_DELLINK = 17;
export const RTM_GETLINK = 18;
export const RTM_SETLINK = 19;
const RTM_NEWLINKPROP = 108;

const IFLA = {
  ADDRESS: 1,
  IFNAME: 3,
  MTU: 4,
  LINK: 5,
  MASTER: 10,
  TXQLEN: 13,
  LINKINFO: 18,
  IFALIAS: 20,
  AF_SPEC: 26,
  GROUP: 27,
  NET_NS_FD: 28,
  EXT_MASK: 29,
  CARRIER: 33,
  LINK_NETNSID: 37,
  XDP: 43,
  NEW_IFINDEX: 49,
  PROP_LIST: 52,
  ALT_IFNAME: 53,
} as const;
const INFO_KIND = 1;
const INFO_DATA = 2;
const INFO_PORT_KIND = 4;
const INFO_PORT_DATA = 5;
const VETH_PEER = 1;
const VXLAN_LINK = 3;
const XDP_FD = 1;
const XDP_ATTACHED = 2;
const AF_INET = 2;
const AF_INET6 = 10;
const INET_CONF = 1;
const INET6_CONF = 2;
const INET6_TOKEN = 7;
const SKIP_STATS = 8;

export const ETHERNET = 1;
export const LOOPBACK = 772;
/** The largest MTU of a veth or a VXLAN device. */
export const MAX_MTU = 65535;
export const IFF = {
  UP: 0x1,
  POINTOPOINT: 0x10,
  NOARP: 0x80,
  PROMISC: 0x100,
  ALLMULTI: 0x200,
  MULTICAST: 0x1000,
  LOWER_UP: 0x10000,
} as const;

export interface Link {
  readonly index: number;
  readonly name: string;
  /** ARPHRD_*. */
  readonly type: number;
  readonly flags: number;
  /** Such as veth or tun. Empty for hardware. */
  readonly kind: string;
  readonly mac: string;
  readonly mtu: number;
  readonly txQueueLength: number;
  readonly group: number;
  readonly alias: string;
  readonly altNames: readonly string[];
  readonly master: number | undefined;
  /** The link in this namespace that this one is stacked on. */
  readonly lower: number | undefined;
  /** The id by which this namespace knows the one that holds the veth's other end. */
  readonly peerNamespace: number | undefined;
  readonly xdp: boolean;
  /** The IPv6 interface identifier that the operator chose for SLAAC, in hex. */
  readonly token: string | undefined;
  /** A VXLAN or VLAN device's own attributes, in hex. */
  readonly data: string;
}

export function parseLink(body: Buffer): Link {
  const attributes = new Attributes(body, 16);
  const info = attributes.nested(IFLA.LINKINFO);
  const kind = info.text(INFO_KIND) ?? "";
  const stacked = kind !== "veth" && !attributes.has(IFLA.LINK_NETNSID);
  const token = attributes.nested(IFLA.AF_SPEC).nested(AF_INET6).bytes(INET6_TOKEN);
  const lower = kind === "vxlan" ? info.nested(INFO_DATA).u32(VXLAN_LINK) : attributes.u32(IFLA.LINK);
  return {
    index: body.readInt32LE(4),
    name: attributes.text(IFLA.IFNAME) ?? "",
    type: body.readUInt16LE(2),
    flags: body.readUInt32LE(8),
    kind,
    mac: macFromBytes(attributes.bytes(IFLA.ADDRESS) ?? new Uint8Array()),
    mtu: attributes.u32(IFLA.MTU) ?? 0,
    txQueueLength: attributes.u32(IFLA.TXQLEN) ?? 0,
    group: attributes.u32(IFLA.GROUP) ?? 0,
    alias: attributes.text(IFLA.IFALIAS) ?? "",
    altNames: attributes.nested(IFLA.PROP_LIST).all(IFLA.ALT_IFNAME).map(textOf),
    master: attributes.u32(IFLA.MASTER),
    lower: stacked ? lower : undefined,
    peerNamespace: attributes.u32(IFLA.LINK_NETNSID),
    xdp: Boolean(attributes.nested(IFLA.XDP).u8(XDP_ATTACHED)),
    token: token?.some(Boolean) ? token.toString("hex") : undefined,
    data: ["vxlan", "vlan"].includes(kind) ? (info.bytes(INFO_DATA)?.toString("hex") ?? "") : "",
  };
}

export const isUp = (link: Link): boolean => (link.flags & IFF.UP) !== 0;

export interface LinkChange {
  readonly name?: string;
  readonly mac?: string;
  readonly mtu?: number;
  readonly txQueueLength?: number;
  readonly group?: number;
  readonly alias?: string;
  readonly master?: number;
  readonly token?: string;
  readonly carrier?: boolean;
  /** IFF_* bits to raise and to clear. */
  readonly set?: number;
  readonly clear?: number;
  /** Moves the link, which takes it down and strips its addresses and routes. */
  readonly namespace?: { readonly fd: number };
  /** Its index in the namespace that it moves to. */
  readonly newIndex?: number;
  /** For a new link: the one that it is stacked on. */
  readonly lower?: number;
}

function message(index: number, change: LinkChange = {}): Buffer {
  const { name, mac, mtu, txQueueLength, group, alias, master, token, carrier, set = 0, clear = 0 } = change;
  return join(
    u32(0, index, set, set | clear),
    name && textAttribute(IFLA.IFNAME, name),
    mac && attribute(IFLA.ADDRESS, macToBytes(mac)),
    mtu && u32Attribute(IFLA.MTU, mtu),
    txQueueLength !== undefined && u32Attribute(IFLA.TXQLEN, txQueueLength),
    group !== undefined && u32Attribute(IFLA.GROUP, group),
    alias !== undefined && attribute(IFLA.IFALIAS, Buffer.from(alias)),
    master !== undefined && u32Attribute(IFLA.MASTER, master),
    carrier !== undefined && u8Attribute(IFLA.CARRIER, Number(carrier)),
    token && nested(IFLA.AF_SPEC, nested(AF_INET6, attribute(INET6_TOKEN, Buffer.from(token, "hex")))),
    change.namespace && u32Attribute(IFLA.NET_NS_FD, change.namespace.fd),
    change.lower && u32Attribute(IFLA.LINK, change.lower),
    change.newIndex && u32Attribute(IFLA.NEW_IFINDEX, change.newIndex),
  );
}

const withoutStatistics = u32Attribute(IFLA.EXT_MASK, SKIP_STATS);

export function listLinks(netlink: Netlink): Link[] {
  return netlink.dump("list links", RTM_GETLINK, join(message(0), withoutStatistics), parseLink);
}

export function findLink(netlink: Netlink, which: string | number): Link | undefined {
  const request = join(typeof which === "number" ? message(which) : message(0, { name: which }), withoutStatistics);
  return ignoring(["ENODEV"], () => netlink.get(`find link ${which}`, RTM_GETLINK, request, parseLink));
}

export function requireLink(netlink: Netlink, which: string | number): Link {
  const link = findLink(netlink, which);
  if (!link) throw Object.assign(new Error(`link ${which} is gone`), { code: "ENODEV" });
  return link;
}

export function changeLink(netlink: Netlink, link: Pick<Link, "index" | "name">, change: LinkChange): void {
  netlink.request(`change link ${link.name}`, RTM_SETLINK, 0, message(link.index, change));
}

export function detachXdp(netlink: Netlink, { index, name }: Link): void {
  const request = join(message(index), nested(IFLA.XDP, u32Attribute(XDP_FD, -1)));
  netlink.request(`detach the XDP program of ${name}`, RTM_SETLINK, 0, request);
}

export function addAltName(netlink: Netlink, link: Link, name: string): void {
  const request = join(message(link.index), nested(IFLA.PROP_LIST, textAttribute(IFLA.ALT_IFNAME, name)));
  netlink.request(`name ${link.name} also ${name}`, RTM_NEWLINKPROP, CREATE | EXCLUSIVE | APPEND, request);
}

/** Makes a link, with that `index` if one is given. With `namespace` it is made there, and its `lower` is here. */
export function addLink(
  netlink: Netlink,
  kind: string,
  link: LinkChange & { name: string; index?: number },
  data?: Buffer,
): void {
  const info = nested(IFLA.LINKINFO, textAttribute(INFO_KIND, kind), data && nested(INFO_DATA, data));
  netlink.request(
    `create ${kind} ${link.name}`,
    RTM_NEWLINK,
    CREATE | EXCLUSIVE,
    join(message(link.index ?? 0, link), info),
  );
}

/** A link has settings of its own kind, and those of the bond or bridge whose port it is. */
export type SettingsPart = "own" | "port";

const SETTINGS = { own: [INFO_KIND, INFO_DATA], port: [INFO_PORT_KIND, INFO_PORT_DATA] } as const;

export function readSettings(netlink: Netlink, { index, name }: Link, part: SettingsPart): Attributes {
  const parse = (body: Buffer): Buffer =>
    Buffer.from(new Attributes(body, 16).nested(IFLA.LINKINFO).bytes(SETTINGS[part][1]) ?? []);
  return new Attributes(netlink.get(`read link ${name}`, RTM_GETLINK, message(index), parse) ?? Buffer.alloc(0));
}

export function changeSettings(
  netlink: Netlink,
  { index, name }: Link,
  part: SettingsPart,
  kind: string,
  data: Buffer,
): void {
  const info = nested(IFLA.LINKINFO, textAttribute(SETTINGS[part][0], kind), nested(SETTINGS[part][1], data));
  netlink.request(`set an option of ${name}`, RTM_NEWLINK, 0, join(message(index), info));
}

export function createLink(netlink: Netlink, kind: string, link: LinkChange & { name: string }, data?: Buffer): Link {
  addLink(netlink, kind, link, data);
  return requireLink(netlink, link.name);
}

export function createVeth(netlink: Netlink, link: LinkChange & { name: string }, peer: LinkChange): Link {
  return createLink(netlink, "veth", link, attribute(VETH_PEER, message(0, peer)));
}

/** Succeeds if the link is already gone. */
export function deleteLink(netlink: Netlink, which: string | number): void {
  const request = typeof which === "number" ? message(which) : message(0, { name: which });
  ignoring(["ENODEV"], () => netlink.request(`delete link ${which}`, RTM_DELLINK, 0, request));
}

/** Returns the values of a link's sysctls under `conf`, as bytes. */
export function confBytes(netlink: Netlink, index: number): Buffer[] {
  const parse = (body: Buffer): Buffer[] => {
    const families = new Attributes(Buffer.from(body), 16).nested(IFLA.AF_SPEC);
    return [families.nested(AF_INET).bytes(INET_CONF) ?? [], families.nested(AF_INET6).bytes(INET6_CONF) ?? []].flat();
  };
  return netlink.get(`read link ${index}`, RTM_GETLINK, join(message(index), withoutStatistics), parse) ?? [];
}
