/** A bond whose members are bound to VPP. Linux cannot bond those, so VPP's own bonding stands in for it. */

import { service } from "../../../vpp-api/generated/bond.ts";
import { BondLbAlgo, BondMode, IfStatusFlags } from "../../../vpp-api/generated/types.ts";
import { type Bond, isActiveBackup, isLacp, optionOf } from "../../linux/netlink/bond.ts";
import { PciDevice } from "../../linux/nic/pci.ts";
import { Vpp } from "../../vpp/session.ts";
import type { Site } from "./driver.ts";

const { bond_create2, bond_add_member, sw_interface_set_bond_weight, sw_member_interface_dump } = service;
const operations = { bond_create2, bond_add_member, sw_interface_set_bond_weight, sw_member_interface_dump };

const SLOW_PROTOCOLS = "01:80:c2:00:00:02";

/** By Linux's numbers for xmit_hash_policy. */
const HASHES = [BondLbAlgo.BOND_API_LB_ALGO_L2, BondLbAlgo.BOND_API_LB_ALGO_L34, BondLbAlgo.BOND_API_LB_ALGO_L23];

/** VPP has none of these options, and behaves as Linux does with these values. */
const FIXED = {
  updelay: 0,
  downdelay: 0,
  fail_over_mac: 0,
  all_slaves_active: 0,
  ad_actor_system: 0,
  ad_select: 0,
} as const;

/** Names what VPP's bonding cannot do as this bond does. */
export function unlikeVppBond(bond: Bond): string[] {
  if (!isLacp(bond) && !isActiveBackup(bond)) return ["VPP bonds only in the modes active-backup and 802.3ad."];
  const set = [
    ...(Object.keys(FIXED) as (keyof typeof FIXED)[]).filter((name) => (optionOf(bond, name) ?? 0) !== FIXED[name]),
    ...((optionOf(bond, "min_links") ?? 0) > 1 ? ["min_links"] : []),
    ...(isLacp(bond) && (optionOf(bond, "xmit_hash_policy") ?? 0) >= HASHES.length ? ["xmit_hash_policy"] : []),
  ];
  return set.map(
    (name) => `VPP's bonding has nothing like its ${name}. Leave that at its default, or set driver: af_packet.`,
  );
}

/** Drivers name their interfaces by the position, and no uplink has one like this. */
export const memberPosition = (position: number, place: number): number => 100 * (position + 1) + place;

/** Returns what a driver that binds NICs needs for each: the site itself, or each member as if that were an uplink. */
export const sitesToBind = (site: Site): Site[] =>
  site.bond?.members.map(({ pci = "" }, place) => ({
    ...site,
    position: memberPosition(site.position, place),
    pci: new PciDevice(site.sysfs, pci),
    bond: undefined,
  })) ?? [site];

/** `ports` are the members' interfaces, in their order. Returns the bond's. */
export async function bondPorts(
  vpp: Vpp,
  { position, mac }: Site,
  bond: NonNullable<Site["bond"]>,
  ports: readonly number[],
): Promise<number> {
  const api = vpp.client.service(operations);
  const { sw_if_index: bond_sw_if_index } = await api.bond_create2({
    id: position,
    mode: isLacp(bond) ? BondMode.BOND_API_MODE_LACP : BondMode.BOND_API_MODE_ACTIVE_BACKUP,
    lb: HASHES[(isLacp(bond) && optionOf(bond, "xmit_hash_policy")) || 0],
    use_custom_mac: true,
    mac_address: mac,
  });
  for (const [place, sw_if_index] of ports.entries()) {
    const timing = { is_passive: optionOf(bond, "lacp_active") === 0, is_long_timeout: !optionOf(bond, "lacp_rate") };
    await api.bond_add_member({ sw_if_index, bond_sw_if_index, ...timing });
    if (!isLacp(bond) && bond.members[place]?.snapshot.link.index === bond.primary)
      await api.sw_interface_set_bond_weight({ sw_if_index, weight: 1 });
    await vpp.api.sw_interface_set_flags({ sw_if_index, flags: IfStatusFlags.IF_STATUS_API_FLAG_ADMIN_UP });
    // Joining the bond has ended its promiscuous mode, and VPP sets no filter for LACP's own frames.
    await vpp.api.sw_interface_set_promisc({ sw_if_index, promisc_on: true });
    if (isLacp(bond)) await vpp.api.sw_interface_add_del_mac_address({ sw_if_index, addr: SLOW_PROTOCOLS, is_add: 1 });
  }
  return bond_sw_if_index;
}

/** Returns the interfaces that carry an uplink's packets: its members, or else itself. */
export async function portsOf(vpp: Vpp, port: string, isBond: boolean): Promise<number[]> {
  const sw_if_index = vpp.index(port);
  if (!isBond) return [sw_if_index];
  const members = await vpp.client.service(operations).sw_member_interface_dump({ sw_if_index }).toArray();
  return members.map((each) => each.sw_if_index);
}
