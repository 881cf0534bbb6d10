/**
 * The host's policy routing, for the packets that Linux does not see. The table `ruled_routes` has the destinations that a
 * rule may take away from the main table. Linux gets the flows that pods open to those, and judges its rules itself.
 *
 * It cannot route what has one of its own addresses, such as the answer of a NodePort. So a row's
 * value is the VPP table for those: that of the gateway which the rules by destination lead to, an empty one if they
 * refuse the packet or lead it to another link, or else zero.
 */

import { byPrefix, rowHandler, rowKind } from "../../flow/row-kind.ts";
import type { Tables } from "../../flow/table.ts";
import type { Host } from "../../linux/host.ts";
import { u32 } from "../../linux/netlink/attributes.ts";
import { ROUTE_TYPE, type Route, TABLE } from "../../linux/netlink/route.ts";
import type { Rule } from "../../linux/netlink/rules.ts";
import { addressOf, familyOf, lengthOf, networkOf, overlaps, rangeOf } from "../../model/address.ts";
import type { Span } from "../../model/prefixes.ts";
import type { Handler, Resource } from "../../reconcile/kind.ts";
import { isOnUplink, usesUplink } from "./other-exits.ts";
import { MAX_GATEWAYS, mayGoToMainTable, policyGateways, tableFor } from "./policy-gateways.ts";

/** The rows are part of the node's own resources, which are built whole at each change. */
const MAX_ROUTES = 2000;
const MAX_RULES = 256;

const ruledRow = rowKind<number>("ruled_routes");

export const ruledRouteHandler = (tables: Tables): Handler =>
  rowHandler(ruledRow, tables, { keys: byPrefix, bytesOf: (table) => u32(table), size: 4 });

/** One of the host's other tables, in one family. */
class OtherTable {
  readonly best = new Map<string, Route>();
  readonly #lengths: number[];

  constructor(routes: readonly Route[]) {
    for (const route of routes.toSorted((a, b) => b.metric - a.metric)) this.best.set(route.prefix, route);
    this.#lengths = [...new Set([...this.best.keys()].map(lengthOf))].sort((a, b) => b - a);
  }

  /** Returns the route that decides for the whole prefix, more specific ones aside. */
  lookUp(prefix: string): Route | undefined {
    for (const length of this.#lengths.filter((each) => each <= lengthOf(prefix))) {
      const route = this.best.get(networkOf(`${addressOf(prefix)}/${length}`));
      if (route) return route.type === ROUTE_TYPE.THROW ? undefined : route;
    }
    return undefined;
  }
}

const tableKey = (table: number | undefined, prefix: string): string => `${table} ${familyOf(prefix)}`;

class Rules {
  readonly all: readonly Rule[];
  /** The routes of the tables that are past the limit. Such a table counts as having every destination. */
  readonly unread: Route[][] = [];
  readonly #tables = new Map<string, OtherTable | "unread">();
  readonly #ranges = new Map<string, Span>();

  constructor({ policy }: Host) {
    this.all = policy.rules.filter(({ holdsFor }) => holdsFor !== "none");
    const routes = new Map(this.all.map(({ table, to }) => [tableKey(table, to), [] as Route[]]));
    for (const route of policy.routes) routes.get(tableKey(route.table, route.prefix))?.push(route);
    let room = MAX_ROUTES;
    for (const [key, own] of routes) {
      this.#tables.set(key, own.length > room ? "unread" : new OtherTable(own));
      if (own.length > room) this.unread.push(own);
      else room -= own.length;
    }
  }

  /** Each rule is compared with each route, so no prefix is parsed twice. */
  contains(outer: string, inner: string): boolean {
    const [[first, last], [innerFirst, innerLast]] = [this.#rangeOf(outer), this.#rangeOf(inner)];
    return first <= innerFirst && innerLast <= last && familyOf(outer) === familyOf(inner);
  }

  #rangeOf(prefix: string): Span {
    const range = this.#ranges.get(prefix) ?? rangeOf(prefix);
    this.#ranges.set(prefix, range);
    return range;
  }

  /** Returns prefixes that cover all that the rule may take from the main table. */
  destinationsOf({ table, to }: Rule): string[] {
    const other = this.#tables.get(tableKey(table, to));
    if (table === undefined || !(other instanceof OtherTable)) return [to];
    return [...(other.lookUp(to) ? [to] : []), ...[...other.best.keys()].filter((prefix) => this.contains(to, prefix))];
  }

  /** Returns the route that the rules by destination lead to, unless that is in doubt or in the main table. */
  routeTo(prefix: string): Route | "refused" | undefined {
    for (const { table, from, to, holdsFor } of this.all) {
      if (lengthOf(from) > 0 || !this.contains(to, prefix)) continue;
      const other = this.#tables.get(tableKey(table, to));
      if (table === undefined) return holdsFor === "all" ? "refused" : undefined;
      if (table === TABLE.MAIN || !(other instanceof OtherTable)) return undefined;
      const route = other.lookUp(prefix);
      if (route) return holdsFor === "all" ? route : undefined;
    }
    return undefined;
  }
}

/** Says what VPP would not follow of the policy routing that concerns these links. */
export function unfollowedPolicy(host: Host, links: readonly number[]): string[] {
  const rules = new Rules(host);
  const isOurs = (route: Route): boolean => usesUplink(route, (link) => links.includes(link));
  const passed = [
    ...(policyGateways(host, links).length > MAX_GATEWAYS ? [`${MAX_GATEWAYS} gateways`] : []),
    ...(rules.all.length > MAX_RULES ? [`${MAX_RULES} rules`] : []),
    ...(rules.unread.flat().some(isOurs) ? [`${MAX_ROUTES} routes`] : []),
  ];
  const isOnLink = (route: Route): boolean => isOnUplink(route, (link) => links.includes(link));
  const lost = host.policy.routes.find(
    (route) => isOnLink(route) && !host.routes.get(route.prefix)?.some(isOnLink) && !mayGoToMainTable(host, route),
  );
  return [
    ...passed.map((limit) => `its policy routing has more than the ${limit} that VPP follows`),
    ...(lost
      ? [`table ${lost.table} has ${lost.prefix} on the link, and VPP cannot route it so for only some packets`]
      : []),
  ];
}

/** `pods` has this node's pod ranges. */
export function ruledRoutes(host: Host, links: readonly number[], pods: readonly string[]): Resource[] {
  const rules = new Rules(host);
  const relevant = rules.all
    .filter(({ from }) => lengthOf(from) === 0 || pods.some((range) => overlaps(range, from)))
    .slice(0, MAX_RULES);
  const taken = [...new Set(relevant.flatMap((rule) => rules.destinationsOf(rule)))];
  // A rule for the main table may cut a hole into what a later one takes.
  const holes = relevant.flatMap(({ table, to }) =>
    table === TABLE.MAIN && taken.some((prefix) => rules.contains(prefix, to)) ? to : [],
  );
  const tableOf = (prefix: string): number => {
    const route = rules.routeTo(prefix);
    if (route === undefined) return 0;
    const hop = route === "refused" ? undefined : route.hops.find(({ link }) => links.includes(link));
    return tableFor(host, links, hop);
  };
  return [...taken, ...holes].map((key) => ruledRow({ key, value: tableOf(key) }));
}
