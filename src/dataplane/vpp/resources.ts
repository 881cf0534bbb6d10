/** Everything that a VPP node should hold, put together from its features. */
import type { Host } from "../../linux/host.ts";
import { readSysctl } from "../../linux/sysctl.ts";
import { addressOf } from "../../model/address.ts";
import type { Pod } from "../../model/pod.ts";
import { type Config, translates } from "../../model/settings.ts";
import { peerResources, tunnelName } from "../../peer/vpp.ts";
import { dropPunted, podFilters, podResources, portName } from "../../pod/vpp.ts";
import { policed, policyResources, screened } from "../../policy/vpp.ts";
import { puntResources } from "../../punt/resources.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { steering, VppServices } from "../../service/vpp.ts";
import { FROM_GATES, loopTables } from "../../service/vpp-loop.ts";
import { probeFilter } from "../../tap/probe-filter.ts";
import { clusterRoutes, proxyRanges, tapResources } from "../../tap/resources.ts";
import { checksumBridge } from "../../uplink/checksum-bridge.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { Mirror } from "../../uplink/mirror.ts";
import { relayPortResources } from "../../uplink/relay-port.ts";
import { CNAT_PORTS } from "../../uplink/reserved-ports.ts";
import type { Selected } from "../../uplink/selection.ts";
import type { TakeoverRecord } from "../../uplink/takeover.ts";
import { path } from "../../vpp/paths.ts";
import { type PortModes, UNLIMITED_MTU } from "../../vpp/ports.ts";
import { GUARD_PROGRAM } from "../../vpp/reassembly/kinds.ts";
import { reassemblyResources } from "../../vpp/reassembly/resources.ts";
import { vppRoute } from "../../vpp/route-kinds.ts";
import { segmentation } from "../../vpp/segmentation.ts";
import { globalPrefixes, tapName, type UplinkView, wireName } from "../../vpp/uplink-view.ts";
import type { ResourceBuilder } from "../contract.ts";

export function viewUplinks(
  config: Config,
  host: Host,
  record: TakeoverRecord | undefined,
  selected: readonly Selected[],
): [UplinkView, ...UplinkView[]] {
  const views = config.uplinks.map((uplink, position): UplinkView => {
    // By index once taken: the operator may rename the tap.
    const taken = record?.uplinks[position]?.nic;
    const link = taken ? host.links.get(taken.index) : host.link(uplink.name);
    if (!link) throw new Error(`${uplink.name}: no such interface`);
    const { name, index } = link;
    const { driver = "af_packet" } = selected[position] ?? {};
    const mtu = Math.min(link.mtu, driverNamed[driver].maxMtu ?? link.mtu);
    const { mac } = taken ?? link;
    const ipv6 = readSysctl(`ipv6/conf/${name}/disable_ipv6`) === "0";
    const addresses = host.addressesOf(index).map(({ prefix }) => prefix);
    return {
      position,
      name,
      index,
      mac,
      mtu,
      driver,
      ipv6,
      addresses,
      wire: wireName(uplink.name),
      tap: tapName(position),
    };
  });
  return views as [UplinkView, ...UplinkView[]];
}

function driverResources(config: Config, uplink: UplinkView): Resource[] {
  const { position, driver } = uplink;
  const { binds, maxMtu = UNLIMITED_MTU } = driverNamed[driver];
  if (binds) return relayPortResources(uplink);
  const raw = driver === "af_packet" && config.tunnels.length === 0 && config.uplinks[position]?.offloads !== false;
  return [checksumBridge({ position, finishing: !raw, mtu: maxMtu })];
}

export function designVpp(
  config: Config,
  host: Host,
  uplinks: [UplinkView, ...UplinkView[]],
  ports: PortModes,
): ResourceBuilder {
  const [main] = uplinks;
  const mirror = new Mirror(host, uplinks);
  const mtu = Math.min(...uplinks.map((uplink) => uplink.mtu));
  const podMtu = mtu - config.overhead;
  // Without these, a packet for an address that nothing holds would follow the default route out of the node.
  const unassigned = [...config.self.podCidrs, ...config.serviceCidrs];
  const policing = config.policy.length > 0;
  const police = (link: string): Resource[] => (policing ? [policed({ link })] : []);
  const offloaded = config.tunnels.length === 0 && uplinks.every(({ driver }) => driver === "af_packet");
  const segment = (link: string, pod?: Pod): Resource[] =>
    (pod ? ports.pods : ports.host) === "veth" ? [segmentation({ pod, link, offloaded })] : [];
  const own = host.localPrefixes();
  const local = [...new Set([...config.self.podCidrs, ...own])];
  const addresses = uplinks.flatMap((uplink) => globalPrefixes(uplink).map(addressOf));
  const services = translates(config) ? new VppServices(config, addresses, own) : undefined;
  return {
    podMtu,
    addresses,
    frontend: (frontend) => services?.frontend(frontend) ?? [],
    node: (exposed) => [
      ...loopTables(),
      ...(services ? [...services.node(uplinks, podMtu, exposed), CNAT_PORTS] : []),
      ...reassemblyResources(uplinks, [FROM_GATES]),
      ...mirror.uplinks(),
      ...uplinks.flatMap((uplink) => driverResources(config, uplink)),
      ...(policing ? policyResources(config, own, local) : []),
      ...uplinks.flatMap(({ tap, name }) => [...police(tap), ...segment(name)]),
      ...uplinks.flatMap((uplink) => tapResources(uplink, host, ports.host)),
      ...proxyRanges(uplinks),
      ...puntResources(config, uplinks, {
        forged: policing ? local : [],
        claimed: (family) => services?.fromWire(family, exposed) ?? [],
      }),
      ...unassigned.map((prefix) => vppRoute({ table: 0, prefix, paths: [path({ type: "drop" })] })),
      ...clusterRoutes(config, main, host, mtu),
    ],
    extras: () => [...uplinks.map(({ name }) => probeFilter({ link: name })), GUARD_PROGRAM],
    peer: (tunnel) => [
      ...peerResources(config, tunnel, main.wire, podMtu),
      ...(policing && !services ? [screened({ link: tunnelName(tunnel.peer.name) })] : []),
      ...(services ? steering(tunnelName(tunnel.peer.name), "peer") : []),
    ],
    pod: (pod) => [
      ...podResources(pod, podMtu, main.wire, ports.pods),
      ...police(portName(pod)),
      ...(services ? [...steering(portName(pod), "pod"), dropPunted(pod)] : podFilters(pod, addresses)),
      ...segment(pod.ifName, pod),
    ],
    mirror: (prefix) => mirror.routes(prefix),
  };
}
