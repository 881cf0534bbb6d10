/** Where VPP sends a packet: the paths of routes and punt redirects. */

import { type FibPath, FibPathType } from "../../vpp-api/generated/types.ts";
import type { Init } from "../../vpp-api/index.ts";
import { formatAddress } from "../../vpp-api/index.ts";
import { type Family, familyOf } from "../model/address.ts";
import type { Vpp } from "./session.ts";
import { af, NONE } from "./wire.ts";

const TYPES = {
  /** Out of `link` or, without one, to a lookup in `table`. */
  route: FibPathType.FIB_API_PATH_TYPE_NORMAL,
  /** Out of `link` with its Ethernet header and TTL untouched. */
  bridge: FibPathType.FIB_API_PATH_TYPE_DVR,
  drop: FibPathType.FIB_API_PATH_TYPE_DROP,
} as const;

export interface Path {
  readonly type: keyof typeof TYPES;
  readonly link: string | undefined;
  readonly gateway: string | undefined;
  readonly table: number;
  readonly weight: number;
  /** Only the lowest among the paths that are up is used. */
  readonly preference: number;
}

export function path(given: Partial<Path>): Path {
  const { type = "route", link, gateway, table = 0, weight = 1, preference = 0 } = given;
  return { type, link, gateway, table, weight, preference };
}

/** VPP keeps paths in an order of its own, so both sides are put in this one. */
export function sortPaths(paths: Path[]): Path[] {
  const key = ({ preference, link, gateway }: Path): string => `${preference} ${link} ${gateway}`;
  return paths.length < 2 ? paths : paths.toSorted((a, b) => (key(a) < key(b) ? -1 : 1));
}

export function toFibPath(
  vpp: Vpp,
  { type, link, gateway, table, weight, preference }: Path,
  family: Family,
): Init<FibPath> {
  return {
    type: TYPES[type],
    sw_if_index: link === undefined ? NONE : vpp.index(link),
    table_id: table,
    weight,
    preference,
    proto: af(gateway ? familyOf(gateway) : family),
    nh: gateway ? { address: gateway } : undefined,
  };
}

export function fromFibPath(vpp: Vpp, { type, sw_if_index, table_id, weight, preference, proto, nh }: FibPath): Path {
  const name = (Object.keys(TYPES) as Path["type"][]).find((each) => TYPES[each] === type) ?? "drop";
  const bytes = proto === af(4) ? nh.address.ip4 : nh.address.ip6;
  return {
    type: name,
    link: sw_if_index === NONE ? undefined : (vpp.name(sw_if_index) ?? `#${sw_if_index}`),
    gateway: name === "route" && bytes.some(Boolean) ? formatAddress(bytes) : undefined,
    table: table_id,
    weight,
    preference,
  };
}

export interface VppRoute {
  readonly table: number;
  readonly prefix: string;
  /** In the order of `sortPaths`. A host prefix on a link needs no gateway. */
  readonly paths: readonly Path[];
}
