/** Everything that a VPP node should hold, put together from its features. */

import { connectionsOf, openConnections } from "../../flow/adoption.ts";
import { shapeFor } from "../../flow/shape.ts";
import { forwarding, TRANSLATES_STRAY_SEGMENTS } from "../../linux/forwarding.ts";
import type { Host } from "../../linux/host.ts";
import { firewallOpenings } from "../../linux/netfilter/firewall-openings.ts";
import { masqueradePods } from "../../linux/netfilter/masquerade.ts";
import { sourceCheck } from "../../linux/netfilter/source-rules.ts";
import type { Address } from "../../linux/netlink/address.ts";
import type { Family } from "../../model/address.ts";
import { addressOf, familyOf, isLinkLocal6 } from "../../model/address.ts";
import type { NodeView } from "../../model/node.ts";
import { pathMtu } from "../../model/node.ts";
import type { CompiledPolicy } from "../../model/policy.ts";
import { merged } from "../../model/prefixes.ts";
import { wireReachOf } from "../../model/sources.ts";
import { vppNetworkPorts } from "../../network/vpp.ts";
import { fenceGate, fenceResources } from "../../peer/fence.ts";
import { unownedSource } from "../../peer/tables.ts";
import { peerResources, type VppPeerSite } from "../../peer/vpp.ts";
import { wireguardName, wireguardResources, wireguardSource } from "../../peer/vpp-wireguard.ts";
import { podResources } from "../../pod/vpp.ts";
import { memifTables } from "../../pod/vpp-memif.ts";
import { discoveryFilter, puntResources } from "../../punt/resources.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { probeFilter } from "../../tap/probe-filter.ts";
import { clusterRoutes, proxyRanges, tapResources } from "../../tap/resources.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { gatewayNeighbours, gatewayTables, policyGateways, tableFor } from "../../uplink/mirror/policy-gateways.ts";
import { ruledRoutes } from "../../uplink/mirror/policy-routes.ts";
import { speakerQuestions } from "../../uplink/mirror/speaker-addresses.ts";
import { checksumBridge } from "../../uplink/wire/checksum-bridge.ts";
import { relayPortResources } from "../../uplink/wire/relay-port.ts";
import { tunnelOffload } from "../../uplink/wire/tunnel-offload.ts";
import { flowFile } from "../../vpp/flow-file-kind.ts";
import { path } from "../../vpp/paths.ts";
import { type PortModes, UNLIMITED_MTU } from "../../vpp/ports.ts";
import { vppRoute } from "../../vpp/route-kinds.ts";
import { globalPrefixes, type UplinkView, uplinkNumber } from "../../vpp/uplink-view.ts";
import type { ResourceBuilder } from "../contract/resources.ts";
import { nodeRows, rowsOfPod } from "../core.ts";
import type { Routing } from "./route-mirror.ts";
import { addressOn } from "./route-mirror.ts";

/** Whether VPP gets large segments and unfinished checksums from this uplink as they come. */
const isRaw = ({ settings }: NodeView, { driver, position }: UplinkView): boolean =>
  driver === "af_packet" && settings.uplinks[position]?.offloads !== false;

function driverResources(node: NodeView, uplink: UplinkView): Resource[] {
  const { position, driver } = uplink;
  const { binds, maxMtu = UNLIMITED_MTU } = driverNamed[driver];
  if (binds) return relayPortResources(uplink);
  return [
    checksumBridge({
      position,
      mtu: maxMtu,
      overlayPort: isRaw(node, uplink) ? node.settings.overlay.port : undefined,
    }),
  ];
}

export interface VppSite {
  readonly host: Host;
  readonly uplinks: [UplinkView, ...UplinkView[]];
  readonly ports: PortModes;
  readonly routing: Routing;
  /** The addresses that a program on the host answers ARP for. */
  readonly speakerAddresses: readonly Resource[];
  /** The sysctls that the takeover has changed. */
  readonly changedSysctls: readonly string[];
  /** Whether Linux has masqueraded for the sake of an `ip rule`. It goes on until release, so that no connection ends. */
  readonly hadRules: boolean;
  /** This is given if WireGuard is on. */
  readonly publicKey?: string | undefined;
}

/** Linux forwards and masquerades what the pods send by another NIC and, if it `hasRules` for them, by an uplink too. */
function throughLinux({ settings, self, podCidrs }: NodeView, site: VppSite, hasRules: boolean): Resource[] {
  const { host, uplinks, changedSysctls } = site;
  const links = uplinks.map(({ index }) => index);
  const isOnAnotherNic = ({ link, prefix }: Address): boolean =>
    !links.includes(link) && !isLinkLocal6(prefix) && host.floating([addressOf(prefix)]).length === 0;
  const families = new Set(host.addresses.filter(isOnAnotherNic).map(({ prefix }) => familyOf(prefix)));
  const ranges = self.podCidrs.filter((range) => hasRules || families.has(familyOf(range)));
  if (ranges.length === 0) return [];
  const { except } = settings.masquerade;
  const sources = hasRules
    ? { ranges, except: [...except, ...merged([...podCidrs, ...settings.serviceCidrs])], links: [] }
    : { ranges, except, links };
  return [
    ...forwarding(host, new Set(ranges.map(familyOf)), uplinks, (name) => changedSysctls.includes(name)),
    ...firewallOpenings([...ranges, ...settings.serviceCidrs]),
    ...(settings.masquerade.enabled ? [masqueradePods(sources), TRANSLATES_STRAY_SEGMENTS] : []),
  ];
}

export function vppResourceBuilder(node: NodeView, policy: CompiledPolicy, site: VppSite): ResourceBuilder {
  const { host, uplinks, ports, routing, publicKey } = site;
  const { settings, self } = node;
  const [main] = uplinks;
  const { mirror, masquerade } = routing;
  const uplinkMtu = pathMtu(node, Math.min(...uplinks.map((uplink) => uplink.mtu)));
  const addresses = uplinks.flatMap((uplink) => globalPrefixes(uplink).map(addressOf));
  const source = wireguardSource(self);
  const identity = publicKey && source ? { publicKey, source, port: settings.wireguard.port } : undefined;
  const wireguard = identity && wireguardName(identity);
  const indexes = uplinks.map(({ index }) => index);
  const peerSite: VppPeerSite = {
    wireguard,
    wireOf: (link) => uplinks.find(({ index }) => index === link)?.wire,
    tableOf: (exit) => (exit?.isRuled ? tableFor(host, indexes, exit.hop) : 0),
  };
  const ruled = ruledRoutes(host, indexes, self.podCidrs);
  const hasRules = ruled.length > 0 || site.hadRules;
  const coreSite = {
    uplinks: uplinks.map((uplink) => ({
      link: uplinkNumber(uplink.position),
      sourceOf: (family: Family) => addressOn([uplink], self, family) ?? addressOn(uplinks, self, family),
    })),
    uplinkMtu,
    hostPrefixes: host.localPrefixes(),
    hostHasTunnelAddresses: false,
    linuxMasqueradesAnywhere: hasRules,
  };
  const dropped = (prefix: string): Resource => vppRoute({ table: 0, prefix, paths: [path({ type: "drop" })] });
  // Before this node's table of flows, only Linux can have masqueraded for its pods, and it no longer sees their packets.
  const unmasqueraded = settings.masquerade.enabled
    ? [...node.podCidrs, ...settings.masquerade.except, ...coreSite.hostPrefixes]
    : undefined;
  return {
    uplinkMtu,
    addresses,
    uplinkIndexes: indexes,
    tunnelsNeedUplinks: true,
    networkPorts: vppNetworkPorts(uplinks),
    basis: [
      uplinks,
      wireguard,
      masquerade.sources,
      policyGateways(host, indexes).map((hop) => tableFor(host, indexes, hop)),
    ],
    node: () => ({
      // These are one part, so that no NIC is taken without what the plugin reads.
      uplinks: [
        flowFile({ ...shapeFor(settings.maxFlows), node: self.name }),
        ...nodeRows(node, policy, coreSite),
        ...masquerade.defaults(),
        ...ruled,
        openConnections(connectionsOf(node)),
        ...mirror.uplinks(),
        ...uplinks.flatMap((uplink) => driverResources(node, uplink)),
      ],
      memif: memifTables(),
      wireguard: identity ? wireguardResources(identity, main.wire) : [],
      taps: [
        ...uplinks.flatMap((uplink) => tapResources(uplink, host, ports.host, gatewayNeighbours(host, uplink))),
        ...proxyRanges(uplinks),
      ],
      punt: [...gatewayTables(host, indexes, mirror, settings.serviceCidrs), ...puntResources(uplinks)],
      routes: [
        // Without these, a packet for an address that nothing holds would follow the default route out of the node.
        ...[...self.podCidrs, ...settings.serviceCidrs].map(dropped),
        ...clusterRoutes(node, main, host, uplinkMtu, (gates) => [
          ...gates.map(fenceGate),
          ...fenceResources(gates.map(({ prefix }) => prefix)),
        ]),
      ],
    }),
    exposure: (external) => [discoveryFilter(uplinks, external), ...speakerQuestions(uplinks, external)],
    extras: () => [
      ...uplinks.map(({ name }) => probeFilter({ link: name })),
      ...uplinks.flatMap((uplink) =>
        isRaw(node, uplink) && settings.overlay.offload
          ? tunnelOffload({ position: uplink.position, link: uplink.wire })
          : [],
      ),
      ...site.speakerAddresses,
      ...throughLinux(node, site, hasRules),
    ],
    sourceCheck() {
      const { podCidrs: pods } = node;
      const byUplinks = wireReachOf(node) === "pods" ? pods : self.podCidrs;
      const site = { pods, services: settings.serviceCidrs, uplinks: indexes, byUplinks, checked: [] };
      return pods.length > 0 ? [sourceCheck(site)] : [];
    },
    refusal: (prefix) => [dropped(prefix), unownedSource(prefix)],
    peer: (peer) => peerResources(node, peer, peerSite),
    pod: (compiled) => [
      ...rowsOfPod(compiled, compiled.pod.slot),
      openConnections(connectionsOf(node, compiled.pod, unmasqueraded)),
      ...podResources(compiled, main.wire, ports.pods),
    ],
  };
}
