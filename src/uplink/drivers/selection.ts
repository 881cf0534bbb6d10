/** Which driver takes each uplink, and what VPP must be started with for it. Nothing here changes anything. */

import { existsSync, readdirSync, realpathSync } from "node:fs";
import { basename, dirname } from "node:path";
import type { Host } from "../../linux/host.ts";
import { ignoring } from "../../linux/libc.ts";
import { Namespace } from "../../linux/namespace.ts";
import { readBond } from "../../linux/netlink/bond.ts";
import type { Link } from "../../linux/netlink/link.ts";
import { findLink, listLinks } from "../../linux/netlink/link.ts";
import { isDot1q, vlanIdOf } from "../../linux/netlink/vlan.ts";
import { attachments } from "../../linux/nic/dependents.ts";
import { driverInfo } from "../../linux/nic/ethtool.ts";
import {
  freeHugepages,
  HUGEPAGE_BYTES,
  hugepageAllowance,
  hugepageRemedy,
  reservedHugepageSize,
} from "../../linux/nic/hugepages.ts";
import { PCI_ADDRESS, PciDevice, Sysfs } from "../../linux/nic/pci.ts";
import { RunPaths } from "../../model/paths.ts";
import { DRIVERS, type DriverName, type Settings } from "../../model/settings.ts";
import { allowedCpus, cpuSectionsIn } from "../../vpp/cpus.ts";
import { parentOfVpp } from "../../vpp/manager-client.ts";
import { buffersFor, findProgram } from "../../vpp/startup.ts";
import { lowerPosition } from "../takeover/lower.ts";
import { carriedWith, hasVlans, lowerOf, membersOf, stackObjections } from "../takeover/stack.ts";
import { memberPosition, unlikeVppBond } from "./bond.ts";
import { type Candidate, QUEUE_SIZE } from "./driver.ts";
import { driverNamed } from "./index.ts";

/** The PCI addresses of a NIC, or of the members of a bond that VPP is to bond itself. */
interface Devices {
  readonly pci?: string | undefined;
  readonly members?: readonly string[] | undefined;
}

/** The NIC or the bond below a VLAN. */
export interface Lower extends Devices {
  readonly name: string;
  readonly index: number;
  readonly vlan: number;
}

export interface Selected extends Devices {
  readonly driver: DriverName;
  /** This is given for a VLAN whose driver binds NICs. */
  readonly lower?: Lower | undefined;
}

export interface Selection {
  /** By position. */
  readonly uplinks: readonly Selected[];
  /** Why a driver that the config names cannot serve. */
  readonly problems: readonly string[];
  /** Why `auto` passed over the faster ones. */
  readonly reasons: readonly string[];
}

/** With its metadata. DPDK and the drivers' rings take `HUGEPAGE_SPARE` besides. */
const BUFFER_BYTES = 2560;
const HUGEPAGE_SPARE = 32 * 2 ** 20;

function hasLibrary({ vpp }: Settings, path: string): boolean {
  if (vpp.pluginPath && path.startsWith("vpp_plugins/"))
    return vpp.pluginPath.split(":").some((folder) => existsSync(`${folder}/${basename(path)}`));
  const lib = `${dirname(dirname(realpathSync(findProgram(vpp.binary) ?? "/")))}/lib`;
  const triplets = (ignoring(["ENOENT"], () => readdirSync(lib)) ?? []).map((name) => `${lib}/${name}`);
  return [lib, `${lib}64`, ...triplets].some((folder) => existsSync(`${folder}/${path}`));
}

/** Returns the settings that VPP is started with. */
export function withDrivers(nodeSettings: Settings, selected: readonly Selected[], sysfs = new Sysfs()): Settings {
  const uplinks = nodeSettings.uplinks.flatMap((settings, above) => {
    const chosen = selected[above] ?? { driver: "af_packet" };
    const driver = driverNamed[chosen.driver];
    const { pci = "", members }: Devices = driver.binds ? (chosen.lower ?? chosen) : {};
    const position = chosen.lower ? lowerPosition(above) : above;
    const port = { position, settings, address: pci, driver, copies: chosen.driver === "af_packet", isMember: false };
    return (
      members?.map((address, place) => ({
        ...port,
        position: memberPosition(position, place),
        address,
        isMember: true,
      })) ?? port
    );
  });
  const drivers = [...new Set(uplinks.map(({ driver }) => driver))];
  const libraries = drivers.map(({ library, formerLibrary }) =>
    formerLibrary && hasLibrary(nodeSettings, formerLibrary) ? formerLibrary : library?.[0],
  );
  const plugins = libraries.flatMap((library) => /^vpp_plugins\/(\w+)\.so/.exec(library ?? "")?.[1] ?? []);
  const stanzas = drivers.map((each) => each.stanza?.(uplinks.filter(({ driver }) => driver === each)) ?? "");
  const rings = uplinks.map(({ copies, settings: { rxQueues = 1, txQueues = 1, rxQueueSize, txQueueSize } }) =>
    // vmxnet3 has two rings for each receive queue.
    copies ? 0 : 2 * rxQueues * (rxQueueSize ?? QUEUE_SIZE) + txQueues * (txQueueSize ?? QUEUE_SIZE),
  );
  const { vpp } = nodeSettings;
  const hugepages = vpp.hugepages || drivers.some(({ binds }) => binds);
  return {
    ...nodeSettings,
    vpp: {
      ...vpp,
      plugins: [...vpp.plugins, ...plugins, ...(uplinks.some(({ isMember }) => isMember) ? ["lacp"] : [])],
      hugepages,
      hugepageSize: vpp.hugepageSize ?? reservedHugepageSize(sysfs),
      buffers: vpp.buffers ?? buffersFor(nodeSettings, rings, hugepages),
      extraConfig: stanzas.join("") + vpp.extraConfig,
    },
  };
}

const parentOf = (settings: Settings): number => parentOfVpp(settings, new RunPaths(settings.runDir));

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

function devicesOf(link: Link, sysfs: Sysfs): Devices {
  const addressOf = (nic: Link): string | undefined => deviceOf(nic, sysfs).pci?.address;
  return link.kind === "bond"
    ? { members: membersOf(link).map((each) => addressOf(each) ?? "") }
    : { pci: addressOf(link) };
}

function deviceOf(link: Link, sysfs: Sysfs): Pick<Candidate, "kernelDriver" | "pci"> {
  const { driver: kernelDriver, bus } = driverInfo(link.name);
  return { kernelDriver, pci: PCI_ADDRESS.test(bus) ? new PciDevice(sysfs, bus) : undefined };
}

function objections(nodeSettings: Settings, name: DriverName, nic: Candidate): string[] {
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

function cpuProblems(nodeSettings: Settings): string[] {
  const { workers, extraConfig } = nodeSettings.vpp;
  const { length } = allowedCpus(parentOf(nodeSettings));
  return workers === "auto" || workers < length || cpuSectionsIn(extraConfig) > 0
    ? []
    : [`vpp.workers: VPP needs a CPU for each of ${workers} workers and one more, and may use ${length}.`];
}

function reservations(name: DriverName, nic: Candidate): string[] {
  const driver = driverNamed[name];
  const { maxMtu = nic.link.mtu } = driver;
  const tooSmall = nic.link.mtu > maxMtu ? `MTU ${nic.link.mtu} is above its ${maxMtu}` : undefined;
  return [tooSmall, driver.reservation?.(nic)].flatMap((reason) => (reason ? `${reason}.` : []));
}

/** For NICs that Linux still has. `failed` lists what `auto` has tried, as "position driver". */
export function selectDrivers(
  nodeSettings: Settings,
  host: Host,
  failed: ReadonlySet<string> = new Set(),
  sysfs = new Sysfs(),
): Selection {
  const [problems, reasons]: [string[], string[]] = [cpuProblems(nodeSettings), []];
  const buses = new Map([...host.links.values()].map((link) => [link, link.kind ? "" : driverInfo(link.name).bus]));
  const named = nodeSettings.uplinks.map(({ name }) => host.link(name));
  const wanted = new Set(named.map((link) => link && buses.get(link)));
  const siblings = [...buses.values()].filter((bus) => wanted.has(bus));
  const uplinks = nodeSettings.uplinks.map((settings, position): Selected => {
    const link = named[position];
    if (!link) return { driver: "af_packet" };
    const { kernelDriver, pci } = deviceOf(link, sysfs);
    const nic = {
      settings,
      workers: nodeSettings.vpp.workers,
      link,
      kernelDriver,
      pci,
      sysfs,
      siblings,
      hasVlans: hasVlans(link),
    };
    const passOver = (name: DriverName): boolean => {
      if (failed.has(`${position} ${name}`) || driverNamed[name].only?.[1](nic) === false) return true;
      const why = [...reservations(name, nic), ...objections(nodeSettings, name, nic)];
      if (why.length > 0) reasons.push(`${link.name}: not using ${name}: ${why.join(" ")}`);
      return why.length > 0;
    };
    const driver =
      settings.driver === "auto"
        ? (DRIVERS.slice(1, -1).find((name) => !passOver(name)) ?? "af_packet")
        : settings.driver;
    problems.push(...objections(nodeSettings, driver, nic).map((why) => `${link.name}: cannot use ${driver}: ${why}`));
    if (!driverNamed[driver].binds) return { driver, pci: pci?.address };
    const [below, vlan] = [lowerOf(link), vlanIdOf(link)];
    if (!below || vlan === undefined) return { driver, ...devicesOf(link, sysfs) };
    return { driver, lower: { name: below.name, index: below.index, vlan, ...devicesOf(below, sysfs) } };
  });
  return { uplinks, problems, reasons };
}
