import { addressOf, type Family, familyOf, isLinkLocal6, ofFamily } from "../model/address.ts";
import type { DriverName } from "../model/settings.ts";
import { type Path, path } from "./paths.ts";

/** An uplink as the host has it configured: on the NIC before takeover, on the tap after. */
export interface UplinkView {
  readonly position: number;
  /** In Linux. The tap has the NIC's name and index. */
  readonly name: string;
  readonly index: number;
  readonly mac: string;
  readonly mtu: number;
  readonly driver: DriverName;
  readonly ipv6: boolean;
  /** With their prefix lengths. */
  readonly addresses: readonly string[];
  /** The NIC's and the tap's names in VPP. */
  readonly wire: string;
  readonly tap: string;
  /** This is the wire, or the interface that the wire is a sub-interface of. */
  readonly port: string;
  /** Whether the port is a bond of VPP's own. */
  readonly isBond: boolean;
  /** This is given for a VLAN whose lower link VPP drives. */
  readonly lower?: LowerView | undefined;
}

export interface LowerView extends Pick<UplinkView, "position" | "name" | "index" | "mac" | "mtu" | "tap"> {
  readonly vlan: number;
}

export const wireName = (name: string): string => `host-${name}`;
export const tapName = (position: number): string => `tap${position}`;

/** The MAC of VPP's end of a host tap. */
export const tapMac = (position: number): string => `02:ca:11:c0:fd:${(0x10 + position).toString(16)}`;

/** Stand for the host on a tap. They exist only as static neighbours. */
export const HOST_HOP: Readonly<Record<Family, string>> = { 4: "169.254.0.1", 6: "fe80::ca:11c0:1" };

export const toHost = ({ tap }: UplinkView, family: Family): Path => path({ link: tap, gateway: HOST_HOP[family] });

export const linkLocalOf = ({ addresses }: UplinkView): string | undefined =>
  addresses.filter(isLinkLocal6).map(addressOf).at(-1);

export const globalPrefixes = ({ addresses }: UplinkView, family?: Family): string[] =>
  (family ? ofFamily(addresses, family) : addresses).filter(
    (prefix) => familyOf(prefix) === 4 || !isLinkLocal6(prefix),
  );

/** Where the packets of a host tap are looked up first. */
export const hostTable = ({ position }: UplinkView): number => 7400 + position;

/** The flow core knows an uplink by this number, and takes zero for none. */
export const uplinkNumber = (position: number): number => position + 1;
