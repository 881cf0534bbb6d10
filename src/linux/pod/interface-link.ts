/** The inside of a pod's interface on a further network. The same on every dataplane. */

import { familyOf, isLinkLocal6, networkOf, within } from "../../model/address.ts";
import type { PodInterface } from "../../model/network.ts";
import { podKey } from "../../model/pod.ts";
import { mapInSlices } from "../../model/slices.ts";
import type { Handler } from "../../reconcile/kind.ts";
import { defineKind, handle } from "../../reconcile/kind.ts";
import { ignoring } from "../libc.ts";
import { IFA_F, listAddresses, putAddress } from "../netlink/address.ts";
import type { Link } from "../netlink/link.ts";
import { changeLink, deleteLink, findLink, IFF, isUp, requireLink } from "../netlink/link.ts";
import { addRoute, ownRoute } from "../netlink/route.ts";
import { Netlink } from "../netlink/socket.ts";
import { setTxOffload } from "../nic/ethtool.ts";
import { writeSysctl } from "../sysctl.ts";
import { inPod, type PodDevice, unseenError } from "./link.ts";

export interface InterfaceLink {
  readonly of: PodInterface;
  readonly mtu: number;
  /** A router's interface is set up once, and is then the pod's to change. */
  readonly isRouter: boolean;
  /** Up, with its MAC and its addresses. */
  readonly configured: boolean;
}

export const interfaceLink = defineKind<InterfaceLink>("interface-link", ({ of }) => podKey(of));

/** The alias shows that the device has been set up, and with which MTU. A chained plugin may since have chosen another. */
const ALIAS = "tapwright mtu ";

function hasAddresses(netlink: Netlink, { index }: Link, { addresses }: PodInterface): boolean {
  const held = new Set(listAddresses(netlink, index).map(({ prefix }) => prefix));
  return addresses.every(({ prefix }) => held.has(prefix));
}

function read({ of, isRouter }: InterfaceLink): InterfaceLink | undefined {
  return inPod(of, ({ netlink }) => {
    const link = findLink(netlink, of.ifName);
    if (!link) return undefined;
    // The routes are not looked at, since Multus and chained plugins move them.
    const isWhole = isUp(link) && link.mac === of.mac && hasAddresses(netlink, link, of);
    const configured = link.alias.startsWith(ALIAS) && (isRouter || isWhole);
    return { of, mtu: Number(link.alias.slice(ALIAS.length)), isRouter, configured };
  });
}

function configure({ of, mtu, isRouter }: InterfaceLink): void {
  const { ifName, mac, addresses, routes } = of;
  const done = inPod(of, (namespace) => {
    const { netlink } = namespace;
    const link = requireLink(netlink, ifName);
    namespace.run(() => {
      // Its frames may have VLAN tags or tunnels inside, which a dataplane cannot cut up.
      if (isRouter) setTxOffload(ifName, false);
      // The other nodes learn from this announcement where the MAC is now.
      writeSysctl(`ipv4/conf/${ifName}/arp_notify`, "1");
      // Otherwise the pod would answer for, and ask from, the addresses of its other interfaces.
      writeSysctl(`ipv4/conf/${ifName}/arp_ignore`, "1");
      writeSysctl(`ipv4/conf/${ifName}/arp_announce`, "2");
      writeSysctl(`ipv6/conf/${ifName}/addr_gen_mode`, "0");
      if (addresses.some(({ prefix }) => familyOf(prefix) === 6)) writeSysctl(`ipv6/conf/${ifName}/disable_ipv6`, "0");
    });
    if (link.mac !== mac) changeLink(netlink, link, { mac });
    for (const { prefix } of addresses)
      putAddress(netlink, { link: link.index, prefix, flags: familyOf(prefix) === 6 ? IFA_F.NODAD : 0 });
    changeLink(netlink, link, { mtu, set: IFF.UP });
    const isNear = within(addresses.map(({ prefix }) => networkOf(prefix)));
    for (const { prefix, gateway, metric } of routes) {
      const route = ownRoute(prefix, {
        link: link.index,
        gateway,
        onlink: gateway !== undefined && !isNear(gateway) && !isLinkLocal6(gateway),
      });
      // A route that another interface has stays with that one.
      ignoring(["EEXIST"], () => addRoute(netlink, { ...route, metric: metric ?? route.metric }, "exclusive"));
    }
    changeLink(netlink, link, { alias: `${ALIAS}${mtu}` });
    return true;
  });
  if (!done) throw unseenError(of);
}

/** Returns the MTU of an interface on a further network, if somebody has chosen another than ours. */
export const chosenMtu = ({ alias, mtu }: Pick<Link, "alias" | "mtu">): number | undefined =>
  alias.startsWith(ALIAS) && alias !== `${ALIAS}${mtu}` ? mtu : undefined;

export const removeInterfaceDevice = (each: PodInterface): void =>
  each.isMemif ? undefined : inPod(each, ({ netlink }) => deleteLink(netlink, each.ifName));

/** This goes before `podLinks`, which gives the first interface the default route only if no other has it. */
export function interfaceLinks(afterSetUp: (device: PodDevice) => void): Handler {
  const setUp = (spec: InterfaceLink): void => {
    configure(spec);
    afterSetUp(spec.of);
  };
  return handle(interfaceLink, {
    list: (wanted) => mapInSlices(wanted, read),
    create: setUp,
    update: setUp,
    // It goes with its port.
    remove: () => {},
    showCommand: ({ of }) => `nsenter --net=${of.netns} ip address show ${of.ifName}`,
  });
}
