/** Swapping NICs for taps and back. Every step can be cut short, and `giveBack` recovers from any of them. */

import { Namespace } from "../../linux/namespace.ts";
import { changeLink, deleteLink, detachXdp, findLink, type Link, requireLink } from "../../linux/netlink/link.ts";
import { type Route, TABLE } from "../../linux/netlink/route.ts";
import { addVlan } from "../../linux/netlink/vlan.ts";
import { attachments } from "../../linux/nic/dependents.ts";
import { PciDevice, Sysfs } from "../../linux/nic/pci.ts";
import {
  awaitAdvertisedRoutes,
  restoreRoutes,
  type Snapshot,
  takeSnapshot,
  withMtu,
} from "../../linux/nic/snapshot.ts";
import { readTuning, restoreTuning } from "../../linux/nic/tuning.ts";
import { awaitUdevForgetting } from "../../linux/nic/udev.ts";
import type { RecordStore } from "../../store/records.ts";
import type { PortModes } from "../../vpp/ports.ts";
import { tapName } from "../../vpp/uplink-view.ts";
import type { Site } from "../drivers/driver.ts";
import { driverNamed } from "../drivers/index.ts";
import { relayInlet } from "../wire/relay-port.ts";
import { type Change, undo } from "./changes.ts";
import { isLower, lowerPosition, uplinkPosition } from "./lower.ts";
import { type Parking, parkedNic, parkedTap } from "./parking.ts";
import {
  isUnbound,
  type Loaded,
  loadTakeover,
  TAKEOVER_NAME,
  TAKEOVER_RECORD,
  type TakenUplink,
  type TakeoverRecord,
  takenLinks,
  type UplinkPlan,
} from "./record.ts";
import { currentVlans, parkBond, readStack, restoreLink, restoreVlans, returnBond, type Stack } from "./stack.ts";
import { collectStray } from "./stray.ts";

const NO_STACK: Stack = { vlans: [] };

export class Takeover {
  /** This says where `record` came from, until it is next written. */
  source: Loaded["source"];
  readonly #records: RecordStore;
  readonly #parking: Parking;
  #record: TakeoverRecord | undefined;
  /** The uplinks that this process is taking, each with its routes in two lots, until the tap has both. */
  readonly #arriving = new Map<number, { first: readonly Route[]; later: readonly Route[]; standing: boolean }>();

  constructor(records: RecordStore, parking: Parking) {
    const { record, source } = loadTakeover(records, parking);
    if (record) Namespace.own.requireSame(record.hostCookie, records.pathOf(TAKEOVER_NAME));
    this.#records = records;
    this.#parking = parking;
    this.#record = record;
    this.source = source;
  }

  get record(): TakeoverRecord | undefined {
    return this.#record;
  }

  taken(position: number): TakenUplink | undefined {
    return takenLinks(this.#record).get(position);
  }

  /** The host's tap, if the swap was completed and both it and the NIC are still where they were put. */
  standing(position: number, parking: Namespace | undefined): Link | undefined {
    const uplink = this.taken(position);
    const hasArrived = uplink?.phase === "standing" || this.#arriving.get(position)?.standing;
    if (!uplink || !hasArrived || !this.holds(position, parking)) return undefined;
    return findLink(Namespace.own.netlink, uplink.nic.index);
  }

  holds(position: number, parking: Namespace | undefined): boolean {
    const uplink = this.taken(position);
    if (!uplink || !parking) return false;
    // A VLAN device ends when its lower link is bound.
    if (uplink.takenLower) return this.holds(lowerPosition(position), parking);
    return isUnbound(uplink) || findLink(parking.netlink, parkedNic(position)) !== undefined;
  }

  /** Returns where an uplink's driver is to work: on the uplink, or on its lower link, which this parks if need be. */
  siteForDriver(position: number, parking: Namespace): Site {
    const { lower, takenLower, settings, driver } = this.#uplink(position);
    if (!lower || !driverNamed[driver].binds) return this.#site(position, parking);
    const plan = { settings, driver, pci: lower.pci, members: lower.members, unproven: [] };
    if (!takenLower) this.park(lowerPosition(position), lower.index, parking, this.#ports, plan);
    return this.#site(lowerPosition(position), parking);
  }

  #site(position: number, parking: Namespace): Site {
    const { settings, nic, pci } = this.#uplink(position);
    const sysfs = new Sysfs();
    const note = (change: Change): void => {
      const { changes } = this.#uplink(position);
      if (!changes.some(({ path }) => path === change.path)) this.amend(position, { changes: [...changes, change] });
    };
    const { mtu } = this.#uplink(position).snapshot.link;
    return {
      position,
      settings,
      mac: nic.mac,
      mtu,
      pci: pci ? new PciDevice(sysfs, pci) : undefined,
      sysfs,
      parking,
      bond: this.#uplink(position).stack?.bond,
      note,
    };
  }

  amend(position: number, change: Partial<TakenUplink>): void {
    this.#note(position, { ...this.#uplink(position), ...change });
  }

  /** Notes sysctls that are about to change, in the order in which they are to be restored. */
  noteSysctls(before: readonly [name: string, value: string][]): void {
    const { changes } = this.#uplink(0);
    const fresh = before.filter(([name]) => !changes.some(({ path }) => path === name));
    const notes = fresh.toReversed().map(([path, value]): Change => ({ kind: "sysctl", path, value }));
    if (notes.length > 0) this.amend(0, { changes: [...changes, ...notes] });
  }

  /** From here until `standTap`, the host has no such interface. Routes that are not `leading` wait for `finishRoutes`. */
  park(
    position: number,
    index: number,
    parking: Namespace,
    ports: PortModes,
    plan: UplinkPlan,
    leading?: ReadonlySet<string>,
  ): void {
    const { netlink } = Namespace.own;
    const nic = requireLink(netlink, index);
    const [snapshot, stack] = [takeSnapshot(nic), readStack(nic)];
    const leads = ({ prefix, table, hops }: Route): boolean =>
      leading === undefined || table !== TABLE.MAIN || leading.has(prefix) || !hops[0]?.gateway;
    const later = snapshot.routes.filter((route) => !leads(route));
    this.#arriving.set(position, { first: snapshot.routes.filter(leads), later, standing: false });
    this.#note(
      position,
      { ...plan, nic, snapshot, stack, tuning: readTuning(nic.name), phase: "taking", changes: [] },
      ports,
    );
    if (stack.bond) parkBond(position, nic, stack.bond, parking);
    else changeLink(netlink, nic, { namespace: parking, name: parkedNic(position) });
  }

  /**
   * The tap arrives whole, with the NIC's name, MAC and index: udev sees no random MAC to replace, and sockets
   * bound to the interface stay valid.
   */
  async standTap(position: number, parking: Namespace): Promise<void> {
    const { nic, driver, snapshot: whole, stack = NO_STACK } = this.#uplink(position);
    const { name, index } = nic;
    const arriving = this.#arriving.get(position) ?? { first: whole.routes, later: [], standing: false };
    const snapshot = { ...whole, routes: arriving.first };
    const tap = requireLink(parking.netlink, parkedTap(position));
    // The VLANs stand on the parked link while Linux drives that, and otherwise on the tap.
    const isOnParked = stack.vlans.length > 0 && !isLower(position);
    const errors = isOnParked
      ? await restoreVlans(stack, parking, requireLink(parking.netlink, parkedNic(position)).index)
      : [];
    await awaitUdevForgetting(index);
    changeLink(parking.netlink, tap, { namespace: Namespace.own, name, newIndex: index });
    const { maxMtu = nic.mtu } = driverNamed[driver];
    errors.push(...(await restoreLink(maxMtu < nic.mtu ? withMtu(snapshot, maxMtu) : snapshot, stack, isOnParked)));
    const [error] = errors;
    if (error) throw error;
    this.#arriving.set(position, { ...arriving, standing: true });
    if (arriving.later.length === 0) await this.finishRoutes();
  }

  /** Gives the taps that stand the rest of their routes. Only then are they the authority on the host's configuration. */
  async finishRoutes(): Promise<void> {
    for (const [position, { later, standing }] of this.#arriving) {
      if (!standing) continue;
      const [error] = await restoreRoutes(this.#uplink(position).snapshot, later);
      if (error) throw error;
      if (this.#arriving.delete(position)) this.amend(position, { phase: "standing" });
    }
  }

  /** Keeps the record close to the tap, for the case that the tap itself is lost. Says whether it could. */
  remember(position: number, parking: Namespace | undefined): boolean {
    const tap = this.standing(position, parking);
    const { phase, stack } = this.#uplink(position);
    if (!tap || phase !== "standing") return true;
    const current = { snapshot: this.#snapshotOf(position, tap), stack: stack && this.#withCurrentVlans(stack) };
    return this.#records.attempt(TAKEOVER_NAME, () => this.amend(position, current));
  }

  /** Whether a NIC can go back only once VPP has let go of it. */
  get needsVppStopped(): boolean {
    return this.#record?.uplinks.some(({ driver }) => driver !== "af_packet") ?? false;
  }

  /** Returns what could not be put back. The record stays if a NIC is still parked, so that this can be repeated. */
  async giveBack(): Promise<{ warnings: Error[]; stranded: Error[] }> {
    const outcome = { warnings: [] as Error[], stranded: [] as Error[] };
    this.#arriving.clear();
    for (const [position, { takenLower }] of this.#record?.uplinks.entries() ?? []) {
      try {
        if (takenLower) await this.#giveBack(lowerPosition(position), this.#parking.find(), outcome.warnings);
        await this.#giveBack(position, this.#parking.find(), outcome.warnings);
      } catch (error) {
        outcome.stranded.push(error as Error);
      }
    }
    if (outcome.stranded.length > 0) return outcome;
    this.#record = undefined;
    this.source = "record";
    try {
      this.#records.remove(TAKEOVER_RECORD, TAKEOVER_NAME);
    } catch (error) {
      outcome.warnings.push(error as Error);
    }
    return outcome;
  }

  /** Whether VPP has a NIC that the record does not describe. One that is bound to VPP shows only by its relay port. */
  get hasUnrecordedNic(): boolean {
    const parking = this.#parking.find();
    const next = this.#record?.uplinks.length ?? 0;
    return [parkedNic(next), relayInlet(next)].some((name) => parking && findLink(parking.netlink, name));
  }

  /** Whether the link at the NIC's index is our tap. The record may be out of date, and the NIC must never be deleted. */
  #isTap(position: number, occupant: Link | undefined, parking: Namespace | undefined): occupant is Link {
    const { nic, phase } = this.#uplink(position);
    if (nic.kind === "bond") return occupant !== undefined && occupant.kind !== "bond";
    const isParked = (name: string): boolean => parking !== undefined && findLink(parking.netlink, name) !== undefined;
    // Of a virtual NIC and a veth port, only the place of the other device tells which is which.
    const byPlace = isParked(parkedNic(position)) || (phase === "standing" && isParked(tapName(position)));
    return occupant !== undefined && (occupant.kind !== nic.kind || byPlace);
  }

  async #giveBack(position: number, parking: Namespace | undefined, warnings: Error[]): Promise<void> {
    const { netlink } = Namespace.own;
    let uplink = this.#uplink(position);
    const { index } = uplink.nic;
    const occupant = findLink(netlink, index);
    const isTap = this.#isTap(position, occupant, parking);
    const attempt = (action: () => void): void => {
      try {
        action();
      } catch (error) {
        warnings.push(error as Error);
      }
    };
    if (uplink.phase === "standing") {
      const snapshot = isTap ? this.#snapshotOf(position, occupant) : uplink.snapshot;
      // VLANs that have gone with their lower link were not deleted by the operator.
      const stack = uplink.stack && this.holds(position, parking) ? this.#withCurrentVlans(uplink.stack) : uplink.stack;
      uplink = { ...uplink, phase: "returning", snapshot, stack };
      // A full disk must not keep the NIC from the host.
      attempt(() => this.#note(position, uplink));
    }
    const { snapshot, stack = NO_STACK } = uplink;
    const { name } = snapshot.link;
    const removeTap = (): void => {
      if (!isTap) return;
      const lost = attachments(occupant, { qdiscs: ["clsact"] });
      warnings.push(...lost.map((what) => new Error(`${name}: this is lost with the tap: ${what}`)));
      deleteLink(netlink, index);
    };
    if (stack.bond) {
      const holder = parking ?? this.#parking.ensureSomehow();
      warnings.push(...undo(uplink.changes, new Sysfs(), holder, parkedNic(position)));
      removeTap();
      warnings.push(...(await returnBond(position, { ...snapshot.link, index }, stack.bond, holder)));
      attempt(() => restoreTuning(name, uplink.tuning));
    } else if (isTap || !occupant) {
      const holder = parking ?? this.#parking.ensureSomehow();
      const nic = await this.#recover(position, holder, warnings);
      if (nic?.xdp) attempt(() => detachXdp(holder.netlink, nic));
      if (nic) attempt(() => holder.run(() => restoreTuning(nic.name, uplink.tuning)));
      removeTap();
      if (!nic) return void warnings.push(new Error(`${name}: the NIC no longer exists`));
      await awaitUdevForgetting(index);
      // Only a move can give it its index again.
      changeLink(holder.netlink, nic, { namespace: Namespace.own, name, newIndex: index });
    }
    warnings.push(...(await restoreLink({ ...snapshot, link: { ...snapshot.link, index } }, stack)));
    await awaitAdvertisedRoutes(index);
  }

  /** Gets the NIC under its kernel driver and into `parking`, from wherever its driver or a lost namespace left it. */
  async #recover(position: number, parking: Namespace, warnings: Error[]): Promise<Link | undefined> {
    const uplink = this.#uplink(position);
    const name = parkedNic(position);
    const collect = (pci: string | undefined): Promise<boolean> =>
      collectStray(parking, name, { pci, mac: uplink.nic.mac });
    if (!isUnbound(uplink) && !findLink(parking.netlink, name)) await collect(uplink.pci);
    // A VLAN device ends with the namespace that it is in.
    const { kind, lower } = uplink.nic;
    if (kind === "vlan" && lower && !findLink(parking.netlink, name) && findLink(Namespace.own.netlink, lower))
      addVlan(Namespace.own.netlink, uplink.nic, { namespace: parking, name, lower });
    const errors = undo(uplink.changes, new Sysfs(), parking, name);
    warnings.push(...errors);
    if (isUnbound(uplink) && !findLink(parking.netlink, name) && !(await collect(uplink.pci)))
      throw new Error(`${uplink.pci} has no interface under its kernel driver. ${errors[0]?.message ?? "See dmesg."}`);
    return findLink(parking.netlink, name);
  }

  /** The NIC keeps its own MAC, whatever was done to the tap's, and gets back the MTU and the sysctls that tapwright changed. */
  #snapshotOf(position: number, tap: Link): Snapshot {
    const { nic, driver } = this.#uplink(position);
    const snapshot = this.#withoutOurSysctls(takeSnapshot({ ...tap, mac: nic.mac }));
    return tap.mtu === driverNamed[driver].maxMtu && nic.mtu > tap.mtu ? withMtu(snapshot, nic.mtu) : snapshot;
  }

  #withCurrentVlans(stack: Stack): Stack {
    return { ...stack, vlans: currentVlans(stack).map((vlan) => this.#withoutOurSysctls(vlan)) };
  }

  #withoutOurSysctls(snapshot: Snapshot): Snapshot {
    const earlier = this.#uplink(0).changes.flatMap((change) =>
      change.kind === "sysctl" && change.path in snapshot.sysctls ? [[change.path, change.value] as const] : [],
    );
    return { ...snapshot, sysctls: { ...snapshot.sysctls, ...Object.fromEntries(earlier) } };
  }

  #uplink(position: number): TakenUplink {
    const uplink = this.taken(position);
    if (!uplink) throw new Error(`uplink ${position} is not in the takeover record`);
    return uplink;
  }

  get #ports(): PortModes {
    return (this.#record as TakeoverRecord).ports;
  }

  #note(position: number, uplink: TakenUplink, ports = this.#ports): void {
    const uplinks = [...(this.#record?.uplinks ?? [])];
    const at = uplinkPosition(position);
    uplinks[at] = isLower(position) ? { ...this.#uplink(at), takenLower: uplink } : uplink;
    const record = { ports, hostCookie: Namespace.own.netlink.namespaceCookie, uplinks };
    this.#records.write(TAKEOVER_RECORD, TAKEOVER_NAME, record);
    this.#record = record;
    if (this.source === "spare") this.source = "record";
  }
}
