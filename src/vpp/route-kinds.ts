/** VPP's tables, routes and static neighbours. */
import { IpNeighborFlags } from "../../vpp-api/generated/types.ts";
import { FAMILIES, type Family, familyOf, hostPrefix, macFromBytes, macToBytes } from "../model/address.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { fromFibPath, type Path, sortPaths, toFibPath } from "./paths.ts";
import { TAG, type Vpp } from "./session.ts";
import { wireName } from "./uplink-view.ts";
import { af, fromAddress, fromPrefix, toAddress, toPrefix, unlessRefused } from "./wire.ts";

export interface VppTable {
  readonly id: number;
  readonly family: Family;
}

export interface VppRoute {
  readonly table: number;
  readonly prefix: string;
  /** In the order of `sortPaths`. A host prefix on a link needs no gateway. */
  readonly paths: readonly Path[];
}

export interface VppNeighbour {
  readonly link: string;
  readonly address: string;
  readonly mac: string;
  /** Whether VPP also routes the address to it, as it does for the neighbours that it learns. */
  readonly routed: boolean;
}

export const vppTable = defineKind<VppTable>("vpp-table", ({ id, family }) => `${id} IPv${family}`);
export const vppRoute = defineKind<VppRoute>("vpp-route", ({ table, prefix }) =>
  table ? `${prefix} in table ${table}` : prefix,
);
export const vppNeighbour = defineKind<VppNeighbour>("vpp-neighbour", ({ link, address }) => `${address} on ${link}`);

/** That of VPP's own API source: above the CLI's, below an interface's. */
const SOURCE_PRIORITY = 0x80;
const { IP_API_NEIGHBOR_FLAG_STATIC: STATIC, IP_API_NEIGHBOR_FLAG_NO_FIB_ENTRY: NOT_ROUTED } = IpNeighborFlags;

export const ipWord = (family: Family): string => (family === 4 ? "ip" : "ip6");

const isOnLink = (paths: readonly Path[]): boolean =>
  paths.some(({ type, link, gateway }) => type === "route" && link?.startsWith(wireName("")) && !gateway);

async function ownTables({ api }: Vpp): Promise<VppTable[]> {
  const rows = await api.ip_table_dump().toArray();
  return rows
    .filter(({ table }) => table.name.startsWith(TAG))
    .map(({ table }) => ({ id: table.table_id, family: table.is_ip6 ? 6 : 4 }));
}

export function tables(vpp: Vpp): Handler {
  const change = (is_add: boolean) => (spec: VppTable) =>
    vpp.api.ip_table_add_del({
      is_add,
      table: { table_id: spec.id, is_ip6: spec.family === 6, name: `${TAG}-${spec.id}` },
    });
  return handle(vppTable, {
    list: () => ownTables(vpp),
    create: change(true),
    remove: change(false),
    showCommand: ({ family }) => `vppctl show ${ipWord(family)} table`,
  });
}

/**
 * Our routes have a FIB source of their own, so that those of `vppctl` and other clients are never seen or touched.
 * On-link routes are the exception. VPP believes ARP only from behind an attached route, and marks a route attached
 * only under its API source, so there every on-link route through an uplink counts as ours.
 */
function routes(vpp: Vpp): Handler {
  const { api } = vpp;
  const sources = new Map<string, number>();
  let allocating: Promise<unknown> | undefined;
  const sourceOf = ({ paths }: VppRoute): string => (isOnLink(paths) ? "API" : TAG);
  const allocate = async (): Promise<unknown> =>
    sources.set(TAG, (await api.fib_source_add({ src: { name: TAG, priority: SOURCE_PRIORITY } })).id);
  const change = async (is_add: boolean, spec: VppRoute): Promise<void> => {
    const { table, prefix, paths } = spec;
    if (!sources.has(TAG)) await (allocating ??= allocate());
    for (const { link = "" } of paths) vpp.unrouted.delete(link);
    const wire = is_add ? paths.map((each) => toFibPath(vpp, each, familyOf(prefix))) : [];
    await api.ip_route_add_del_v2({
      is_add,
      route: { table_id: table, prefix: toPrefix(prefix), src: sources.get(sourceOf(spec)), paths: wire },
    });
  };
  const read = async (source: string, { id, family }: VppTable): Promise<VppRoute[]> => {
    const src = sources.get(source);
    const found: VppRoute[] = [];
    for await (const { route } of src === undefined
      ? []
      : api.ip_route_v2_dump({ src, table: { table_id: id, is_ip6: family === 6 } })) {
      const prefix = fromPrefix(route.prefix);
      // VPP fills in a host prefix as its own next hop.
      const bare = (each: Path): Path =>
        each.gateway && hostPrefix(each.gateway) === prefix ? { ...each, gateway: undefined } : each;
      const spec = { table: id, prefix, paths: sortPaths(route.paths.map((each) => bare(fromFibPath(vpp, each)))) };
      const dead = spec.paths.some(({ link = "" }) => vpp.unrouted.has(link));
      if (source === TAG || isOnLink(spec.paths)) found.push(dead && source === TAG ? { ...spec, paths: [] } : spec);
    }
    return found;
  };
  return handle(vppRoute, {
    async list() {
      if (!sources.has(TAG)) for await (const { src } of api.fib_source_dump()) sources.set(src.name, src.id);
      const all = [...FAMILIES.map((family) => ({ id: 0, family })), ...(await ownTables(vpp))];
      return (await Promise.all(all.flatMap((table) => [read(TAG, table), read("API", table)]))).flat();
    },
    create: (spec) => change(true, spec),
    async update(spec, current) {
      // Replacing would find the same dead paths in VPP's cache.
      if (current.paths.length === 0) await change(false, current);
      await change(true, spec);
      if (sourceOf(spec) !== sourceOf(current)) await change(false, current);
    },
    remove: (spec) => change(false, spec),
    showCommand: ({ table, prefix }) => `vppctl show ${ipWord(familyOf(prefix))} fib table ${table} ${prefix}`,
  });
}

export function neighbourRequest(
  vpp: Vpp,
  { link, address, mac }: Omit<VppNeighbour, "routed">,
  flags: number,
): object {
  return { sw_if_index: vpp.index(link), ip_address: toAddress(address), mac_address: macToBytes(mac), flags };
}

function neighbours(vpp: Vpp): Handler {
  const change = (is_add: boolean) => (spec: VppNeighbour) =>
    vpp.api.ip_neighbor_add_del({
      is_add,
      neighbor: neighbourRequest(vpp, spec, STATIC | (spec.routed ? 0 : NOT_ROUTED)),
    });
  return handle(vppNeighbour, {
    async list() {
      const rows = await Promise.all(FAMILIES.map((family) => vpp.api.ip_neighbor_dump({ af: af(family) }).toArray()));
      return rows.flat().flatMap(({ neighbor: { sw_if_index, flags, ip_address, mac_address } }) => {
        const link = vpp.name(sw_if_index);
        if (!link || !(flags & STATIC)) return [];
        return {
          link,
          address: fromAddress(ip_address),
          mac: macFromBytes(mac_address),
          routed: !(flags & NOT_ROUTED),
        };
      });
    },
    create: change(true),
    async update(spec, current) {
      if (spec.routed !== current.routed) await change(false)(current);
      await change(true)(spec);
    },
    remove: vpp.unlessGone((spec) => unlessRefused(change(false)(spec))),
    showCommand: ({ link }) => `vppctl show ip neighbors ${link}`,
  });
}

export const routeHandlers = (vpp: Vpp): Handler[] => [neighbours(vpp), routes(vpp)];
