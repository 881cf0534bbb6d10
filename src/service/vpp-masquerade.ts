/**
 * Masquerade on a VPP node. cnat has one source address and one stock of ports for each table, and uses those of the
 * table that a flow's first packet was last looked up in. So that packet is looked up twice:
 *
 *   AS_NODE, by the host's routes ─> the link of the address that Linux would choose ─> one of that address's tables
 *
 * The default route's address has several tables, and a destination always gets the same one. So a destination that
 * takes all the ports leaves most of the others theirs.
 */
import type { Host } from "../linux/host.ts";
import { chooseSource, sourcesOn, UNIQUE_LOCAL } from "../linux/masquerade-source.ts";
import { addressOf, defaultPrefix, FAMILIES, type Family, familyOf } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import type { Resource } from "../reconcile/kind.ts";
import { vppFilter } from "../vpp/classifier/filter-kind.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Stage, when } from "../vpp/classifier/match.ts";
import { hopResources, into } from "../vpp/hop.ts";
import { path } from "../vpp/paths.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { sourceAddress } from "./vpp-kinds.ts";
import { SOURCE, TABLE } from "./vpp-loop.ts";

const range = (length: number, first = 0): number[] => Array.from({ length }, (_, position) => first + position);

const GROUPS = 8;
/** These are the tables of each source address. A route whose address finds no room here gets the first. */
const TABLES = [range(GROUPS, 7440), [7448], [7449], [7450]];
const linkOf = (position: number): string => `nat-as${position}`;
/** What Linux is to send on comes here, and is looked up in the table that leaves its source as it is. */
const FOR_LINUX = "nat-for-linux";
export const MASQUERADE_LINKS = [FOR_LINUX, ...TABLES.map((_, position) => linkOf(position))];
const FIRST_LOOPBACK = 40;

/** They exist even while nothing is translated: see `sourceAddresses`. */
export const masqueradeTables = (): Resource[] =>
  TABLES.flat().flatMap((id) => FAMILIES.map((family) => vppTable({ id, family })));

function byDestination(family: Family, tables: readonly number[]): Stage[] {
  const { length } = tables;
  const groups = tables.slice(1).flatMap((table, group) =>
    when(
      table,
      range(length).map((address) =>
        match.destinationRemainders(family, length, address, (group + 1 + length - address) % length),
      ),
    ),
  );
  // An echo has no port to tell it by.
  const echoes = length > 1 && family === 4 ? [[match.protocol(4, PROTOCOLS.icmp)]] : [];
  return [...when(tables[0] ?? 0, echoes), ...groups, ...when(tables[0] ?? 0, [[]])];
}

export interface MasqueradeSite {
  readonly host: Host;
  /** The uplinks' indexes on the host. */
  readonly uplinks: readonly number[];
  /** This is used where an uplink has no address of the family. */
  readonly nodeAddress: (family: Family) => string | undefined;
  /** Says who sends on what the host's routes to a prefix cover. */
  exitFor(prefix: string): "vpp" | "linux" | undefined;
}

export class Masquerade {
  /** The addresses that pods leave with. The first is the default route's. */
  readonly sources: Readonly<Record<Family, readonly string[]>>;
  readonly #site: MasqueradeSite;
  readonly #onLinks = new Map<string, string[]>();

  constructor(site: MasqueradeSite) {
    this.#site = site;
    const sourcesOf = (family: Family): string[] => {
      for (const link of site.uplinks)
        this.#onLinks.set(
          `${link} ${family}`,
          sourcesOn(site.host, link, family).map(({ prefix }) => prefix),
        );
      const all = site.uplinks.flatMap((link) => this.#onLinks.get(`${link} ${family}`) ?? []).map(addressOf);
      const usual = this.#choose(defaultPrefix(family)) ?? all[0] ?? site.nodeAddress(family);
      return [...new Set(usual ? [usual, ...all] : [])].slice(0, TABLES.length);
    };
    this.sources = { 4: sourcesOf(4), 6: sourcesOf(6) };
  }

  /** `wire` lends the links their addresses. */
  resources(wire: string): Resource[] {
    return [
      ...MASQUERADE_LINKS.flatMap((name, position) => hopResources({ name, number: FIRST_LOOPBACK + position, wire })),
      ...FAMILIES.flatMap((family) => this.#ofFamily(family)),
    ];
  }

  /**
   * Returns what one of the host's routes needs besides the default route. `isException` says that it lies within a
   * route that leaves by another NIC.
   */
  routes(prefix: string, isException: boolean): Resource[] {
    const exit = prefix.endsWith("/0") ? undefined : this.#site.exitFor(prefix);
    const matters = exit === "linux" || isException || this.sources[familyOf(prefix)].length > 1;
    return exit && matters ? [this.#route(prefix)] : [];
  }

  #ofFamily(family: Family): Resource[] {
    const everything = defaultPrefix(family);
    const filter = (link: string, stages: Stage[]): Resource =>
      vppFilter({ place: "input", family, link, stages, otherwise: "drop" });
    const splits = family === 6 && this.sources[6].length > 1 && !this.#site.exitFor(UNIQUE_LOCAL);
    return [
      this.#route(everything),
      ...(splits ? [this.#route(UNIQUE_LOCAL, everything)] : []),
      filter(FOR_LINUX, when(TABLE.AS_IS, [[]])),
      ...TABLES.flatMap((tables, position) => {
        const address = this.sources[family][position];
        return [
          filter(linkOf(position), byDestination(family, tables)),
          ...tables.map((table) => vppRoute({ table, prefix: everything, paths: [into(SOURCE, family)] })),
          ...(address ? tables.map((table) => sourceAddress({ table, address })) : []),
        ];
      }),
    ];
  }

  /** The host reaches `prefix` by its route to `covering`. */
  #route(prefix: string, covering = prefix): Resource {
    const position = Math.max(0, this.sources[familyOf(prefix)].indexOf(this.#choose(prefix, covering) ?? ""));
    const link = this.#site.exitFor(covering) === "linux" ? FOR_LINUX : linkOf(position);
    return vppRoute({ table: TABLE.AS_NODE, prefix, paths: [path({ type: "receive", link })] });
  }

  #choose(prefix: string, covering = prefix): string | undefined {
    const { host, uplinks, nodeAddress } = this.#site;
    const family = familyOf(prefix);
    const routes = (host.routes.get(covering) ?? []).toSorted((a, b) => a.metric - b.metric);
    const hop = routes.flatMap(({ hops }) => hops).find(({ link }) => uplinks.includes(link));
    const sources = hop && this.#onLinks.get(`${hop.link} ${family}`);
    return sources && chooseSource(sources, { prefix, gateway: hop.gateway }, nodeAddress(family));
  }
}
