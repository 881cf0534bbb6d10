/** The namespace that holds the NICs while VPP has them, and that VPP runs in. */
import { createLastingNamespace, FILESYSTEM, openLastingNamespace, removeMount } from "../linux/mounts.ts";
import type { Namespace } from "../linux/namespace.ts";
import { writeSysctl } from "../linux/sysctl.ts";
import type { RunPaths } from "../model/paths.ts";

/** Names in that namespace. Fixed ones cannot collide with whatever the host calls its NICs. */
export const parkedNic = (position: number): string => `uplink${position}`;
export const parkedTap = (position: number): string => `host${position}`;

export const openParking = (paths: RunPaths): Namespace | undefined => openLastingNamespace(paths.parking);

export function ensureParking(paths: RunPaths): Namespace {
  const parking = openParking(paths) ?? createLastingNamespace(paths.parking);
  // Its own network stack sees every frame that VPP does, and must stay silent.
  parking.run(() => {
    writeSysctl("ipv6/conf/default/disable_ipv6", "1");
    writeSysctl("ipv4/ip_forward", "0");
    for (const name of ["iptables", "ip6tables", "arptables"]) writeSysctl(`bridge/bridge-nf-call-${name}`, "0");
  });
  return parking;
}

/** Whatever is still in it is destroyed, or goes to the machine's first namespace. Empty it of NICs first. */
export const removeParking = (paths: RunPaths): void => removeMount(paths.parking, FILESYSTEM.NAMESPACE);
