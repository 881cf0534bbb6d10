/**
 * The host's own policy routing. Linux chooses a gateway by its rules, but VPP answers for all neighbours with one MAC, so
 * the frame on the tap would not show which. So each gateway of the host's other tables gets a MAC of its own there, as a
 * static neighbour. The plugin routes such a frame by a table that leads to that gateway alone.
 */
import { createHash } from "node:crypto";
import type { Host } from "../../linux/host.ts";
import { isPermanent } from "../../linux/netlink/neighbour.ts";
import type { Hop, Route } from "../../linux/netlink/route.ts";
import { defaultPrefix, FAMILIES, familyOf, macFromBytes, macToBytes, ofFamily } from "../../model/address.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { path } from "../../vpp/paths.ts";
import { vppRoute, vppTable } from "../../vpp/route-kinds.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import { usesUplink } from "./other-exits.ts";
import type { Mirror } from "./routes.ts";

/** Each has a table in VPP, which takes some 300 kB of its heap. */
export const MAX_GATEWAYS = 256;
/** vpp/plugin/route.h finds a gateway's table by these numbers, its uplink and the end of its MAC. */
const FIRST_TABLE = 2 ** 30;
const UPLINK_STEP = 2 ** 26;
const EMPTY_TABLE = 7600;

type NextHop = Pick<Hop, "link" | "gateway">;

interface Gateway extends NextHop {
  readonly gateway: string;
  /** A default route that has it as its one hop. */
  readonly route: Route;
}

/** Returns the gateways on these links that the host's other tables have, once for each family that they route. */
export function policyGateways({ policy }: Host, links: readonly number[]): Gateway[] {
  const gateways = new Map<string, Gateway>();
  for (const route of policy.routes.filter((each) => usesUplink(each, (link) => links.includes(link))))
    for (const hop of route.hops) {
      const [{ link, gateway }, prefix] = [hop, defaultPrefix(familyOf(route.prefix))];
      if (gateway && links.includes(link))
        gateways.set(`${prefix} ${link} ${gateway}`, { route: { ...route, prefix, hops: [hop] }, link, gateway });
    }
  return [...gateways.values()];
}

/**
 * Whether an on-link route of another table may go into VPP's main one, where it holds for all traffic. VPP has no other
 * place for it, so that is done unless only a mark or the like leads to it.
 */
export const mayGoToMainTable = ({ policy }: Host, route: Route): boolean =>
  policy.rules.some(({ table, holdsFor }) => table === route.table && holdsFor === "all");

/** A static neighbour of the operator's keeps its MAC. */
function staticMac(host: Host, { link, gateway = "" }: NextHop): string | undefined {
  const neighbour = host.neighbour(link, gateway);
  return neighbour && isPermanent(neighbour) ? neighbour.mac : undefined;
}

const madeUpMac = ({ link, gateway }: NextHop): string =>
  `06:ca:${macFromBytes(createHash("sha256").update(`${link} ${gateway}`).digest().subarray(0, 4))}`;

/** `links` are the uplinks, in their order. A router may have one MAC on several of them. */
function gatewayTable(host: Host, links: readonly number[], hop: NextHop): number {
  const mac = Buffer.from(macToBytes(staticMac(host, hop) ?? madeUpMac(hop)));
  return FIRST_TABLE + ((mac.readUInt32BE(2) + links.indexOf(hop.link) * UPLINK_STEP) % FIRST_TABLE);
}

/** Returns the table for what a rule leads to this hop. Without a hop on an uplink, that table drops everything. */
export function tableFor(host: Host, links: readonly number[], hop: NextHop | undefined): number {
  if (!hop) return EMPTY_TABLE;
  return hop.gateway ? gatewayTable(host, links, hop) : 0;
}

/** Returns the static neighbours that the uplink's tap needs. */
export function gatewayNeighbours(host: Host, { index }: UplinkView): { address: string; mac: string }[] {
  const hops = policyGateways(host, [index]).slice(0, MAX_GATEWAYS);
  return hops.flatMap((hop) => (staticMac(host, hop) ? [] : { address: hop.gateway, mac: madeUpMac(hop) }));
}

export function gatewayTables(
  host: Host,
  links: readonly number[],
  mirror: Mirror,
  serviceCidrs: readonly string[],
): Resource[] {
  const tableOf = ({ route, ...hop }: Gateway): Resource[] => {
    const [id, family] = [gatewayTable(host, links, hop), familyOf(route.prefix)];
    return [
      vppTable({ id, family }),
      ...mirror.copies(id, route.prefix, [route]),
      // The host's routes to these ranges may have this gateway too.
      ...ofFamily(serviceCidrs, family).map((prefix) => vppRoute({ table: id, prefix, paths: [path({ table: 0 })] })),
    ];
  };
  return [
    ...(host.policy.rules.length > 0 ? FAMILIES.map((family) => vppTable({ id: EMPTY_TABLE, family })) : []),
    ...mirror.attached(host.policy.routes.filter((route) => mayGoToMainTable(host, route))),
    ...policyGateways(host, links).slice(0, MAX_GATEWAYS).flatMap(tableOf),
  ];
}
