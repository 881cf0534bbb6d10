/** The record of a takeover, and how to do without it. */

import { Namespace } from "../../linux/namespace.ts";
import { findLink, IFF, type Link, listLinks } from "../../linux/netlink/link.ts";
import { type Snapshot, takeSnapshot } from "../../linux/nic/snapshot.ts";
import { readTuning, type Tuning } from "../../linux/nic/tuning.ts";
import type { UplinkConfig } from "../../model/settings.ts";
import { DamagedRecord, type RecordStore, type RecordType } from "../../store/records.ts";
import type { PortModes } from "../../vpp/ports.ts";
import type { Selected } from "../drivers/startup-settings.ts";
import type { Change } from "./changes.ts";
import { lowerPosition } from "./lower.ts";
import { type Parking, parkedNic } from "./parking.ts";
import type { Stack } from "./stack.ts";

/** What is decided about an uplink before it is taken. */
export interface UplinkPlan extends Selected {
  readonly settings: UplinkConfig;
  /** The gateways that answered Linux, and have yet to answer VPP through the driver that is to stay. */
  readonly unproven: readonly string[];
}

export interface TakenUplink extends UplinkPlan {
  /** Only while "standing" is the tap the authority on the host's configuration. Otherwise `snapshot` is. */
  readonly phase: "taking" | "standing" | "returning";
  /** The NIC as it was found. */
  readonly nic: Link;
  readonly snapshot: Snapshot;
  readonly tuning: Tuning;
  readonly changes: readonly Change[];
  /** A record of a release that knew no bonds and VLANs lacks this. */
  readonly stack?: Stack | undefined;
  /** This is `lower`, from the moment that it is taken. */
  readonly takenLower?: TakenUplink | undefined;
}

export interface TakeoverRecord {
  readonly ports: PortModes;
  /** The namespace that the NICs came from. */
  readonly hostCookie: string;
  readonly uplinks: readonly TakenUplink[];
}

export const TAKEOVER_RECORD: RecordType<TakeoverRecord> = { migrations: [], vital: true };
export const TAKEOVER_NAME = "takeover.json";

/** Whether the NIC has been taken from its kernel driver, and so has no interface in Linux. */
export const isUnbound = ({ changes, pci }: TakenUplink): boolean => changes.some(({ path }) => path === pci);

/** Returns the uplinks and the lower links that have been taken with them, by position. A lower link comes before its VLAN. */
export const takenLinks = (record: TakeoverRecord | undefined): Map<number, TakenUplink> =>
  new Map(
    record?.uplinks.flatMap((uplink, position) => [
      ...(uplink.takenLower ? [[lowerPosition(position), uplink.takenLower] as const] : []),
      [position, uplink] as const,
    ]),
  );

export interface Loaded {
  readonly record: TakeoverRecord | undefined;
  /** A record that was worked out from the devices is good for giving the NICs back, and for nothing else. */
  readonly source: "record" | "spare" | "devices";
}

/** Whether the system shows that a NIC of this record is still away from the host. */
function isInForce({ hostCookie, uplinks }: TakeoverRecord, parking: Namespace | undefined): boolean {
  const { netlink } = Namespace.own;
  const isAway = ({ nic }: TakenUplink, position: number): boolean =>
    findLink(netlink, nic.index)?.kind !== nic.kind ||
    (parking !== undefined && findLink(parking.netlink, parkedNic(position)) !== undefined);
  return hostCookie === netlink.namespaceCookie && uplinks.some(isAway);
}

/** Finds a parked NIC and the tap that has its MAC. The tap has the NIC's name, index and configuration too. */
function uplinkFromDevices(position: number, parking: Namespace | undefined): TakenUplink | undefined {
  // When the parking namespace has ended, Linux has put the NIC in the host's, and its tap has lost its carrier.
  const holder = parking ?? Namespace.own;
  const nic = findLink(holder.netlink, parkedNic(position));
  const isTap = ({ kind, mac, flags }: Link): boolean =>
    mac === nic?.mac && (parking ? kind === "tun" || kind === "veth" : kind === "tun" && !(flags & IFF.LOWER_UP));
  const tap = nic && listLinks(Namespace.own.netlink).find((link) => link.name !== nic.name && isTap(link));
  // The devices do not say what the members of a bond were called.
  if (!nic || !tap || nic.kind === "bond") return undefined;
  return {
    settings: { name: tap.name, driver: "auto", pciDriver: "vfio-pci", unsafeNoIommu: false, vf: 0 },
    driver: nic.xdp ? "af_xdp" : "af_packet",
    unproven: [],
    phase: "standing",
    nic: { ...tap, kind: nic.kind },
    snapshot: takeSnapshot(tap),
    tuning: holder.run(() => readTuning(nic.name)),
    changes: [],
  };
}

function recordFromDevices(parking: Namespace | undefined): TakeoverRecord | undefined {
  const uplinks: TakenUplink[] = [];
  for (let next = uplinkFromDevices(0, parking); next; next = uplinkFromDevices(uplinks.length, parking))
    uplinks.push(next);
  const hostCookie = Namespace.own.netlink.namespaceCookie;
  return uplinks.length > 0 ? { ports: { host: "tap", pods: "tap" }, hostCookie, uplinks } : undefined;
}

/** Reads the record. If it is damaged or missing while a NIC is away, its spare copy or else the devices stand in. */
export function loadTakeover(records: RecordStore, parking: Parking): Loaded {
  try {
    const record = records.read(TAKEOVER_RECORD, TAKEOVER_NAME);
    if (record) return { record, source: "record" };
  } catch (error) {
    if (!(error instanceof DamagedRecord)) throw error;
  }
  const spare = records.readSpare(TAKEOVER_RECORD, TAKEOVER_NAME);
  if (spare && isInForce(spare, parking.find())) return { record: spare, source: "spare" };
  const record = recordFromDevices(parking.find());
  return { record, source: record ? "devices" : "record" };
}
