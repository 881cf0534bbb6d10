/**
 * How a VPP node reassembles datagrams. VPP 26.06 has three faults there that any sender can reach:
 *
 * - When an IPv6 datagram expires whose first piece spans several buffers, `ip6_full_reass_on_timeout` takes the
 *   second buffer for the next piece, and follows a link that was never set. VPP hangs or dies.
 * - When the table is full, the IPv6 node for VPP's own addresses sends the piece to a next node that was never set.
 *   That is `ip6-input` as a rule, so the piece circles for ever. The feature node drops it, as it should.
 * - Two nodes fill a buffer a few bytes past its end: `af-packet-input` when it puts a VLAN tag back, and `ip4-frag`
 *   on a link with jumbo frames. If that buffer starts a datagram, `vlib_buffer_chain_linearize` takes its negative
 *   room for 64 kB, and copies the datagram over other buffers.
 *
 * So VPP's own stack reassembles nothing, and the feature node runs on one port only. Nothing in VPP can select a
 * packet by its true length, so that port leads to a BPF program. It takes off tags and padding, splits a large first
 * piece of IPv6, and sends each piece back into a fresh buffer.
 *
 *   a filter ── GUARD_TABLE ── fragments0 ══ guard.c ══ fragments0 ── reassembly ── a table, by where it came from
 */
import { defaultPrefix, FAMILIES, type Family } from "../../model/address.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { vppFilter } from "../classifier/filter-kind.ts";
import * as match from "../classifier/match.ts";
import { when } from "../classifier/match.ts";
import { noReinjection, vppFeature, vppLink, vppUnnumbered } from "../link-kinds.ts";
import { path } from "../paths.ts";
import { UNLIMITED_MTU } from "../ports.ts";
import { vppRoute, vppTable } from "../route-kinds.ts";
import type { UplinkView } from "../uplink-view.ts";
import { GUARD_LINK, GUARD_MAC, guardPort } from "./kinds.ts";

/** A filter sends a piece to reassembly by naming this table. */
export const GUARD_TABLE = 7417;
/** A datagram that is looked up here arrives on its uplink again, whole. */
const wireTable = ({ position }: UplinkView): number => 7500 + position;

/** Where whole datagrams go on, for pieces that were addressed to `mac`. */
export interface Return {
  readonly mac: string;
  readonly table: number;
}

function ofFamily(family: Family, uplinks: readonly UplinkView[], others: readonly Return[]): Resource[] {
  const link = GUARD_LINK;
  const prefix = defaultPrefix(family);
  const returns = [...others, ...uplinks.map((uplink) => ({ mac: uplink.mac, table: wireTable(uplink) }))];
  const stages = returns.flatMap(({ mac, table }) => when(table, [[match.sourceMac(mac)]]));
  return [
    vppTable({ id: GUARD_TABLE, family }),
    // Bridging leaves the TTL and the MACs as they are.
    vppRoute({ table: GUARD_TABLE, prefix, paths: [path({ type: "bridge", link })] }),
    noReinjection(link, family),
    // The filter only chooses a table, so it does not matter which of the two VPP runs first.
    vppFeature({ link, arc: `ip${family}-unicast`, node: `ip${family}-full-reassembly-feature`, on: true }),
    vppFilter({ place: "input", family, link, stages, otherwise: "drop" }),
    ...uplinks.flatMap((uplink) => [
      vppTable({ id: wireTable(uplink), family }),
      vppRoute({ table: wireTable(uplink), prefix, paths: [path({ type: "receive", link: uplink.wire })] }),
    ]),
  ];
}

export function reassemblyResources(
  uplinks: readonly [UplinkView, ...UplinkView[]],
  others: readonly Return[],
): Resource[] {
  return [
    guardPort({ name: GUARD_LINK }),
    vppLink({ name: GUARD_LINK, mtu: UNLIMITED_MTU, mac: GUARD_MAC, up: true }),
    vppUnnumbered({ link: GUARD_LINK, uses: uplinks[0].wire }),
    ...FAMILIES.flatMap((family) => ofFamily(family, uplinks, others)),
  ];
}
