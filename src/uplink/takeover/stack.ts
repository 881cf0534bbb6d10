/**
 * An uplink is a logical link, which may stand on members and may have VLANs on it. Linux goes on doing the bonding and
 * the tagging, so a failover needs neither VPP nor the agent:
 *
 *   the uplink is       what moves to the parking namespace        what stays with the host
 *   a NIC               the NIC                                    the VLANs on it
 *   a VLAN              that VLAN device alone                     the NIC or bond below it, and its other VLANs
 *   a bond              its members, under a bond like it          the VLANs on it, made anew on that bond
 *
 * A driver that binds the members leaves that bond empty. drivers/bond.ts then has VPP do the bonding, and drivers/vlan.ts
 * the tagging.
 */

import { ignoring } from "../../linux/libc.ts";
import { Namespace } from "../../linux/namespace.ts";
import {
  type Bond,
  bondObjections,
  enslave,
  type Membership,
  preferMember,
  readBond,
  readMembership,
  setOptions,
} from "../../linux/netlink/bond.ts";
import {
  addLink,
  changeLink,
  deleteLink,
  findLink,
  IFF,
  type Link,
  listLinks,
  requireLink,
} from "../../linux/netlink/link.ts";
import { PROTOCOL } from "../../linux/netlink/route.ts";
import { addVlan } from "../../linux/netlink/vlan.ts";
import { attachments } from "../../linux/nic/dependents.ts";
import { driverInfo } from "../../linux/nic/ethtool.ts";
import { PCI_ADDRESS } from "../../linux/nic/pci.ts";
import { applySnapshot, type Snapshot, takeSnapshot } from "../../linux/nic/snapshot.ts";
import { readTuning, restoreTuning, type Tuning } from "../../linux/nic/tuning.ts";
import { awaitUdevForgetting } from "../../linux/nic/udev.ts";
import { PASSING_VLAN, parkedMember, parkedNic } from "./parking.ts";
import { collectStray } from "./stray.ts";

interface Member extends Membership {
  readonly snapshot: Snapshot;
  readonly tuning: Tuning;
  readonly pci: string | undefined;
}

/** What a takeover records of the links around an uplink. */
export interface Stack {
  /** This is present if the uplink is a bond. */
  readonly bond?: (Bond & { readonly members: readonly Member[] }) | undefined;
  readonly vlans: readonly Snapshot[];
}

function linksAround({ index }: Link): { members: Link[]; vlans: Link[] } {
  const links = listLinks(Namespace.own.netlink);
  const isBond = links.some((link) => link.index === index && link.kind === "bond");
  return {
    members: links.filter(({ master }) => isBond && master === index),
    vlans: links.filter(({ kind, lower }) => kind === "vlan" && lower === index),
  };
}

/** Returns the indexes of the links that go through the takeover with this one. */
export const carriedWith = (link: Link): number[] =>
  Object.values(linksAround(link)).flatMap((links) => links.map(({ index }) => index));

export const membersOf = (link: Link): Link[] => linksAround(link).members;

export const lowerOf = ({ kind, lower }: Link): Link | undefined =>
  kind === "vlan" && lower ? findLink(Namespace.own.netlink, lower) : undefined;

export const hasVlans = (link: Link): boolean => linksAround(link).vlans.length > 0;

/** Names what could not be carried over, of the links around this one. `uplinks` has the indexes of all uplinks. */
export function stackObjections(link: Link, uplinks: readonly number[]): string[] {
  const { members, vlans } = linksAround(link);
  const of = (other: Link, found: readonly string[]): string[] =>
    found.map((what) => `${other.name}, which goes with it: ${what}`);
  return [
    ...(link.kind === "bond" ? bondObjections(Namespace.own.netlink, link) : []),
    ...(link.kind === "bond" && members.length === 0 ? ["it has no members"] : []),
    ...[...members, ...vlans].flatMap((other) =>
      of(other, [
        ...attachments(other, { links: [link.index] }),
        ...(uplinks.includes(other.index) ? ["it is an uplink too"] : []),
      ]),
    ),
    ...members.flatMap((member) =>
      of(member, takeSnapshot(member).addresses.length > 0 ? ["it has addresses of its own"] : []),
    ),
  ];
}

export function readStack(link: Link): Stack {
  const { netlink } = Namespace.own;
  const { members, vlans } = linksAround(link);
  const describe = (member: Link): Member => {
    const { bus } = driverInfo(member.name);
    const membership = readMembership(netlink, member);
    const snapshot = takeSnapshot({ ...member, mac: membership.mac });
    return { ...membership, snapshot, tuning: readTuning(member.name), pci: PCI_ADDRESS.test(bus) ? bus : undefined };
  };
  const bond = link.kind === "bond" ? { ...readBond(netlink, link), members: members.map(describe) } : undefined;
  return { bond, vlans: vlans.map(takeSnapshot) };
}

/** Returns the stack's VLANs as the host has them now. One that the operator has deleted stays deleted. */
export function currentVlans(stack: Stack): Snapshot[] {
  const current = stack.vlans.flatMap(({ link }) => findLink(Namespace.own.netlink, link.index) ?? []);
  return current.filter(({ kind }) => kind === "vlan").map(takeSnapshot);
}

/** Gives the host a VLAN device like `link`, with its name and index, on `lower`, which is in `home`. */
function remakeVlan(link: Link, home: Namespace, lower: number): void {
  const { name, index } = link;
  if (home === Namespace.own) {
    addVlan(home.netlink, link, { name, index, lower });
    return;
  }
  // Linux would look for the index in the lower link's namespace, where it may be taken. A move can choose one.
  deleteLink(home.netlink, PASSING_VLAN);
  addVlan(home.netlink, link, { name: PASSING_VLAN, lower });
  changeLink(home.netlink, requireLink(home.netlink, PASSING_VLAN), {
    namespace: Namespace.own,
    name,
    newIndex: index,
  });
}

/** Gives the host each VLAN again, on a lower link that is now in `home`, and all but the routes through gateways. */
export async function restoreVlans({ vlans }: Stack, home: Namespace, lower: number): Promise<Error[]> {
  const errors: Error[] = [];
  for (const snapshot of vlans) {
    const { link } = snapshot;
    try {
      if (!findLink(Namespace.own.netlink, link.index)) {
        await awaitUdevForgetting(link.index);
        remakeVlan(link, home, lower);
      }
      // The others may need the uplink, which is not there yet.
      const routes = snapshot.routes.filter(({ protocol }) => protocol === PROTOCOL.KERNEL);
      errors.push(...(await applySnapshot({ ...snapshot, routes })));
    } catch (error) {
      errors.push(error as Error);
    }
  }
  return errors;
}

async function restoreVlanRoutes({ vlans }: Stack): Promise<Error[]> {
  const errors: Error[] = [];
  for (const snapshot of vlans)
    if (findLink(Namespace.own.netlink, snapshot.link.index)) errors.push(...(await applySnapshot(snapshot)));
  return errors;
}

/** Configures a link that has come to the host, and the VLANs that go with it. This makes those, unless it `hasVlans`. */
export async function restoreLink(snapshot: Snapshot, stack: Stack, hasVlans = false): Promise<Error[]> {
  // A VLAN cannot come up before its lower link, and a route may need them both. So what fails is tried once more.
  const errors = await applySnapshot(snapshot);
  const makesVlans = !hasVlans && stack.vlans.length > 0;
  return [
    ...(makesVlans ? await restoreVlans(stack, Namespace.own, snapshot.link.index) : []),
    ...(makesVlans && errors.length > 0 ? await applySnapshot(snapshot) : errors),
    ...(await restoreVlanRoutes(stack)),
  ];
}

/** Puts the members, which `find` gives, into a bond that has its options. */
function assemble(
  { netlink }: Namespace,
  link: Link,
  bond: NonNullable<Stack["bond"]>,
  find: (place: number) => Link | undefined,
  up: boolean,
): void {
  const placeOf = (index: number | undefined): number =>
    bond.members.findIndex(({ snapshot }) => snapshot.link.index === index);
  // The first member to have a link becomes the active one.
  const places = [...bond.members.keys()].sort(
    (a, b) => Number(b === placeOf(bond.active)) - Number(a === placeOf(bond.active)),
  );
  for (const place of places) {
    const member = find(place);
    if (member) enslave(netlink, link, member, bond.members[place] as Member);
  }
  if (up) changeLink(netlink, link, { set: IFF.UP });
  for (const role of ["primary", "active"] as const) {
    const member = bond[role] === undefined ? undefined : find(placeOf(bond[role]));
    // Linux refuses to make a member active that has no link yet.
    if (member) ignoring(role === "active" ? ["EINVAL"] : [], () => preferMember(netlink, link, role, member));
  }
}

/** From the deletion of the host's bond until the tap stands, the host has no such interface. */
export function parkBond(position: number, original: Link, bond: NonNullable<Stack["bond"]>, parking: Namespace): void {
  const { netlink } = parking;
  addLink(netlink, "bond", { name: parkedNic(position), mac: original.mac, mtu: original.mtu });
  const link = requireLink(netlink, parkedNic(position));
  setOptions(netlink, link, bond);
  deleteLink(Namespace.own.netlink, original.index);
  for (const [place, { snapshot }] of bond.members.entries())
    changeLink(Namespace.own.netlink, snapshot.link, { namespace: parking, name: parkedMember(position, place) });
  assemble(parking, link, bond, (place) => findLink(netlink, parkedMember(position, place)), true);
}

async function returnMember(member: Member, name: string, parking: Namespace): Promise<Error[]> {
  const { link } = member.snapshot;
  const found = findLink(Namespace.own.netlink, link.index);
  if (found?.master) return [];
  if (found?.name !== link.name) {
    if (!findLink(parking.netlink, name) && !(await collectStray(parking, name, member)))
      return [new Error(`${link.name}: the bond's member no longer exists`)];
    await awaitUdevForgetting(link.index);
    const parked = requireLink(parking.netlink, name);
    changeLink(parking.netlink, parked, { namespace: Namespace.own, name: link.name, newIndex: link.index });
  }
  // It stays down until it is in the bond, so that it makes itself no address.
  const errors = await applySnapshot({ ...member.snapshot, link: { ...link, flags: link.flags & ~IFF.UP } });
  try {
    restoreTuning(link.name, member.tuning);
  } catch (error) {
    errors.push(error as Error);
  }
  return errors;
}

/** Gives the host its bond again, from whatever state a takeover or a release was cut short in. The tap must be gone. */
export async function returnBond(
  position: number,
  original: Link,
  bond: NonNullable<Stack["bond"]>,
  parking: Namespace,
): Promise<Error[]> {
  const { netlink } = Namespace.own;
  const { name, index, mac, mtu } = original;
  const errors: Error[] = [];
  deleteLink(parking.netlink, parkedNic(position));
  for (const [place, member] of bond.members.entries())
    errors.push(...(await returnMember(member, parkedMember(position, place), parking)));
  if (!findLink(netlink, index)) {
    await awaitUdevForgetting(index);
    addLink(netlink, "bond", { name, index, mac, mtu });
  }
  const link = requireLink(netlink, index);
  setOptions(netlink, link, bond);
  // Its snapshot brings it up, once it has its settings and its addresses.
  assemble(
    Namespace.own,
    link,
    bond,
    (place) => findLink(netlink, bond.members[place]?.snapshot.link.index ?? 0),
    false,
  );
  return errors;
}
