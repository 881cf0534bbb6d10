import { adoptionHandler } from "../../flow/adoption.ts";
import { conntrackSysctl, sysctls } from "../../linux/forwarding.ts";
import { linuxNeighbours, linuxRoutes } from "../../linux/kinds.ts";
import { openingRules } from "../../linux/netfilter/firewall-openings.ts";
import { masqueradeRules } from "../../linux/netfilter/masquerade.ts";
import { sourceCheckRules } from "../../linux/netfilter/source-rules.ts";
import { podBandwidths } from "../../linux/pod/bandwidth.ts";
import { networkHandlers } from "../../network/tables.ts";
import { networkPorts, trunks } from "../../network/vpp.ts";
import { fenceHandlers } from "../../peer/fence.ts";
import { wireguardInterfaces, wireguardPeers, wireguardSource } from "../../peer/vpp-wireguard.ts";
import { deviceHandlers } from "../../pod/carried-settings.ts";
import { podPorts } from "../../pod/vpp.ts";
import { MemifPorts, memifPortsHandler } from "../../pod/vpp-memif.ts";
import { localStacks } from "../../punt/local-stack.ts";
import { multicastRoutes } from "../../punt/multicast.ts";
import type { Stage } from "../../reconcile/kind.ts";
import { handoverHandlers } from "../../service/handover.ts";
import { acceptedMacs, hostPorts, proxyArps } from "../../tap/kinds.ts";
import { probeFilters } from "../../tap/probe-filter.ts";
import { hostLinks, nics, UPLINK_TAG, vppUplinks } from "../../uplink/kinds.ts";
import { ruledRouteHandler } from "../../uplink/mirror/policy-routes.ts";
import { SpeakerAddresses } from "../../uplink/mirror/speaker-addresses.ts";
import { isLower, uplinkPosition } from "../../uplink/takeover/lower.ts";
import { parkedTap } from "../../uplink/takeover/parking.ts";
import { checksumBridges } from "../../uplink/wire/checksum-bridge.ts";
import { relayPorts } from "../../uplink/wire/relay-port.ts";
import { tunnelOffloads } from "../../uplink/wire/tunnel-offload.ts";
import { vppFilters } from "../../vpp/classifier/filter-kind.ts";
import type { PluginCore } from "../../vpp/core.ts";
import { corePorts } from "../../vpp/core-port-kind.ts";
import type { FlowFile } from "../../vpp/flow-file-kind.ts";
import { features, linkHandlers, linksUp } from "../../vpp/link-kinds.ts";
import { loopbacks } from "../../vpp/loopback-kind.ts";
import { Ports } from "../../vpp/ports.ts";
import { puntRedirects } from "../../vpp/redirect-kind.ts";
import { routeHandlers, tables } from "../../vpp/route-kinds.ts";
import { coreHandlers } from "../core.ts";
import type { VppParts } from "./parts.ts";
import { RouteMirror } from "./route-mirror.ts";
import { Uplinks } from "./uplinks.ts";

/** The parts of the dataplane that its handlers work with. */
export interface StageParts {
  readonly core: PluginCore;
  readonly flowFile: FlowFile;
  readonly uplinks: Uplinks;
  readonly mirror: RouteMirror;
  readonly speakers: SpeakerAddresses;
  readonly memifs: MemifPorts;
}

export function vppStages(parts: VppParts, { core, flowFile, uplinks, mirror, speakers, memifs }: StageParts): Stage[] {
  const { vpp, parking, mode } = parts;
  const { takeover, key } = parts.local;
  const wires = (): string[] => vpp.tagged(UPLINK_TAG).map(({ name }) => name);
  const taps = hostPorts(vpp, new Ports(vpp, parking, mode.host), (position) => ({
    parking,
    parkedName: parkedTap(position),
    mac: uplinks.views[uplinkPosition(position)]?.mac ?? "",
    standing: takeover.standing(position, parking),
    // A lower link's frames go to the NIC as they are, past all that would finish them.
    offloads: !isLower(position),
  }));
  const ports = new Ports(vpp, parking, mode.pods);
  return [
    // All that needs no NIC comes before it is taken. The host is cut off from "uplinks" until "host".
    { name: "tables", handlers: [taps, localStacks(vpp), proxyArps(vpp), tables(vpp), loopbacks(vpp)] },
    // A flow is reviewed against the tables at its next packet, so they are whole before any port is up.
    {
      name: "core",
      handlers: [
        flowFile.handler(),
        memifPortsHandler(core),
        ruledRouteHandler(core),
        ...coreHandlers(core),
        adoptionHandler(core, () => flowFile.isNew),
      ],
    },
    {
      name: "ports",
      handlers: [
        podPorts(vpp, ports),
        memifs.handler(),
        networkPorts(vpp, parking, mode.pods),
        wireguardInterfaces(vpp, key),
      ],
    },
    {
      name: "uplinks",
      handlers: [
        nics(
          takeover,
          parking,
          mode,
          (position) => uplinks.planOf(position),
          () => mirror.leading,
        ),
        checksumBridges(parking),
        vppUplinks(vpp, takeover, parking),
        relayPorts(vpp, parking),
      ],
    },
    {
      name: "links",
      handlers: [
        corePorts(vpp),
        speakers.handler(),
        ...linkHandlers(vpp, wires, (prefix) => speakers.isUnknown(prefix)),
        acceptedMacs(vpp, parts.context === undefined),
      ],
    },
    {
      name: "forwarding",
      handlers: [vppFilters(vpp), ...routeHandlers(vpp), puntRedirects(vpp), multicastRoutes(vpp), features(vpp)],
    },
    {
      name: "host",
      handlers: [
        hostLinks(takeover, parking, (position) => uplinks.teachNeighbours(position)),
        linuxNeighbours(),
        uplinks.carriers.handler(),
        probeFilters(),
      ],
    },
    // A pod's port comes up only now that all which judges and routes its packets is in place.
    { name: "pods", handlers: [...networkHandlers(core), trunks(vpp, parking, () => uplinks.views), linksUp(vpp)] },
    {
      name: "peers",
      handlers: [
        wireguardPeers(vpp, () => uplinks.self && wireguardSource(uplinks.self)),
        tunnelOffloads(vpp, parking),
      ],
    },
    {
      name: "routes",
      handlers: [linuxRoutes(), ...fenceHandlers(), podBandwidths(), ...deviceHandlers(parts.local.records)],
    },
    // These write the record, which takes long on a host with many routes, so they wait until the host is connected.
    {
      name: "settings",
      handlers: [
        sysctls((before) => takeover.noteSysctls(before)),
        sourceCheckRules(),
        masqueradeRules(),
        openingRules(),
      ],
    },
    {
      name: "handovers",
      handlers: [...handoverHandlers(), sysctls((before) => takeover.noteSysctls(before), conntrackSysctl)],
    },
  ];
}
