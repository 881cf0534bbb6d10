/**
 * The host's own policy routing. Linux chooses a gateway by its rules, but VPP answers for all neighbours with one MAC, so
 * the frame on the tap would not show which. So each gateway of the host's other tables gets a MAC of its own there, as a
 * static neighbour. The plugin routes such a frame by a table that leads to that gateway alone.
 */
import { createHash } from "node:crypto";
import type { Host } from "../../linux/host.ts";
import { isPermanent } from "../../linux/netlink/neighbour.ts";
import type { Hop, Route } from "../../linux/netlink/route.ts";
import { defaultPrefix, familyOf, macFromBytes, macToBytes, ofFamily } from "../../model/address.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { path } from "../../vpp/paths.ts";
import { vppRoute, vppTable } from "../../vpp/route-kinds.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import { usesUplink } from "./other-exits.ts";
import type { Mirror } from "./routes.ts";

/** Each has a table in VPP, which takes some 300 kB of its heap. */
export const MAX_GATEWAYS = 256;
/** vpp/plugin/route.h finds a gateway's table by this number and the end of its MAC. */
const FIRST_TABLE = 2 ** 30;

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

/** A static neighbour of the operator's keeps its MAC. */
function staticMac(host: Host, { link, gateway = "" }: NextHop): string | undefined {
  const neighbour = host.neighbour(link, gateway);
  return neighbour && isPermanent(neighbour) ? neighbour.mac : undefined;
}

const madeUpMac = ({ link, gateway }: NextHop): string =>
  `06:ca:${macFromBytes(createHash("sha256").update(`${link} ${gateway}`).digest().subarray(0, 4))}`;

export const gatewayTable = (host: Host, hop: NextHop): number =>
  FIRST_TABLE + (Buffer.from(macToBytes(staticMac(host, hop) ?? madeUpMac(hop))).readUInt32BE(2) % FIRST_TABLE);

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
    const [id, family] = [gatewayTable(host, hop), familyOf(route.prefix)];
    return [
      vppTable({ id, family }),
      ...mirror.copies(id, route.prefix, [route]),
      // The host's routes to these ranges may have this gateway too.
      ...ofFamily(serviceCidrs, family).map((prefix) => vppRoute({ table: id, prefix, paths: [path({ table: 0 })] })),
    ];
  };
  return [
    ...mirror.attached(host.policy.routes),
    ...policyGateways(host, links).slice(0, MAX_GATEWAYS).flatMap(tableOf),
  ];
}
