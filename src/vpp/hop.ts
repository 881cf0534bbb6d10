/** A loopback that packets are routed out of and come back in by, so that its features and its filter see them. */
import { FAMILIES, type Family } from "../model/address.ts";
import type { Resource } from "../reconcile/kind.ts";
import { vppLink, vppUnnumbered } from "./link-kinds.ts";
import { LOOPBACK_MAC, vppLoopback } from "./loopback-kind.ts";
import { type Path, path } from "./paths.ts";
import { UNLIMITED_MTU } from "./ports.ts";
import { vppNeighbour } from "./route-kinds.ts";
import { HOST_HOP } from "./uplink-view.ts";

export interface Hop {
  readonly name: string;
  readonly number: number;
  /** The uplink that lends it its addresses. */
  readonly wire: string;
  readonly mtu?: number | undefined;
}

export const into = (link: string, family: Family): Path => path({ link, gateway: HOST_HOP[family] });

export const hopResources = ({ name, number, wire, mtu = UNLIMITED_MTU }: Hop): Resource[] => [
  vppLoopback({ name, number }),
  vppLink({ name, mtu, mac: LOOPBACK_MAC, up: true }),
  vppUnnumbered({ link: name, uses: wire }),
  ...FAMILIES.map((family) =>
    vppNeighbour({ link: name, address: HOST_HOP[family], mac: LOOPBACK_MAC, routed: false }),
  ),
];
