import { defaultPrefix, FAMILIES, type Family, ofFamily } from "./address.ts";

/** In the order of the datapath's `enum verdict`. */
export const ACTIONS = ["allow", "deny", "reject"] as const;
export type Action = (typeof ACTIONS)[number];

export const PROTOCOLS = { icmp: 1, tcp: 6, udp: 17, gre: 47, esp: 50, icmpv6: 58, sctp: 132 } as const;
export const FAILSAFES = ["ssh", "dhcp", "nd", "apiserver", "overlay"] as const;

/** What a dataplane holds, once lists have been multiplied out. */
export const MAX_RULES = 1024;
/** Of those, what the config's own rules may take. The rest is for the failsafes. */
export const MAX_CONFIGURED_RULES = 768;

export type PortRange = readonly [first: number, last: number];

export interface Rule {
  readonly action: Action;
  /** ICMP stands for ICMPv6 as well. */
  readonly protocol?: number | undefined;
  /** Destination ports. Without a protocol, of TCP and UDP. */
  readonly ports?: readonly PortRange[] | undefined;
  readonly from?: readonly string[] | undefined;
  readonly to?: readonly string[] | undefined;
}

/** A rule of one's own protects only the host, unless it says `to`. */
export type Failsafe = (typeof FAILSAFES)[number] | Omit<Rule, "action">;

export interface FlatRule {
  readonly action: Action;
  readonly protocol: number | undefined;
  /** For ICMP, types. */
  readonly ports: PortRange | undefined;
  /** Both are of one family. */
  readonly from: string;
  readonly to: string;
}

export interface PolicyConfig {
  readonly policy: readonly Rule[];
  readonly failsafes: readonly Failsafe[];
  readonly overlay: { readonly port: number };
}

const only = (...ports: number[]): PortRange[] => ports.map((port) => [port, port]);

function protocolsOf({ protocol, ports }: Omit<Rule, "action">, family: Family): (number | undefined)[] {
  if (protocol === undefined) return ports ? [PROTOCOLS.tcp, PROTOCOLS.udp] : [undefined];
  if (protocol === PROTOCOLS.icmpv6 && family === 4) return [];
  return [protocol === PROTOCOLS.icmp && family === 6 ? PROTOCOLS.icmpv6 : protocol];
}

function rangesOf(ranges: readonly string[] | undefined, family: Family): string[] {
  return ranges ? ofFamily(ranges, family) : [defaultPrefix(family)];
}

/** The number of flat rules, without making them. */
export function flatSize(rule: Omit<Rule, "action">): number {
  const size = (family: Family): number =>
    protocolsOf(rule, family).length *
    (rule.ports?.length ?? 1) *
    rangesOf(rule.from, family).length *
    rangesOf(rule.to, family).length;
  return size(4) + size(6);
}

function flatten(rule: Rule): FlatRule[] {
  return FAMILIES.flatMap((family) =>
    protocolsOf(rule, family).flatMap((protocol) =>
      (rule.ports ?? [undefined]).flatMap((ports) =>
        rangesOf(rule.from, family).flatMap((from) =>
          rangesOf(rule.to, family).map((to) => ({ action: rule.action, protocol, ports, from, to })),
        ),
      ),
    ),
  );
}

function failsafeRules(failsafe: Failsafe, overlayPort: number, host: readonly string[]): Omit<Rule, "action">[] {
  switch (failsafe) {
    case "ssh":
      return [{ protocol: PROTOCOLS.tcp, ports: only(22), to: host }];
    case "apiserver":
      return [{ protocol: PROTOCOLS.tcp, ports: only(6443), to: host }];
    case "overlay":
      return [{ protocol: PROTOCOLS.udp, ports: only(overlayPort), to: host }];
    case "dhcp":
      // An offer goes to an address that the host does not hold yet.
      return [
        { protocol: PROTOCOLS.udp, ports: only(68), to: [defaultPrefix(4)] },
        { protocol: PROTOCOLS.udp, ports: only(546), to: ["fe80::/10"] },
      ];
    case "nd":
      // With multicast listener discovery, without which a snooping switch withholds solicitations.
      return [{ protocol: PROTOCOLS.icmpv6, ports: [[130, 137], ...only(143)] }];
    default:
      return [{ ...failsafe, to: failsafe.to ?? host }];
  }
}

/** The failsafes, then the policy. `host` lists the host's addresses as prefixes. */
export function flatRules({ policy, failsafes, overlay }: PolicyConfig, host: readonly string[]): FlatRule[] {
  const build = (own: readonly string[]): FlatRule[] => {
    const safe = failsafes
      .flatMap((each) => failsafeRules(each, overlay.port, own))
      .map((rule): Rule => ({ ...rule, action: "allow" }));
    return [...safe, ...policy].flatMap(flatten);
  };
  const rules = build([...new Set([...host, "fe80::/10"])]);
  // With too many addresses to list, the failsafes open their ports on the pods too. That beats a lock-out.
  return rules.length <= MAX_RULES ? rules : build(FAMILIES.map(defaultPrefix));
}
