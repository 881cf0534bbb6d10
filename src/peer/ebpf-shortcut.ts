/** Says when the programs may wrap and unwrap the overlay's packets themselves. bpf/shortcut.h does that. */
import { SHORTCUT } from "../ebpf/layouts.ts";
import type { BpfMap } from "../ebpf/map.ts";
import type { Maps } from "../ebpf/maps.ts";
import { byNumber, rowHandler, rowKind } from "../flow/row-kind.ts";
import type { ValueOf } from "../flow/struct.ts";
import { filtersOwnTraffic, watchNftables } from "../linux/netfilter/firewall.ts";
import { u32 } from "../linux/netlink/attributes.ts";
import { hasIpsecPolicies, watchIpsec } from "../linux/netlink/ipsec.ts";
import { readSysctl } from "../linux/sysctl.ts";
import type { CompiledPolicy } from "../model/policy.ts";
import type { Settings } from "../model/settings.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";

const LEASE_MS = 750;
const RENEWAL_MS = 250;
/** A host with a very large rule set is read less often, so that reading takes 1 part in this many of the time. */
const READING_SHARE = 20;

const shortcutRow = rowKind<ValueOf<typeof SHORTCUT>>("shortcut");

export function shortcutResource({ overlay }: Settings, { rules }: CompiledPolicy): Resource {
  // An unwrapped packet may still be marked as a tunnel's, and Linux lets no program turn such a one into an ICMP error.
  const rejects = rules.some(({ action }) => action === "reject");
  const isOn = overlay.shortcut && overlay.offload && !rejects;
  const [first = 0, last = 0] = (isOn && readSysctl("ipv4/ip_local_port_range")?.split(/\s+/).map(Number)) || [];
  return shortcutRow({ key: "0", value: { first_port: first, ports: last - first } });
}

export const shortcutHandler = (maps: Maps): Handler =>
  rowHandler(shortcutRow, maps, { keys: byNumber, bytesOf: (value) => SHORTCUT.pack(value) });

/**
 * The shortcut passes the host's IP stack by, so it is safe only while that stack would do no more than carry the packets.
 * The programs cannot see that. So they take it only under a lease, which the agent renews for as long as it finds no
 * IPsec policy and no firewall. Without an agent the lease runs out, and all packets take the VXLAN device.
 */
export class ShortcutLease {
  readonly #map: BpfMap;
  readonly #stops: (() => void)[];
  #timer: NodeJS.Timeout | undefined;

  constructor(maps: Maps) {
    this.#map = maps.get("shortcut_lease");
    // Any change ends the lease at once. The next renewal finds out whether it mattered.
    this.#stops = [watchIpsec, watchNftables].map((watch) => watch(() => this.#grant(0n)));
    this.#renew();
  }

  close(): void {
    clearTimeout(this.#timer);
    for (const stop of this.#stops) stop();
    this.#grant(0n);
  }

  #renew(): void {
    const [start, now] = [performance.now(), process.hrtime.bigint()];
    this.#grant(isOnlyCarried() ? now + BigInt(LEASE_MS * 1e6) : 0n);
    const pauseMs = Math.max(RENEWAL_MS, (performance.now() - start) * READING_SHARE);
    this.#timer = setTimeout(() => this.#renew(), pauseMs).unref();
  }

  /** `end` is in nanoseconds on the monotonic clock. */
  #grant(end: bigint): void {
    this.#map.write(u32(0), Buffer.from(BigUint64Array.of(end).buffer));
  }
}

/** A host that cannot be read, for lack of a descriptor say, may have either. */
function isOnlyCarried(): boolean {
  try {
    return !hasIpsecPolicies() && !filtersOwnTraffic();
  } catch {
    return false;
  }
}
