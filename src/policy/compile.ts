/** What the policies mean on this node. This module is pure, and both dataplanes only carry out its result. */

import { defaultPrefix, FAMILIES, hostPrefix } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import {
  type CompiledPolicy,
  type Failsafe,
  type FlatRule,
  MAX_RULES,
  type Policy,
  type PortRange,
  PROTOCOLS,
  protocolsOf,
  type Rule,
  rangesOf,
} from "../model/policy.ts";
import { tunnelPorts } from "../model/settings.ts";

export const isEnforced = ({ rules }: CompiledPolicy): boolean => rules.length > 0;

const only = (...ports: number[]): PortRange[] => ports.map((port) => [port, port]);

export function flatten(rule: Rule): FlatRule[] {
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

function failsafeRules(
  failsafe: Failsafe,
  tunnels: readonly number[],
  host: readonly string[],
): Omit<Rule, "action">[] {
  switch (failsafe) {
    case "ssh":
      return [{ protocol: PROTOCOLS.tcp, ports: only(22), to: host }];
    case "apiserver":
      return [{ protocol: PROTOCOLS.tcp, ports: only(6443), to: host }];
    case "kubelet":
      return [{ protocol: PROTOCOLS.tcp, ports: only(10250), to: host }];
    case "overlay":
      return [{ protocol: PROTOCOLS.udp, ports: only(...tunnels), to: host }];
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

/** Returns the sources that only a packet from inside the node may have. */
export const insideSources = ({ self }: Pick<NodeView, "self">, hostPrefixes: readonly string[]): string[] => [
  ...new Set([...self.podCidrs, ...hostPrefixes]),
];

/** `hostPrefixes` lists the host's addresses, each as a prefix of full length. */
export function compilePolicy(
  policies: readonly Policy[],
  { settings, self }: NodeView,
  hostPrefixes: readonly string[],
): CompiledPolicy {
  const written = policies.flatMap((policy) => policy.rules);
  const failsafes = policies.flatMap((policy) => policy.failsafes);
  const sparesOverlay = failsafes.includes("overlay");
  if (written.length === 0) return { rules: [], trusted: [], sparesOverlay };
  const withFailsafesFor = (host: readonly string[]): FlatRule[] => {
    const safe = failsafes
      .flatMap((each) => failsafeRules(each, tunnelPorts(settings), host))
      .map((rule): Rule => ({ ...rule, action: "allow" }));
    return [...safe, ...written].flatMap(flatten);
  };
  const tunnelEnds = self.podCidrs.map(tunnelAddress).map(hostPrefix);
  const rules = withFailsafesFor([...new Set([...hostPrefixes, ...tunnelEnds, "fe80::/10"])]);
  return {
    // With too many addresses to list, the failsafes open their ports on the pods too. That beats a lock-out.
    rules: rules.length <= MAX_RULES ? rules : withFailsafesFor(FAMILIES.map(defaultPrefix)),
    trusted: insideSources({ self }, hostPrefixes),
    sparesOverlay,
  };
}
