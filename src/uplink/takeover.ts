/** Swapping NICs for taps and back. Every step can be cut short, and `giveBack` recovers from any of them. */
import { rmSync } from "node:fs";
import { attachments } from "../linux/dependents.ts";
import { changeLink, deleteLink, findLink, type Link, requireLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { DamagedRecord, readRecord, writeRecord } from "../linux/record.ts";
import { applySnapshot, awaitAdvertisedRoutes, type Snapshot, takeSnapshot } from "../linux/snapshot.ts";
import type { RunPaths } from "../model/paths.ts";
import type { PortModes } from "../vpp/ports.ts";
import { parkedNic, parkedTap } from "./parking.ts";

export interface TakenUplink {
  /** Only while "standing" is the tap the authority on the host's configuration. Otherwise `snapshot` is. */
  readonly phase: "taking" | "standing" | "returning";
  /** The NIC as it was found. */
  readonly nic: Link;
  readonly snapshot: Snapshot;
}

export interface TakeoverRecord {
  readonly ports: PortModes;
  /** The namespace that the NICs came from. */
  readonly hostCookie: string;
  readonly uplinks: readonly TakenUplink[];
}

const BY_HAND = "Nothing has been changed. docs/operating.md says how to give the NIC back by hand.";

export class Takeover {
  readonly #paths: RunPaths;
  #record: TakeoverRecord | undefined;

  constructor(paths: RunPaths) {
    this.#paths = paths;
    try {
      this.#record = readRecord<TakeoverRecord>(paths.takeover);
    } catch (cause) {
      if (!(cause instanceof DamagedRecord)) throw cause;
      throw new Error(`${cause.message}. ${BY_HAND}`, { cause });
    }
    if (this.#record) Namespace.own.requireSame(this.#record.hostCookie, paths.root);
  }

  get record(): TakeoverRecord | undefined {
    return this.#record;
  }

  /** The host's tap, if the swap was completed and both it and the NIC are still where they were put. */
  standing(position: number, parking: Namespace | undefined): Link | undefined {
    const uplink = this.#record?.uplinks[position];
    if (uplink?.phase !== "standing" || !parking || !findLink(parking.netlink, parkedNic(position))) return undefined;
    return findLink(Namespace.own.netlink, uplink.nic.index);
  }

  /** From here until `standTap`, the host has no such interface. */
  park(position: number, index: number, parking: Namespace, ports: PortModes): void {
    const { netlink } = Namespace.own;
    const nic = requireLink(netlink, index);
    this.#note(position, { phase: "taking", nic, snapshot: takeSnapshot(nic) }, ports);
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
    changeLink(parking.netlink, tap, { namespace: Namespace.own, name, newIndex: index });
    const [error] = await applySnapshot(uplink.snapshot);
    if (error) throw error;
    this.#note(position, { ...uplink, phase: "standing" });
  }

  /** Keeps the record close to the tap, for the case that the tap itself is lost. */
  remember(position: number, parking: Namespace | undefined): void {
    const tap = this.standing(position, parking);
    if (tap) this.#note(position, { ...this.#uplink(position), snapshot: this.#snapshotOf(position, tap) });
  }

  /** Returns what could not be put back. The record stays if a NIC is still parked, so that this can be repeated. */
  async giveBack(parking: Namespace | undefined): Promise<{ warnings: Error[]; stranded: Error[] }> {
    const unrecorded = parking && findLink(parking.netlink, parkedNic(this.#record?.uplinks.length ?? 0));
    if (unrecorded)
      throw new Error(
        `a NIC (${unrecorded.mac}) is parked, but ${this.#paths.takeover} does not describe it. ${BY_HAND}`,
      );
    const outcome = { warnings: [] as Error[], stranded: [] as Error[] };
    for (const position of this.#record?.uplinks.keys() ?? []) {
      try {
        await this.#giveBack(position, parking, outcome.warnings);
      } catch (error) {
        outcome.stranded.push(error as Error);
      }
    }
    if (outcome.stranded.length === 0) {
      rmSync(this.#paths.takeover, { force: true });
      this.#record = undefined;
    }
    return outcome;
  }

  async #giveBack(position: number, parking: Namespace | undefined, warnings: Error[]): Promise<void> {
    const { netlink } = Namespace.own;
    let uplink = this.#uplink(position);
    const { index } = uplink.nic;
    const parked = parking && findLink(parking.netlink, parkedNic(position));
    const occupant = findLink(netlink, index);
    const isTap = occupant && (parked !== undefined || uplink.phase === "standing");
    if (uplink.phase === "standing") {
      uplink = {
        ...uplink,
        phase: "returning",
        snapshot: isTap ? this.#snapshotOf(position, occupant) : uplink.snapshot,
      };
      try {
        this.#note(position, uplink);
      } catch (error) {
        // A full disk must not keep the NIC from the host.
        warnings.push(error as Error);
      }
    }
    const { name } = uplink.snapshot.link;
    if (isTap) {
      warnings.push(
        ...attachments(occupant, ["clsact"]).map((what) => new Error(`${name}: this is lost with the tap: ${what}`)),
      );
      deleteLink(netlink, index);
    }
    if (parking && parked) changeLink(parking.netlink, parked, { namespace: Namespace.own, name, newIndex: index });
    else if (isTap || !occupant) {
      if (!this.#reclaim(position)) return void warnings.push(new Error(`${name}: the NIC no longer exists`));
    }
    warnings.push(...(await applySnapshot(uplink.snapshot)));
    await awaitAdvertisedRoutes(index);
  }

  /** When the parking namespace is destroyed, Linux moves a real NIC to the machine's first namespace, as it is named. */
  #reclaim(position: number): boolean {
    const { netlink } = Namespace.own;
    const { nic, snapshot } = this.#uplink(position);
    const stray = findLink(netlink, parkedNic(position));
    if (stray?.mac !== nic.mac) return false;
    // Only a move can give it its index again.
    const detour = Namespace.create();
    try {
      changeLink(netlink, stray, { namespace: detour });
      const home = { namespace: Namespace.own, name: snapshot.link.name, newIndex: nic.index };
      changeLink(detour.netlink, requireLink(detour.netlink, stray.name), home);
    } finally {
      detour.close();
    }
    return true;
  }

  /** The NIC keeps its own MAC, whatever was done to the tap's. */
  #snapshotOf(position: number, tap: Link): Snapshot {
    return takeSnapshot({ ...tap, mac: this.#uplink(position).nic.mac });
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
    writeRecord(this.#paths.takeover, record);
    this.#record = record;
  }
}
