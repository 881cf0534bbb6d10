/** What both dataplanes put into the flow core's tables, and in which order. */
import { type Fields, LAYOUTS } from "../flow/layouts.ts";
import { byNumber, rowHandler, rowKind } from "../flow/row-kind.ts";
import type { Tables } from "../flow/table.ts";
import { readSysctl } from "../linux/sysctl.ts";
import { type Family, ofFamily } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { NodeView } from "../model/node.ts";
import type { CompiledPolicy } from "../model/policy.ts";
import { WIRE_REACHES, wireReachOf } from "../model/sources.ts";
import { ownSources, peerHandlers } from "../peer/tables.ts";
import type { CompiledPod } from "../pod/compile.ts";
import { podHandler, podRows } from "../pod/tables.ts";
import { isolationHandlers, isolationResources } from "../policy/isolation-tables.ts";
import { policyHandler, policyResources } from "../policy/tables.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";
import { masqueradeExceptions, serviceHandlers } from "../service/tables.ts";

const settingsRow = rowKind<Fields<"settings">>("settings");
const uplinkRow = rowKind<Fields<"uplink">>("uplinks");

/** This is Linux's default, for a namespace that has no such sysctl. */
const FRAGMENT_SECONDS = 30;

export interface CoreUplink {
  /** The dataplane's number for it. */
  readonly link: number;
  /** Returns the address from which the node talks on it. */
  sourceOf(family: Family): string | undefined;
}

export interface CoreSite {
  /** The first is the main one. */
  readonly uplinks: readonly CoreUplink[];
  readonly uplinkMtu: number;
  /** The host's addresses, each as a prefix of full length. */
  readonly hostPrefixes: readonly string[];
  /** Whether Linux has the node's tunnel addresses. */
  readonly hostHasTunnelAddresses: boolean;
  /** Whether Linux masquerades what it is handed of the pods' by whichever link that leaves. */
  readonly linuxMasqueradesAnywhere?: boolean;
}

export function nodeRows(node: NodeView, policy: CompiledPolicy, site: CoreSite): Resource[] {
  const { self, settings } = node;
  const tunnel = (family: Family): string => ofFamily(self.podCidrs, family).map(tunnelAddress)[0] ?? "::";
  const source = (uplink: CoreUplink | undefined, family: Family): string => uplink?.sourceOf(family) ?? tunnel(family);
  const linuxSeconds = (): number => Math.max(1, Number(readSysctl("ipv4/ipfrag_time") ?? FRAGMENT_SECONDS));
  const value = {
    tunnel4: tunnel(4),
    tunnel6: tunnel(6),
    node4: source(site.uplinks[0], 4),
    node6: source(site.uplinks[0], 6),
    vni: settings.overlay.vni,
    fragment_seconds: settings.fragments.timeoutSeconds ?? linuxSeconds(),
    pod_mtu: site.uplinkMtu - node.overhead,
    uplink_mtu: site.uplinkMtu,
    wire_reach: WIRE_REACHES.indexOf(wireReachOf(node)),
    overlay_port: settings.overlay.port,
    wireguard_port: node.encryption ? settings.wireguard.port : settings.overlay.port,
    overlay_failsafe: policy.sparesOverlay || policy.rules.length === 0,
    encrypts: node.encryption !== undefined,
    masquerades: settings.masquerade.enabled,
    lends_tunnel_addresses: !site.hostHasTunnelAddresses,
    linux_masquerades_anywhere: site.linuxMasqueradesAnywhere === true,
  };
  return [
    settingsRow({ key: "0", value }),
    ...site.uplinks.map((uplink) =>
      uplinkRow({ key: String(uplink.link), value: { source4: source(uplink, 4), source6: source(uplink, 6) } }),
    ),
    ...ownSources(self.podCidrs, site.hostPrefixes),
    ...policyResources(policy),
    ...masqueradeExceptions(settings),
  ];
}

/** `link` is the pod's port, by its name or by the dataplane's number for it. */
export const rowsOfPod = ({ pod, isolation }: CompiledPod, link: string | number): Resource[] => [
  ...(isolation ? isolationResources(pod, isolation) : []),
  ...podRows(pod, link),
];

/** A pod's row comes last, since without it the pod can neither send nor be reached. */
export const coreHandlers = (tables: Tables): Handler[] => [
  rowHandler(settingsRow, tables, { keys: byNumber, bytesOf: (value) => LAYOUTS.settings.pack(value) }),
  rowHandler(uplinkRow, tables, { keys: byNumber, bytesOf: (value) => LAYOUTS.uplink.pack(value) }),
  policyHandler(tables),
  ...isolationHandlers(tables),
  ...serviceHandlers(tables),
  ...peerHandlers(tables),
  podHandler(tables),
];
