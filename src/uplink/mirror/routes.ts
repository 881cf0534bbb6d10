/** What VPP needs in order to address and route as Linux does. */

import type { Host } from "../../linux/host.ts";
import { isPermanent } from "../../linux/netlink/neighbour.ts";
import type { Hop, Route } from "../../linux/netlink/route.ts";
import { addressOf, contains, familyOf, hostPrefix, isLinkLocal6, lengthOf, networkOf } from "../../model/address.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { vppAddress, vppLink, vppLinkLocal } from "../../vpp/link-kinds.ts";
import { type Path, path, sortPaths } from "../../vpp/paths.ts";
import { vppNeighbour, vppRoute } from "../../vpp/route-kinds.ts";
import type { LowerView } from "../../vpp/uplink-view.ts";
import { globalPrefixes, linkLocalOf, toHost, type UplinkView } from "../../vpp/uplink-view.ts";
import { hostLink, nic, vppUplink } from "../kinds.ts";
import { carrier } from "../wire/carrier.ts";
import { isOnUplink, usesUplink } from "./other-exits.ts";

/** VPP's limit, for both a path's weight and its preference. */
const BYTE = 255;

/** VPP refuses overlapping prefixes of different lengths, so a floating /32 takes the length of the subnet around it. */
function vppPrefixes(uplink: UplinkView): string[] {
  const prefixes = globalPrefixes(uplink);
  const widest = prefixes.toSorted((a, b) => lengthOf(a) - lengthOf(b));
  const length = (prefix: string): number => lengthOf(widest.find((outer) => contains(outer, prefix)) ?? prefix);
  return [...new Set(prefixes.map((prefix) => `${addressOf(prefix)}/${length(prefix)}`))];
}

/** Routing by the host's tables, as of one reading of its links and addresses. */
export class Mirror {
  readonly #host: Host;
  readonly #uplinks: readonly [UplinkView, ...UplinkView[]];
  readonly #byIndex: Map<number, UplinkView>;
  /** VPP makes these routes itself, from the addresses. */
  readonly #connected: Set<string>;
  readonly #shared = new Map<string, Path[]>();

  constructor(host: Host, uplinks: readonly [UplinkView, ...UplinkView[]]) {
    this.#host = host;
    this.#uplinks = uplinks;
    this.#byIndex = new Map(uplinks.map((uplink) => [uplink.index, uplink]));
    const prefixes = uplinks.flatMap(vppPrefixes);
    this.#connected = new Set(prefixes.flatMap((prefix) => [networkOf(prefix), hostPrefix(addressOf(prefix))]));
  }

  uplinks(): Resource[] {
    const elsewhere = this.#host.localPrefixes().filter((prefix) => !this.#connected.has(prefix));
    return [
      ...this.#uplinks.flatMap((uplink) => this.#uplink(uplink)),
      ...elsewhere.map((prefix) => vppRoute({ table: 0, prefix, paths: [toHost(this.#uplinks[0], familyOf(prefix))] })),
    ];
  }

  /** The host's routes to one prefix. Metrics become preferences. Linux decides about whatever uses no uplink. */
  routes(prefix: string): Resource[] {
    const exit = this.exitFor(prefix);
    if (!exit || this.#connected.has(prefix)) return [];
    if (exit === "linux") return [vppRoute({ table: 0, prefix, paths: [toHost(this.#uplinks[0], familyOf(prefix))] })];
    return this.copies(0, prefix, this.#host.routes.get(prefix) ?? []);
  }

  /** Says who sends on what the host's routes to this prefix cover. It is `undefined` if VPP has no route for them. */
  exitFor(prefix: string): "vpp" | "linux" | undefined {
    const routes = this.#host.routes.get(prefix);
    if (!routes || isLinkLocal6(prefix) || /^(ff..:|22[4-9]\.|23\d\.|::1\/)/.test(prefix)) return undefined;
    return this.#connected.has(prefix) || routes.some((route) => this.#usesUplink(route)) ? "vpp" : "linux";
  }

  /** VPP believes ARP only from behind an attached route of table 0, so those of the host's other tables go there. */
  attached(routes: readonly Route[]): Resource[] {
    return routes
      .filter((route) => isOnUplink(route, (link) => this.#byIndex.has(link)) && !this.#connected.has(route.prefix))
      .flatMap((route) => (this.exitFor(route.prefix) === "vpp" ? [] : this.copies(0, route.prefix, [route])));
  }

  #usesUplink(route: Route): boolean {
    return usesUplink(route, (link) => this.#byIndex.has(link));
  }

  /** Puts routes to one prefix into a table of VPP's. */
  copies(table: number, prefix: string, routes: readonly Route[]): Resource[] {
    const ours = (hop: Hop): boolean => this.#byIndex.has(hop.link);
    const usable = routes.filter((route) => this.#usesUplink(route));
    const [hop] = usable[0]?.hops ?? [];
    const plain = usable.length === 1 && usable[0]?.hops.length === 1 && hop?.gateway && !hop.onlink;
    if (plain && hostPrefix(hop.gateway) !== prefix) return [vppRoute({ table, prefix, paths: this.#via(hop) })];
    const paths = new Map<string, Path>();
    const gateways: Resource[] = [];
    ranked(usable).forEach((group, rank) => {
      for (const { link, gateway, weight, onlink } of group.flatMap(({ hops }) => hops.filter(ours))) {
        const wire = this.#byIndex.get(link)?.wire;
        const own = gateway !== undefined && hostPrefix(gateway) === prefix;
        const next = path({
          link: wire,
          gateway: own ? undefined : gateway,
          weight: Math.min(weight, BYTE),
          preference: Math.min(rank, BYTE),
        });
        if (!paths.has(`${wire} ${next.gateway}`)) paths.set(`${wire} ${next.gateway}`, next);
        // VPP believes an ARP reply only from an address that it has an attached route to.
        if (onlink && gateway && !own && !isLinkLocal6(gateway) && !this.#connected.has(hostPrefix(gateway))) {
          gateways.push(vppRoute({ table: 0, prefix: hostPrefix(gateway), paths: [path({ link: wire })] }));
        }
      }
    });
    return [...gateways, vppRoute({ table, prefix, paths: sortPaths([...paths.values()]) })];
  }

  /** A large table has few gateways, so its routes share their paths. */
  #via({ link, gateway }: Hop): readonly Path[] {
    const key = `${link} ${gateway}`;
    if (!this.#shared.has(key)) this.#shared.set(key, [path({ link: this.#byIndex.get(link)?.wire, gateway })]);
    return this.#shared.get(key) as Path[];
  }

  #uplink(uplink: UplinkView): Resource[] {
    const { position, name, index, mtu, mac, wire, port, lower } = uplink;
    const linkLocal = linkLocalOf(uplink);
    const statics = [...this.#host.neighbours.values()].filter((each) => each.link === index && isPermanent(each));
    return [
      nic({ position, name, index, mtu, up: true }),
      vppUplink({ position, name: wire }),
      ...(lower ? lowerResources(port, lower) : []),
      // A sub-interface has its port's MAC.
      vppLink({ name: wire, mtu, mac: lower ? undefined : mac, up: true }),
      ...(linkLocal ? [vppLinkLocal({ link: wire, address: linkLocal })] : []),
      ...vppPrefixes(uplink).map((prefix) => vppAddress({ link: wire, prefix })),
      ...statics.map(({ address, mac: theirs = "" }) =>
        vppNeighbour({ link: wire, address, mac: theirs, routed: true }),
      ),
      hostLink({ position, name, mac, mtu }),
      carrier({ position, name, shown: true }),
    ];
  }
}

const lowerResources = (port: string, { position, name, mac, mtu }: LowerView): Resource[] => [
  vppLink({ name: port, mtu, mac, up: true }),
  hostLink({ position, name, mac, mtu }),
  carrier({ position, name, shown: true }),
];

/** Best first. IPv6 routes of one metric share the load; of IPv4 ones, Linux uses the first. */
function ranked(routes: readonly Route[]): Route[][] {
  const groups: Route[][] = [];
  for (const route of routes.toSorted((a, b) => a.metric - b.metric)) {
    const last = groups.at(-1);
    if (last && familyOf(route.prefix) === 6 && last[0]?.metric === route.metric) last.push(route);
    else groups.push([route]);
  }
  return groups;
}
