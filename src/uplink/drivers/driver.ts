import type { Service } from "../../../vpp-api/index.ts";
import type { Namespace } from "../../linux/namespace.ts";
import type { Link } from "../../linux/netlink/link.ts";
import type { PciDevice, Sysfs } from "../../linux/nic/pci.ts";
import type { UplinkConfig } from "../../model/settings.ts";
import type { Vpp } from "../../vpp/session.ts";
import type { Change } from "../takeover/changes.ts";
import type { Stack } from "../takeover/stack.ts";

/** The NIC as Linux has it, before it is touched. */
export interface Candidate {
  readonly settings: UplinkConfig;
  readonly workers: number | "auto";
  readonly link: Link;
  readonly kernelDriver: string;
  readonly pci: PciDevice | undefined;
  readonly sysfs: Sysfs;
  /** Whether the host has VLANs on it. */
  readonly hasVlans: boolean;
  /** The PCI addresses of all uplinks. */
  readonly siblings: readonly string[];
  /** Those of all members, if it is one of a bond's. */
  readonly members?: readonly string[];
}

/** A NIC that has been parked. */
export interface Site {
  readonly position: number;
  readonly settings: UplinkConfig;
  readonly mac: string;
  readonly mtu: number;
  readonly pci: PciDevice | undefined;
  readonly sysfs: Sysfs;
  readonly parking: Namespace;
  /** This is given if the uplink is a bond. */
  readonly bond?: Stack["bond"];
  /** Records how to undo a change, before it is made. Of several notes on one thing, the first counts. */
  readonly note: (change: Change) => void;
}

export interface Driver {
  /** What VPP needs for it, below its library folder, and the package that has that. */
  readonly library?: readonly [path: string, debianPackage: string];
  /** Where older releases of VPP have it. */
  readonly formerLibrary?: string;
  readonly operations: Service;
  /** It takes a PCI function from the kernel, and so needs hugepages. */
  readonly binds: boolean;
  /** The NIC may withhold the multicast groups for which it has no filter. */
  readonly filtersGroups?: true;
  /** It takes these NICs as the members of a bond, and from below a VLAN. */
  readonly stacks?: readonly [kind: string, is: (nic: Candidate) => boolean];
  /** The arc of features that its frames start on, if that is not `DEVICE_INPUT`. */
  readonly inputArc?: string;
  readonly maxMtu?: number;
  /** Any NIC of its kind takes so many receive queues. Up to there, each of VPP's workers gets one unless `rxQueues` is set. */
  readonly safeQueues?: number;
  readonly rxMode: NonNullable<UplinkConfig["rxMode"]>;
  /** For a driver of one kind of NIC. */
  readonly only?: readonly [kind: string, is: (nic: Candidate) => boolean];
  /** Why it cannot serve this NIC, each with its remedy. */
  objections(nic: Candidate): string[];
  /** Why `auto` passes it over although it would work. */
  reservation?(nic: Candidate): string | undefined;
  /** The steps in Linux. Safe to repeat: it runs again for every VPP. */
  prepare(site: Site): void;
  /** For a driver that VPP can start only with. It gets all of its uplinks at once. */
  stanza?(uplinks: readonly { position: number; settings: UplinkConfig; address: string }[]): string;
  /** Gives the new interface's index. */
  attach(vpp: Vpp, site: Site): Promise<number>;
}

/** A driver that waits for its device holds up VPP's whole API, so this is longer than any of their own timeouts. */
export const ATTACH = { timeoutMs: 20_000 } as const;
export const DEVICE_INPUT = "device-input";
export const QUEUE_SIZE = 1024;
/** VPP opens a port that it drives itself for this MTU, or for a larger one that the NIC has when VPP starts. */
export const JUMBO_MTU = 9000;
