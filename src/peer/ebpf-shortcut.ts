/** Says when the programs may wrap and unwrap small packets themselves. bpf/shortcut.h does that. */
import { type Fields, pack } from "../ebpf/layouts.ts";
import { byNumber, entryHandler, entryKind } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { filtersOwnTraffic } from "../linux/firewall.ts";
import { hasIpsecPolicies } from "../linux/ipsec.ts";
import { readSysctl } from "../linux/sysctl.ts";
import type { CompiledPolicy } from "../model/policy.ts";
import type { Settings } from "../model/settings.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";

const shortcutEntry = entryKind<Fields<"shortcut">>("shortcut");

/** Those packets pass the host's IP stack by, so there is no shortcut where that stack would do more than carry them. */
export function shortcutResource({ overlay }: Settings, { rules }: CompiledPolicy): Resource {
  // An unwrapped packet may still be marked as a tunnel's, and Linux lets no program turn such a one into an ICMP error.
  const rejects = rules.some(({ action }) => action === "reject");
  const isOn = overlay.shortcut && overlay.offload && !rejects && !hasIpsecPolicies() && !filtersOwnTraffic();
  const [first = 0, last = 0] = (isOn && readSysctl("ipv4/ip_local_port_range")?.split(/\s+/).map(Number)) || [];
  return shortcutEntry({ key: "0", value: { first_port: first, ports: last - first } });
}

export const shortcutHandler = (maps: Maps): Handler =>
  entryHandler(shortcutEntry, maps, { keys: byNumber, bytesOf: (value) => pack("shortcut", value) });
