/** Which driver serves each uplink, across starts of VPP. */

import type { Settings, UplinkConfig } from "../../model/settings.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { type Selection, selectDrivers } from "../../uplink/drivers/selection.ts";
import type { Selected } from "../../uplink/drivers/startup-settings.ts";
import type { TakeoverRecord } from "../../uplink/takeover/record.ts";
import type { DriverChoice } from "../errors.ts";
import type { LocalNode } from "../local-node.ts";

/** An uplink is attached to VPP with these settings. A new key, or a change to any other, leaves it as it is. */
const ATTACHED_WITH: readonly (keyof UplinkConfig)[] = [
  "name",
  "driver",
  "rxQueues",
  "txQueues",
  "rxQueueSize",
  "txQueueSize",
  "rxMode",
  "offloads",
  "pciDriver",
  "unsafeNoIommu",
  "vf",
];

/** Whether the NICs of this record are the ones that `uplinks` asks for, attached in the same way. */
export function isTakenAs({ uplinks: taken }: TakeoverRecord, uplinks: readonly UplinkConfig[]): boolean {
  return (
    taken.length === uplinks.length &&
    taken.every(({ settings }, position) => ATTACHED_WITH.every((key) => settings[key] === uplinks[position]?.[key]))
  );
}

/** Returns the drivers that are to stay. Once the NICs are taken, the record knows. */
export function driversFor(
  settings: Settings,
  { host, takeover }: LocalNode,
  ruledOut: readonly DriverChoice[],
): Selection {
  const uplinks = takeover.record?.uplinks.map(({ settings: wanted, driver, pci, members, lower }) => ({
    driver: wanted.driver === "auto" ? driver : wanted.driver,
    pci,
    members,
    lower,
  }));
  if (uplinks) return { uplinks, problems: [], reasons: [] };
  return selectDrivers(settings, host, new Set(ruledOut.map(({ position, driver }) => `${position} ${driver}`)));
}

/** A driver that VPP can only start with waits for a second VPP, behind a tap that is already standing. */
export const withInterimDriver = (selected: Selected): Selected =>
  driverNamed[selected.driver].stanza ? { ...selected, driver: "af_packet" } : selected;

/** Returns those of the drivers that `auto` chose, and has a plainer one for. */
export function replaceableOf({ uplinks }: Settings, selected: readonly Selected[]): DriverChoice[] {
  return selected.flatMap(({ driver }, position) => {
    const uplink = uplinks[position];
    return uplink?.driver === "auto" && driver !== "af_packet" ? { position, uplink: uplink.name, driver } : [];
  });
}
