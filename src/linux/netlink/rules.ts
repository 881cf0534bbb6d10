/** Policy routing: the host's rules, and the tables besides the main one that they lead to. */
import { contains, defaultPrefix, FAMILIES, type Family, fromBytes, networkOf } from "../../model/address.ts";
import { ignoring } from "../libc.ts";
import { AF } from "./address.ts";
import { Attributes, join, u8Attribute, u32, u32Attribute } from "./attributes.ts";
import { dumpRoutes, PROTOCOL, parseRoute, type Route, TABLE } from "./route.ts";
import { CREATE, EXCLUSIVE, type Netlink } from "./socket.ts";

export const RTM_NEWRULE = 32;
export const RTM_DELRULE = 33;
const RTM_GETRULE = 34;
const FRA = {
  DESTINATION: 1,
  SOURCE: 2,
  INPUT: 3,
  PRIORITY: 6,
  MARK: 10,
  TUNNEL: 12,
  SUPPRESS_GROUP: 13,
  SUPPRESS_LENGTH: 14,
  TABLE: 15,
  OUTPUT: 17,
  USERS: 20,
  PROTOCOL: 21,
} as const;
/** A pod's packet has no mark, user or bound device, and does not come by a link that a rule could name. */
const HOST_SELECTORS = [FRA.INPUT, FRA.MARK, FRA.TUNNEL, FRA.OUTPUT, FRA.USERS];
/** These select by the protocol, the two ports, DSCP and the flow label. */
const PACKET_SELECTORS = [22, 23, 24, 25, 26];
const ACTION = { LOOK_UP: 1, GO_TO: 2, NOTHING: 3 } as const;
const INVERTED = 2;
const UNSET = 0xffffffff;
/** The kernel's own rule for the main table. That for the table "default" follows it. */
const MAIN_PRIORITY = 32766;

export interface Rule {
  /** This is absent if the rule refuses the packet. */
  readonly table: number | undefined;
  readonly from: string;
  readonly to: string;
  /** For how many of the pods' packets between those prefixes the rule holds. */
  readonly holdsFor: "all" | "some" | "none";
}

export interface PolicyRouting {
  /** The rules that are neither the kernel's nor ours, in their order. */
  readonly rules: readonly Rule[];
  /** The routes of their tables, but for the main one. */
  readonly routes: readonly Route[];
}

export const isOtherTable = (table: number): boolean => table !== TABLE.MAIN && table !== TABLE.LOCAL;

/** Whether a rule may refuse a packet to this prefix, or route it by another table. */
export const mayDivert = ({ rules, routes }: PolicyRouting, prefix: string): boolean =>
  rules.some(
    ({ table, to }) =>
      contains(to, prefix) &&
      (table === undefined || routes.some((route) => route.table === table && contains(route.prefix, prefix))),
  );

function parseRule(body: Buffer): Rule | undefined {
  const family = FAMILIES.find((each) => AF[each] === body[0]);
  const [tos, action, attributes] = [body[3], body[7], new Attributes(body, 12)];
  const [table = 0, priority = 0] = [attributes.u32(FRA.TABLE), attributes.u32(FRA.PRIORITY)];
  const isStock =
    [0, TABLE.LOCAL, TABLE.FENCE].includes(table) || [MAIN_PRIORITY, MAIN_PRIORITY + 1].includes(priority);
  if (!family || action === ACTION.NOTHING || (action === ACTION.LOOK_UP && isStock)) return undefined;
  // A jump may pass over any rule, and so end in the main table.
  const target = { table: action === ACTION.LOOK_UP ? table : action === ACTION.GO_TO ? TABLE.MAIN : undefined };
  const everywhere = defaultPrefix(family);
  if (body.readUInt32LE(8) & INVERTED) return { ...target, from: everywhere, to: everywhere, holdsFor: "some" };
  const prefix = (type: number, length: number | undefined): string => {
    const bytes = attributes.bytes(type);
    return bytes ? networkOf(`${fromBytes(bytes)}/${length}`) : everywhere;
  };
  const has = (type: number): boolean => attributes.has(type);
  const suppresses = [FRA.SUPPRESS_GROUP, FRA.SUPPRESS_LENGTH].some(
    (type) => (attributes.u32(type) ?? UNSET) !== UNSET,
  );
  const isPartial =
    tos || PACKET_SELECTORS.some(has) || suppresses || action === ACTION.GO_TO || priority > MAIN_PRIORITY;
  return {
    ...target,
    from: prefix(FRA.SOURCE, body[2]),
    to: prefix(FRA.DESTINATION, body[1]),
    holdsFor: HOST_SELECTORS.some(has) ? "none" : isPartial ? "some" : "all",
  };
}

export function readPolicyRouting(netlink: Netlink): PolicyRouting {
  const rules =
    ignoring(["ENOTSUP", "EAFNOSUPPORT"], () => netlink.dump("list rules", RTM_GETRULE, Buffer.alloc(12), parseRule)) ??
    [];
  const tables = new Set(rules.map(({ table }) => table));
  const messages = rules.length > 0 ? dumpRoutes(netlink, (body) => isOtherTable(body.readUInt8(4))) : [];
  const routes = messages.flatMap((body) => parseRoute(body) ?? []).filter(({ table }) => tables.has(table));
  // The time until a route expires is always changing, and means nothing to the dataplane.
  return { rules, routes: routes.map((route) => ({ ...route, expires: undefined })) };
}

/** A rule that has every packet of a family looked up in a table. */
export interface TableRule {
  readonly family: Family;
  readonly priority: number;
  readonly table: number;
}

/** systemd-networkd deletes the rules that it does not know, unless they have the kernel's protocol. */
const ruleMessage = ({ family, priority, table }: TableRule): Buffer =>
  join(
    Uint8Array.of(AF[family], 0, 0, 0, 0, 0, 0, ACTION.LOOK_UP),
    u32(0),
    u32Attribute(FRA.PRIORITY, priority),
    u32Attribute(FRA.TABLE, table),
    u8Attribute(FRA.PROTOCOL, PROTOCOL.KERNEL),
  );

export const addTableRule = (netlink: Netlink, rule: TableRule): void =>
  netlink.request(`add the rule for table ${rule.table}`, RTM_NEWRULE, CREATE | EXCLUSIVE, ruleMessage(rule));

export function deleteTableRule(netlink: Netlink, rule: TableRule): void {
  ignoring(["ENOENT"], () =>
    netlink.request(`delete the rule for table ${rule.table}`, RTM_DELRULE, 0, ruleMessage(rule)),
  );
}

export function listTableRules(netlink: Netlink, table: number): TableRule[] {
  const parse = (body: Buffer): TableRule | undefined => {
    const attributes = new Attributes(body, 12);
    const family = FAMILIES.find((each) => AF[each] === body[0]);
    const priority = attributes.u32(FRA.PRIORITY) ?? 0;
    return family && attributes.u32(FRA.TABLE) === table ? { family, priority, table } : undefined;
  };
  return (
    ignoring(["ENOTSUP", "EAFNOSUPPORT"], () => netlink.dump("list rules", RTM_GETRULE, Buffer.alloc(12), parse)) ?? []
  );
}
