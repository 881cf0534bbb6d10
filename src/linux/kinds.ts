/** What tapwright adds to the host's routing. Both kinds know their own by the protocol number. */

import { addressOf, familyOf, lengthOf, toBytes } from "../model/address.ts";
import { mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { findLink, requireLink } from "./link.ts";
import { Namespace } from "./namespace.ts";
import {
  deleteNeighbour,
  fingerprintOurNeighbours,
  isOurNeighbour,
  isPermanent,
  listNeighbours,
  type Neighbour,
  NUD,
  putNeighbour,
} from "./neighbour.ts";
import {
  addRoute,
  deleteRoute,
  dumpRoutes,
  fingerprintRoutes,
  isFence,
  mtuOf,
  mtuOption,
  ownRoute,
  PROTOCOL,
  parseRoute,
  protocolOf,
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

/** Returns what looks up a link's name, and asks Linux once for each link. */
function linkNamer(): (index: number) => string | undefined {
  const names = new Map<number, string | undefined>([[0, undefined]]);
  return (index) => {
    if (!names.has(index)) names.set(index, findLink(Namespace.own.netlink, index)?.name);
    return names.get(index);
  };
}

const isOurRoute = (body: Buffer): boolean => protocolOf(body) === PROTOCOL.OURS && !isFence(body);

function readRoutes(wanted: (body: Buffer) => boolean): Promise<LinuxRoute[]> {
  const nameOf = linkNamer();
  return mapInSlices(dumpRoutes(Namespace.own.netlink, wanted), (body) => {
    const route = parseRoute(body);
    if (!route) return undefined;
    const { link = 0, gateway, onlink = false } = route.type === ROUTE_TYPE.UNICAST ? (route.hops[0] ?? {}) : {};
    return { prefix: route.prefix, link: nameOf(link), gateway, onlink, source: route.source, mtu: mtuOf(route) };
  });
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
    list: () => readRoutes(isOurRoute),
    async get({ prefix }) {
      const address = Buffer.from(toBytes(addressOf(prefix)));
      const alike = await readRoutes((body) => isOurRoute(body) && (lengthOf(prefix) === 0 || body.includes(address)));
      return alike.find((route) => route.prefix === prefix);
    },
    fingerprint: () => fingerprintRoutes(netlink, isOurRoute),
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
      const nameOf = linkNamer();
      const ours = listNeighbours(netlink, 0, isOurNeighbour).filter(isPermanent);
      return ours.map(({ link, address, mac = "" }) => ({ link: nameOf(link) ?? "", address, mac }));
    },
    fingerprint: () => fingerprintOurNeighbours(netlink),
    create: put,
    update: put,
    remove: (spec) => deleteNeighbour(netlink, toNeighbour(spec)),
    showCommand: ({ link, address }) => `ip neigh show ${address} dev ${link}`,
  });
}
