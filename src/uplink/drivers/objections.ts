/** Why a driver cannot serve a NIC, a bond or a VLAN, each with its remedy. */

import { basename } from "node:path";
import { Namespace } from "../../linux/namespace.ts";
import { readBond } from "../../linux/netlink/bond.ts";
import type { Link } from "../../linux/netlink/link.ts";
import { findLink, listLinks } from "../../linux/netlink/link.ts";
import { isDot1q } from "../../linux/netlink/vlan.ts";
import { attachments } from "../../linux/nic/dependents.ts";
import { driverInfo } from "../../linux/nic/ethtool.ts";
import { freeHugepages, HUGEPAGE_BYTES, hugepageAllowance, hugepageRemedy } from "../../linux/nic/hugepages.ts";
import { PCI_ADDRESS, PciDevice, Sysfs } from "../../linux/nic/pci.ts";
import { RunPaths } from "../../model/paths.ts";
import { type DriverName, type Settings } from "../../model/settings.ts";
import { parentOfVpp } from "../../vpp/manager-client.ts";
import { carriedWith, lowerOf, membersOf, stackObjections } from "../takeover/stack.ts";
import { unlikeVppBond } from "./bond.ts";
import { type Candidate } from "./driver.ts";
import { driverNamed } from "./index.ts";
import type { Devices } from "./startup-settings.ts";
import { hasLibrary, withDrivers } from "./startup-settings.ts";

/** With its metadata. DPDK and the drivers' rings take `HUGEPAGE_SPARE` besides. */
const BUFFER_BYTES = 2560;
const HUGEPAGE_SPARE = 32 * 2 ** 20;

export const parentOf = (settings: Settings): number => parentOfVpp(settings, new RunPaths(settings.runDir));

/** VPP makes a pool of buffers on each NUMA node that has room for one, and needs at least one such node. */
function hugepageObjections(nodeSettings: Settings, driver: DriverName, { sysfs, members }: Candidate): string[] {
  const { vpp } = withDrivers(nodeSettings, Array(nodeSettings.uplinks.length).fill({ driver, members }), sysfs);
  if (!vpp.hugepages) return [];
  const { hugepageSize: size = "2M", buffers = 0 } = vpp;
  const pagesFor = (bytes: number): number => Math.ceil(bytes / HUGEPAGE_BYTES[size]);
  const needed = pagesFor(buffers * BUFFER_BYTES) + pagesFor(HUGEPAGE_SPARE);
  const [count, unit] = [Number.parseInt(size, 10), size.slice(-1)];
  const free = freeHugepages(sysfs, size);
  const taken = needed * free.filter((pages) => pages >= needed).length;
  const allowed = hugepageAllowance(parentOf(nodeSettings), size);
  const where = free.length > 1 ? " on one NUMA node" : "";
  if (taken === 0)
    return [
      `it needs ${needed} free hugepages of ${count} ${unit}B${where}, and there are ${Math.max(...free)}. ${hugepageRemedy(size)}`,
    ];
  if (taken <= allowed) return [];
  return [
    `it needs ${taken} hugepages of ${count} ${unit}B, and the cgroup of VPP allows ${allowed}. Give its container the limit hugepages-${count}${unit}i: ${taken * count}${unit}i.`,
  ];
}

/** For a NIC that is not the uplink itself, but a member or a lower link. */
function objectionsInStack(nodeSettings: Settings, name: DriverName, nic: Candidate): string[] {
  const [kind, is] = driverNamed[name].stacks ?? [];
  if (!is?.(nic)) return [`it is no ${kind}. Set driver: af_packet.`];
  const others = listLinks(Namespace.own.netlink).filter((link) => !link.kind && link.index !== nic.link.index);
  const sharers = others.map((link) => driverInfo(link.name).bus).filter((bus) => bus === nic.pci?.address);
  return nicObjections(nodeSettings, name, { ...nic, siblings: [...nic.siblings, ...sharers] });
}

function bondObjections(nodeSettings: Settings, name: DriverName, bond: Candidate): string[] {
  const { members = [] } = devicesOf(bond.link, bond.sysfs);
  const ofMember = (link: Link): string[] =>
    objectionsInStack(nodeSettings, name, { ...bond, ...deviceOf(link, bond.sysfs), link, siblings: members, members });
  return [
    ...unlikeVppBond(readBond(Namespace.own.netlink, bond.link)),
    ...(hasLibrary(nodeSettings, "vpp_plugins/lacp_plugin.so")
      ? []
      : ["VPP lacks lacp_plugin.so. Install vpp-plugin-core."]),
    ...membersOf(bond.link).flatMap((link) => ofMember(link).map((why) => `its member ${link.name}: ${why}`)),
  ];
}

function vlanObjections(nodeSettings: Settings, name: DriverName, vlan: Candidate): string[] {
  const link = lowerOf(vlan.link);
  if (!link) return ["its lower link is in another network namespace. Set driver: af_packet."];
  const device = deviceOf(link, vlan.sysfs);
  const lower = { ...vlan, ...device, link, siblings: device.pci ? [device.pci.address] : [] };
  const uplinks = nodeSettings.uplinks.flatMap((each) => findLink(Namespace.own.netlink, each.name)?.index ?? []);
  const others = uplinks.filter((index) => index !== vlan.link.index);
  const below = [
    ...(link.kind === "bond" ? bondObjections : objectionsInStack)(nodeSettings, name, lower),
    ...[...attachments(link, { links: carriedWith(link) }), ...stackObjections(link, others)].map(
      (what) => `${what}. Set driver: af_packet.`,
    ),
  ];
  return [
    ...(isDot1q(vlan.link) ? [] : ["it is an 802.1ad VLAN. Set driver: af_packet."]),
    ...(vlan.link.mac === link.mac ? [] : [`its MAC is not that of ${link.name}. Set driver: af_packet.`]),
    ...below.map((why) => `its lower link ${link.name}: ${why}`),
  ];
}

export function devicesOf(link: Link, sysfs: Sysfs): Devices {
  const addressOf = (nic: Link): string | undefined => deviceOf(nic, sysfs).pci?.address;
  return link.kind === "bond"
    ? { members: membersOf(link).map((each) => addressOf(each) ?? "") }
    : { pci: addressOf(link) };
}

export function deviceOf(link: Link, sysfs: Sysfs): Pick<Candidate, "kernelDriver" | "pci"> {
  const { driver: kernelDriver, bus } = driverInfo(link.name);
  return { kernelDriver, pci: PCI_ADDRESS.test(bus) ? new PciDevice(sysfs, bus) : undefined };
}

export function driverObjections(nodeSettings: Settings, name: DriverName, nic: Candidate): string[] {
  const { kind } = nic.link;
  const isStacked = kind === "bond" || kind === "vlan";
  if (name === "af_packet" || !(isStacked || nic.hasVlans)) return nicObjections(nodeSettings, name, nic);
  if (nic.hasVlans) return ["it has VLANs on it, which only af_packet serves. Set driver: af_packet."];
  const what = kind === "bond" ? "bond" : "VLAN";
  if (!driverNamed[name].stacks) return [`it is a ${what}, which this driver does not serve. Set driver: af_packet.`];
  if (nodeSettings.networks.some(({ uplink }) => uplink === nic.settings.name))
    return [`a network is bridged to a VLAN of this ${what}, which only af_packet serves. Set driver: af_packet.`];
  return (kind === "bond" ? bondObjections : vlanObjections)(nodeSettings, name, nic);
}

function nicObjections(nodeSettings: Settings, name: DriverName, nic: Candidate): string[] {
  const driver = driverNamed[name];
  if (driver.only && !driver.only[1](nic))
    return [`it is no ${driver.only[0]}, but ${nic.kernelDriver}. Set driver: auto.`];
  const [library, debianPackage] = driver.library ?? [];
  const shared = nic.siblings.filter((address) => address === nic.pci?.address).length > 1;
  return [
    ...driver.objections(nic),
    ...(driver.binds && shared ? [`another port shares ${nic.pci?.address}. Set driver: af_xdp.`] : []),
    ...hugepageObjections(nodeSettings, name, nic),
    ...(library && ![library, driver.formerLibrary].some((path) => path && hasLibrary(nodeSettings, path))
      ? [`VPP lacks ${basename(library)}. Install ${debianPackage}.`]
      : []),
  ];
}
