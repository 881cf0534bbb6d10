/** The drivers that have been chosen, and what VPP must be started with for them. */

import { existsSync, readdirSync, realpathSync } from "node:fs";
import { basename, dirname } from "node:path";
import { ignoring } from "../../linux/libc.ts";
import { reservedHugepageSize } from "../../linux/nic/hugepages.ts";
import { Sysfs } from "../../linux/nic/pci.ts";
import { type DriverName, type Settings } from "../../model/settings.ts";
import { buffersFor, findProgram } from "../../vpp/startup.ts";
import { lowerPosition } from "../takeover/lower.ts";
import { memberPosition } from "./bond.ts";
import { QUEUE_SIZE } from "./driver.ts";
import { driverNamed } from "./index.ts";

/** The PCI addresses of a NIC, or of the members of a bond that VPP is to bond itself. */
export interface Devices {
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

export function hasLibrary({ vpp }: Settings, path: string): boolean {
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
