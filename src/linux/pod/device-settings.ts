/** What chained plugins, Multus and the pod itself may have set on a pod's device, and how to give it to a new one. */

import { isLinkLocal6 } from "../../model/address.ts";
import type { Namespace } from "../namespace.ts";
import { type Address, IFA_F, listAddresses, putAddress } from "../netlink/address.ts";
import { changeLink, confBytes, findLink, IFF, type Link } from "../netlink/link.ts";
import { isPermanent, listNeighbours, type Neighbour, neighBytes, putNeighbour } from "../netlink/neighbour.ts";
import {
  addRoute,
  deleteRoute,
  dumpRoutes,
  PROTOCOL,
  parseRoute,
  protocolOf,
  type Route,
  TABLE,
} from "../netlink/route.ts";
import type { Netlink } from "../netlink/socket.ts";
import { linkSysctls, writeSysctl } from "../sysctl.ts";

export interface DeviceSettings {
  readonly link: Pick<Link, "index" | "flags" | "mtu" | "txQueueLength" | "master" | "alias">;
  readonly sysctls: Readonly<Record<string, string>>;
  readonly addresses: readonly Address[];
  readonly neighbours: readonly Neighbour[];
  /** This is absent if the pod has too many. */
  readonly routes: readonly Route[] | undefined;
}

const MAX_ROUTES = 4096;
const CARRIED_FLAGS = IFF.PROMISC | IFF.ALLMULTI;
/** These follow from the device's kind, or from its MTU. */
const NOT_CARRIED = /\/(mtu|addr_gen_mode|stable_secret|use_tempaddr)$/;
/** Routers and routing daemons make their own routes again. */
const LASTING: readonly number[] = [PROTOCOL.KERNEL, PROTOCOL.BOOT, PROTOCOL.STATIC, PROTOCOL.OURS];

function routesBy(netlink: Netlink, index: number): Route[] | undefined {
  const found = dumpRoutes(netlink, (body) => LASTING.includes(protocolOf(body) ?? 0));
  if (found.length > MAX_ROUTES) return undefined;
  return found
    .flatMap((body) => parseRoute(body) ?? [])
    .filter(
      ({ prefix, table, hops, expires }) =>
        table !== TABLE.LOCAL && !isLinkLocal6(prefix) && !expires && hops.some(({ link }) => link === index),
    );
}

let lastRead = { key: "", sysctls: {} as Record<string, string> };

/** Reading a device's 130 files takes 15 ms. Netlink shows at once whether it has the same values as the one before, as most do. */
function sysctlsOf(namespace: Namespace, { name, index }: Link): Record<string, string> {
  const values = Buffer.concat([...confBytes(namespace.netlink, index), ...neighBytes(namespace.netlink, index)]);
  const key = `${name} ${values.toString("hex")}`;
  if (key !== lastRead.key) {
    const all = Object.entries(namespace.run(() => linkSysctls(name)));
    lastRead = { key, sysctls: Object.fromEntries(all.filter(([each]) => !NOT_CARRIED.test(each))) };
  }
  return lastRead.sysctls;
}

export function readSettings(namespace: Namespace, link: Link): DeviceSettings {
  const { netlink } = namespace;
  const { index, flags, mtu, txQueueLength, master, alias } = link;
  return {
    link: { index, flags, mtu, txQueueLength, master, alias },
    sysctls: sysctlsOf(namespace, link),
    addresses: listAddresses(netlink, index).filter(({ prefix, validUntil }) => !isLinkLocal6(prefix) && !validUntil),
    neighbours: listNeighbours(netlink).filter((each) => each.link === index && isPermanent(each)),
    routes: routesBy(netlink, index),
  };
}

const identity = ({ prefix, table, metric, hops }: Route): string =>
  `${prefix} ${table} ${metric} ${hops.map(({ link, gateway }) => `${link} ${gateway}`).join()}`;
const hasGateway = ({ hops }: Route): number => Number(hops.some(({ gateway }) => gateway));

/** Gives a device that has just been set up what its predecessor had. It carries on past a refusal, and returns the errors. */
export function applySettings(namespace: Namespace, link: Link, settings: DeviceSettings, mtu: number): Error[] {
  const { netlink } = namespace;
  const { index, flags, txQueueLength, master } = settings.link;
  const errors: Error[] = [];
  const attemptEach = <T>(items: readonly T[], action: (item: T) => unknown): void => {
    for (const item of items) {
      try {
        action(item);
      } catch (error) {
        errors.push(error as Error);
      }
    }
  };
  const changes = [
    { mtu, txQueueLength, set: flags & CARRIED_FLAGS },
    ...(master && findLink(netlink, master) ? [{ master }] : []),
  ];
  attemptEach(changes, (change) => changeLink(netlink, link, change));
  const sysctls = sysctlsOf(namespace, link);
  const differing = Object.entries(settings.sysctls).filter(([name, value]) => sysctls[name] !== value);
  namespace.run(() => attemptEach(differing, ([name, value]) => writeSysctl(name, value)));
  attemptEach(settings.addresses, (address) =>
    putAddress(netlink, { ...address, link: link.index, flags: address.flags | IFA_F.NODAD }),
  );
  attemptEach(settings.neighbours, (neighbour) => putNeighbour(netlink, { ...neighbour, link: link.index }));
  if (!settings.routes) return errors;
  const wanted = settings.routes.map((route) => ({
    ...route,
    hops: route.hops.map((hop) => (hop.link === index ? { ...hop, link: link.index } : hop)),
  }));
  const present = routesBy(netlink, link.index) ?? [];
  const without = (routes: readonly Route[], others: readonly Route[]): Route[] => {
    const known = new Set(others.map(identity));
    return routes.filter((route) => !known.has(identity(route)));
  };
  // Linux takes a route only if it can reach the gateway, perhaps by a route that is then removed.
  const missing = without(wanted, present).sort((a, b) => hasGateway(a) - hasGateway(b));
  attemptEach(missing, (route) => addRoute(netlink, route, "append"));
  attemptEach(without(present, wanted), (route) => deleteRoute(netlink, route));
  return errors;
}
