/** Swapping NICs for taps and back. Every step can be cut short, and `giveBack` recovers from any of them. */
import { attachments } from "../linux/dependents.ts";
import { readTuning, restoreTuning } from "../linux/ethtool.ts";
import { changeLink, deleteLink, detachXdp, findLink, type Link, requireLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { PciDevice, Sysfs } from "../linux/pci.ts";
import { applySnapshot, awaitAdvertisedRoutes, type Snapshot, takeSnapshot, withMtu } from "../linux/snapshot.ts";
import { awaitUdevForgetting } from "../linux/udev.ts";
import type { RecordStore } from "../store/records.ts";
import type { PortModes } from "../vpp/ports.ts";
import { tapName } from "../vpp/uplink-view.ts";
import { type Change, undo } from "./changes.ts";
import type { Site } from "./drivers/driver.ts";
import { driverNamed } from "./drivers/index.ts";
import { type Parking, parkedNic, parkedTap } from "./parking.ts";
import { relayInlet } from "./relay-port.ts";
import { collectStray } from "./stray.ts";
import {
  isUnbound,
  type Loaded,
  loadTakeover,
  TAKEOVER_NAME,
  TAKEOVER_RECORD,
  type TakenUplink,
  type TakeoverRecord,
  type UplinkPlan,
} from "./takeover-record.ts";

export class Takeover {
  /** This says where `record` came from, until it is next written. */
  source: Loaded["source"];
  readonly #records: RecordStore;
  readonly #parking: Parking;
  #record: TakeoverRecord | undefined;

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

  /** The host's tap, if the swap was completed and both it and the NIC are still where they were put. */
  standing(position: number, parking: Namespace | undefined): Link | undefined {
    const uplink = this.#record?.uplinks[position];
    if (uplink?.phase !== "standing" || !this.holds(position, parking)) return undefined;
    return findLink(Namespace.own.netlink, uplink.nic.index);
  }

  holds(position: number, parking: Namespace | undefined): boolean {
    const uplink = this.#record?.uplinks[position];
    if (!uplink || !parking) return false;
    return isUnbound(uplink) || findLink(parking.netlink, parkedNic(position)) !== undefined;
  }

  site(position: number, parking: Namespace): Site {
    const { settings, nic, pci } = this.#uplink(position);
    const sysfs = new Sysfs();
    const note = (change: Change): void => {
      const { changes } = this.#uplink(position);
      if (!changes.some(({ path }) => path === change.path)) this.amend(position, { changes: [...changes, change] });
    };
    return { position, settings, mac: nic.mac, pci: pci ? new PciDevice(sysfs, pci) : undefined, sysfs, parking, note };
  }

  amend(position: number, change: Partial<TakenUplink>): void {
    this.#note(position, { ...this.#uplink(position), ...change });
  }

  /** From here until `standTap`, the host has no such interface. */
  park(position: number, index: number, parking: Namespace, ports: PortModes, plan: UplinkPlan): void {
    const { netlink } = Namespace.own;
    const nic = requireLink(netlink, index);
    const found = { nic, snapshot: takeSnapshot(nic), tuning: readTuning(nic.name) };
    this.#note(position, { ...plan, ...found, phase: "taking", changes: [] }, ports);
    changeLink(netlink, nic, { namespace: parking, name: parkedNic(position) });
  }

  /**
   * The tap arrives whole, with the NIC's name, MAC and index: udev sees no random MAC to replace, and sockets
   * bound to the interface stay valid.
   */
  async standTap(position: number, parking: Namespace): Promise<void> {
    const uplink = this.#uplink(position);
    const { name, index } = uplink.nic;
    const tap = requireLink(parking.netlink, parkedTap(position));
    await awaitUdevForgetting(index);
    changeLink(parking.netlink, tap, { namespace: Namespace.own, name, newIndex: index });
    const { maxMtu = uplink.nic.mtu } = driverNamed[uplink.driver];
    const [error] = await applySnapshot(maxMtu < uplink.nic.mtu ? withMtu(uplink.snapshot, maxMtu) : uplink.snapshot);
    if (error) throw error;
    this.amend(position, { phase: "standing" });
  }

  /** Keeps the record close to the tap, for the case that the tap itself is lost. */
  remember(position: number, parking: Namespace | undefined): void {
    const tap = this.standing(position, parking);
    if (tap) this.amend(position, { snapshot: this.#snapshotOf(position, tap) });
  }

  /** Whether a NIC can go back only once VPP has let go of it. */
  get needsVppStopped(): boolean {
    return this.#record?.uplinks.some(({ driver }) => driver !== "af_packet") ?? false;
  }

  /** Returns what could not be put back. The record stays if a NIC is still parked, so that this can be repeated. */
  async giveBack(): Promise<{ warnings: Error[]; stranded: Error[] }> {
    const outcome = { warnings: [] as Error[], stranded: [] as Error[] };
    for (const position of this.#record?.uplinks.keys() ?? []) {
      try {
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
      uplink = {
        ...uplink,
        phase: "returning",
        snapshot: isTap ? this.#snapshotOf(position, occupant) : uplink.snapshot,
      };
      // A full disk must not keep the NIC from the host.
      attempt(() => this.#note(position, uplink));
    }
    const { name } = uplink.snapshot.link;
    if (isTap || !occupant) {
      const holder = parking ?? this.#parking.ensureSomehow();
      const nic = await this.#recover(position, holder, warnings);
      if (nic?.xdp) attempt(() => detachXdp(holder.netlink, nic));
      if (nic) attempt(() => holder.run(() => restoreTuning(nic.name, uplink.tuning)));
      if (isTap) {
        const lost = attachments(occupant, ["clsact"]);
        warnings.push(...lost.map((what) => new Error(`${name}: this is lost with the tap: ${what}`)));
        deleteLink(netlink, index);
      }
      if (!nic) return void warnings.push(new Error(`${name}: the NIC no longer exists`));
      await awaitUdevForgetting(index);
      // Only a move can give it its index again.
      changeLink(holder.netlink, nic, { namespace: Namespace.own, name, newIndex: index });
    }
    warnings.push(...(await applySnapshot(uplink.snapshot)));
    await awaitAdvertisedRoutes(index);
  }

  /** Gets the NIC under its kernel driver and into `parking`, from wherever its driver or a lost namespace left it. */
  async #recover(position: number, parking: Namespace, warnings: Error[]): Promise<Link | undefined> {
    const uplink = this.#uplink(position);
    const name = parkedNic(position);
    const collect = (pci: string | undefined): Promise<boolean> =>
      collectStray(parking, name, { pci, mac: uplink.nic.mac });
    if (!isUnbound(uplink) && !findLink(parking.netlink, name)) await collect(uplink.pci);
    const errors = undo(uplink.changes, new Sysfs(), parking, name);
    warnings.push(...errors);
    if (isUnbound(uplink) && !findLink(parking.netlink, name) && !(await collect(uplink.pci)))
      throw new Error(`${uplink.pci} has no interface under its kernel driver. ${errors[0]?.message ?? "See dmesg."}`);
    return findLink(parking.netlink, name);
  }

  /** The NIC keeps its own MAC, whatever was done to the tap's, and gets back an MTU that the driver had lowered. */
  #snapshotOf(position: number, tap: Link): Snapshot {
    const { nic, driver } = this.#uplink(position);
    const snapshot = takeSnapshot({ ...tap, mac: nic.mac });
    return tap.mtu === driverNamed[driver].maxMtu && nic.mtu > tap.mtu ? withMtu(snapshot, nic.mtu) : snapshot;
  }

  #uplink(position: number): TakenUplink {
    const uplink = this.#record?.uplinks[position];
    if (!uplink) throw new Error(`uplink ${position} is not in the takeover record`);
    return uplink;
  }

  #note(position: number, uplink: TakenUplink, ports = (this.#record as TakeoverRecord).ports): void {
    const uplinks = [...(this.#record?.uplinks ?? [])];
    uplinks[position] = uplink;
    const record = { ports, hostCookie: Namespace.own.netlink.namespaceCookie, uplinks };
    this.#records.write(TAKEOVER_RECORD, TAKEOVER_NAME, record);
    this.#record = record;
    if (this.source === "spare") this.source = "record";
  }
}
