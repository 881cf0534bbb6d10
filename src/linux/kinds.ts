/** What tapwright adds to the host's routing. Both kinds know their own by the protocol number. */

import { familyOf } from "../model/address.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { listLinks, requireLink } from "./link.ts";
import { Namespace } from "./namespace.ts";
import { deleteNeighbour, isPermanent, listNeighbours, type Neighbour, NUD, putNeighbour } from "./neighbour.ts";
import {
  addRoute,
  deleteRoute,
  listRoutes,
  mtuOf,
  mtuOption,
  ownRoute,
  PROTOCOL,
  ROUTE_TYPE,
  type Route,
  SCOPE,
} from "./route.ts";

export interface LinuxRoute {
  readonly prefix: string;
  /** Absent for a blackhole. */
  readonly link: string | undefined;
  readonly gateway: string | undefined;
  readonly onlink: boolean;
  readonly source: string | undefined;
  readonly mtu: number | undefined;
}

export interface LinuxNeighbour {
  readonly link: string;
  readonly address: string;
  readonly mac: string;
}

export const linuxRoute = defineKind<LinuxRoute>("linux-route", ({ prefix }) => prefix);
export const linuxNeighbour = defineKind<LinuxNeighbour>(
  "linux-neighbour",
  ({ link, address }) => `${address} on ${link}`,
);

/** Behind any route of someone else's to the same range. */
const BLACKHOLE = { type: ROUTE_TYPE.BLACKHOLE, scope: SCOPE.UNIVERSE, metric: 7400, hops: [] };
/** The values that a deletion treats as wildcards. */
const ANY_OF_OURS = { type: 0, scope: 255, metric: 0, hops: [] };

function linkNames(): Map<number, string> {
  return new Map(listLinks(Namespace.own.netlink).map(({ index, name }) => [index, name]));
}

export function linuxRoutes(): Handler {
  const { netlink } = Namespace.own;
  const toRoute = ({ prefix, link, gateway, onlink, source, mtu }: LinuxRoute): Route => ({
    ...ownRoute(prefix, { link: link === undefined ? 0 : requireLink(netlink, link).index, gateway, onlink }),
    ...(link === undefined && BLACKHOLE),
    source,
    options: mtu === undefined ? undefined : mtuOption(mtu),
  });
  const remove = ({ prefix }: LinuxRoute): void =>
    deleteRoute(netlink, { ...ownRoute(prefix, { link: 0, onlink: false }), ...ANY_OF_OURS });
  return handle(linuxRoute, {
    list() {
      const names = linkNames();
      return listRoutes(netlink, PROTOCOL.OURS).map((route) => {
        const { link = 0, gateway, onlink = false } = route.type === ROUTE_TYPE.UNICAST ? (route.hops[0] ?? {}) : {};
        return {
          prefix: route.prefix,
          link: names.get(link),
          gateway,
          onlink,
          source: route.source,
          mtu: mtuOf(route),
        };
      });
    },
    // Exclusive: a route of someone else's to the same range is reported, not overwritten.
    create: (spec) => addRoute(netlink, toRoute(spec), "exclusive"),
    update(spec, current) {
      // A blackhole has another metric, so nothing replaces it.
      if (spec.link === undefined || current.link === undefined) remove(current);
      addRoute(netlink, toRoute(spec), "replace");
    },
    remove,
    showCommand: ({ prefix }) => `ip -${familyOf(prefix)} route show ${prefix}`,
  });
}

export function linuxNeighbours(): Handler {
  const { netlink } = Namespace.own;
  const toNeighbour = ({ link, address, mac }: LinuxNeighbour): Neighbour => ({
    link: requireLink(netlink, link).index,
    address,
    mac,
    state: NUD.PERMANENT,
    flags: 0,
    protocol: PROTOCOL.OURS,
  });
  const put = (spec: LinuxNeighbour): void => putNeighbour(netlink, toNeighbour(spec));
  return handle(linuxNeighbour, {
    list() {
      const names = linkNames();
      const ours = listNeighbours(netlink).filter((each) => each.protocol === PROTOCOL.OURS && isPermanent(each));
      return ours.map(({ link, address, mac = "" }) => ({ link: names.get(link) ?? "", address, mac }));
    },
    create: put,
    update: put,
    remove: (spec) => deleteNeighbour(netlink, toNeighbour(spec)),
    showCommand: ({ link, address }) => `ip neigh show ${address} dev ${link}`,
  });
}
