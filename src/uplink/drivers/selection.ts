/** Which driver takes each uplink. Nothing here changes anything. */

import type { Host } from "../../linux/host.ts";
import { vlanIdOf } from "../../linux/netlink/vlan.ts";
import { driverInfo } from "../../linux/nic/ethtool.ts";
import { Sysfs } from "../../linux/nic/pci.ts";
import { DRIVERS, type DriverName, type Settings } from "../../model/settings.ts";
import { allowedCpus, cpuSectionsIn } from "../../vpp/cpus.ts";
import { hasVlans, lowerOf } from "../takeover/stack.ts";
import { type Candidate } from "./driver.ts";
import { driverNamed } from "./index.ts";
import { deviceOf, devicesOf, driverObjections, parentOf } from "./objections.ts";
import type { Selected } from "./startup-settings.ts";

export interface Selection {
  /** By position. */
  readonly uplinks: readonly Selected[];
  /** Why a driver that the config names cannot serve. */
  readonly problems: readonly string[];
  /** Why `auto` passed over the faster ones. */
  readonly reasons: readonly string[];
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
      const why = [...reservations(name, nic), ...driverObjections(nodeSettings, name, nic)];
      if (why.length > 0) reasons.push(`${link.name}: not using ${name}: ${why.join(" ")}`);
      return why.length > 0;
    };
    const driver =
      settings.driver === "auto"
        ? (DRIVERS.slice(1, -1).find((name) => !passOver(name)) ?? "af_packet")
        : settings.driver;
    problems.push(
      ...driverObjections(nodeSettings, driver, nic).map((why) => `${link.name}: cannot use ${driver}: ${why}`),
    );
    if (!driverNamed[driver].binds) return { driver, pci: pci?.address };
    const [below, vlan] = [lowerOf(link), vlanIdOf(link)];
    if (!below || vlan === undefined) return { driver, ...devicesOf(link, sysfs) };
    return { driver, lower: { name: below.name, index: below.index, vlan, ...devicesOf(below, sysfs) } };
  });
  return { uplinks, problems, reasons };
}
