/** The VPP dataplane: its kinds in order, around one running VPP. */

import { unmirroredRoutes } from "../../linux/dependents.ts";
import type { Host } from "../../linux/host.ts";
import { linuxNeighbours, linuxRoutes } from "../../linux/kinds.ts";
import { requireLink } from "../../linux/link.ts";
import type { Namespace } from "../../linux/namespace.ts";
import { isPermanent, type Neighbour } from "../../linux/neighbour.ts";
import { podLinks } from "../../linux/pod-link.ts";
import { retireStandIns } from "../../linux/snapshot.ts";
import { defaultPrefix, FAMILIES } from "../../model/address.ts";
import type { RunPaths } from "../../model/paths.ts";
import type { Sample } from "../../model/sample.ts";
import type { Config } from "../../model/settings.ts";
import { vppTunnels } from "../../peer/vpp.ts";
import { podPortNames, podPorts } from "../../pod/vpp.ts";
import { aclHandlers } from "../../policy/vpp.ts";
import { localStacks } from "../../punt/local-stack.ts";
import { multicastRoutes, SORTER } from "../../punt/multicast.ts";
import type { Handler } from "../../reconcile/kind.ts";
import { mssClamps } from "../../service/vpp-clamp-kind.ts";
import { sourceAddresses, steerings, translations } from "../../service/vpp-kinds.ts";
import { LOOP } from "../../service/vpp-loop.ts";
import { acceptedMacs, hostPorts, proxyArps } from "../../tap/kinds.ts";
import { probeFilters } from "../../tap/probe-filter.ts";
import { Carriers, watchNics } from "../../uplink/carrier.ts";
import { checksumBridges } from "../../uplink/checksum-bridge.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { relayFrames } from "../../uplink/frame-relay.ts";
import { answeringGateways, expectGateways } from "../../uplink/gateway-probe.ts";
import { hostLinks, nics, UPLINK_TAG, vppUplinks } from "../../uplink/kinds.ts";
import { parkedNic, parkedTap } from "../../uplink/parking.ts";
import { relayInlet, relayPorts } from "../../uplink/relay-port.ts";
import { portReservations } from "../../uplink/reserved-ports.ts";
import type { Selected } from "../../uplink/selection.ts";
import type { Takeover, UplinkPlan } from "../../uplink/takeover.ts";
import { vppFilters } from "../../vpp/classifier/filter-kind.ts";
import { readCounters } from "../../vpp/counters.ts";
import { features, linkHandlers } from "../../vpp/link-kinds.ts";
import { loopbacks } from "../../vpp/loopback-kind.ts";
import { type PortModes, Ports } from "../../vpp/ports.ts";
import { guardHandlers } from "../../vpp/reassembly/kinds.ts";
import { puntRedirects } from "../../vpp/redirect-kind.ts";
import { neighbourRequest, routeHandlers, tables } from "../../vpp/route-kinds.ts";
import { segmentations } from "../../vpp/segmentation.ts";
import type { Vpp } from "../../vpp/session.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import { unlessRefused } from "../../vpp/wire.ts";
import type { Dataplane, DataplaneStatus, ResourceBuilder } from "../contract.ts";
import { publishForCalico } from "./calico-files.ts";
import { designVpp, viewUplinks } from "./resources.ts";

export interface VppParts {
  readonly vpp: Vpp;
  readonly paths: RunPaths;
  readonly parking: Namespace;
  readonly takeover: Takeover;
  readonly mode: PortModes;
  /** The drivers that this VPP was started for. */
  readonly selected: readonly Selected[];
  readonly details: { readonly pid: number; readonly version: string };
  /** For `plan` and `verify`. */
  readonly inspecting: boolean;
  readonly signal: AbortSignal;
  readonly stale: () => void;
  readonly onClose: () => void;
}

export const VETH_WARNING =
  "/dev/vhost-net or /dev/net/tun cannot be opened, so veths stand in for the tap and the tuns. They are slower and use more memory. Load the vhost_net module.";

export class VppNode implements Dataplane {
  readonly name = "vpp";
  readonly handlers: Handler[];
  readonly #parts: VppParts;
  readonly #watchers: (() => void)[] = [];
  readonly #carriers: Carriers;
  readonly #intended: UplinkPlan[] = [];
  #uplinks: readonly UplinkView[] = [];
  /** What Linux had learned on each NIC. VPP drops the packet that makes it ask, so it is told beforehand. */
  #learned: Neighbour[] = [];

  constructor(parts: VppParts) {
    const { vpp, parking, takeover, mode } = parts;
    const wires = (): string[] =>
      [...vpp.interfaces].flatMap(([name, { tag }]) => (tag.startsWith(UPLINK_TAG) ? name : []));
    this.#parts = parts;
    this.#carriers = new Carriers(vpp, takeover, parking);
    this.handlers = [
      // What needs no NIC comes before it is taken. The host is cut off from `nics` until `hostLinks`.
      hostPorts(vpp, new Ports(vpp, parking, mode.host), (position) => ({
        parking,
        parkedName: parkedTap(position),
        mac: this.#uplinks[position]?.mac ?? "",
        standing: takeover.standing(position, parking),
      })),
      localStacks(vpp),
      proxyArps(vpp),
      tables(vpp),
      loopbacks(vpp),
      sourceAddresses(vpp),
      translations(vpp),
      podPorts(vpp, new Ports(vpp, parking, mode.pods)),
      ...guardHandlers(vpp, new Ports(vpp, parking, mode.pods), parking),
      vppTunnels(vpp),
      ...aclHandlers(vpp),
      nics(takeover, parking, mode, (position) => this.#intended[position] as UplinkPlan),
      checksumBridges(parking),
      vppUplinks(vpp, takeover, parking),
      relayPorts(vpp, parking),
      ...linkHandlers(vpp, wires),
      acceptedMacs(vpp, parts.inspecting),
      ...routeHandlers(vpp),
      puntRedirects(vpp),
      vppFilters(vpp, () => podPortNames(vpp)),
      multicastRoutes(vpp),
      features(vpp),
      mssClamps(vpp),
      steerings(vpp),
      portReservations(takeover, parking),
      hostLinks(takeover, parking, (position) => this.#teach(position)),
      this.#carriers.handler(),
      probeFilters(),
      segmentations(),
      linuxNeighbours(),
      linuxRoutes(),
      podLinks(),
    ];
  }

  design(config: Config, host: Host): ResourceBuilder {
    const uplinks = viewUplinks(config, host, this.#parts.takeover.record, this.#parts.selected);
    this.#uplinks = uplinks;
    return designVpp(config, host, uplinks, this.#parts.mode);
  }

  async start(config: Config, host: Host, firstPass: () => Promise<void>): Promise<void> {
    const { vpp, parking, takeover, selected, signal, stale } = this.#parts;
    for (const [position, settings] of takeover.record ? [] : config.uplinks.entries()) {
      const unproven = await answeringGateways(this.#uplinks[position] as UplinkView, host);
      this.#intended.push({ ...(selected[position] as Selected), settings, unproven });
    }
    // The gateways are left for VPP to find: that is the proof that it can.
    const defaults = FAMILIES.flatMap((family) => host.routes.get(defaultPrefix(family)) ?? []);
    const gateways = new Set(defaults.flatMap(({ hops }) => hops.map(({ gateway }) => gateway)));
    this.#learned = [...host.neighbours.values()].filter((each) => !isPermanent(each) && !gateways.has(each.address));
    signal.throwIfAborted();
    await firstPass();
    vpp.made.clear();
    const isWire = (index: number): boolean => this.#uplinks.some(({ wire }) => wire === vpp.name(index));
    this.#watchers.push(
      watchNics(parking, stale),
      vpp.api.sw_interface_event(({ sw_if_index }) => isWire(sw_if_index) && stale()),
    );
    await vpp.api.want_interface_events({ enable_disable: 1 });
    for (const uplink of this.#uplinks) {
      const { position, index, driver } = uplink;
      const exit = requireLink(parking.netlink, (driverNamed[driver].binds ? relayInlet : parkedNic)(position));
      this.#watchers.push(relayFrames(index, parking, exit.index));
      const gateways = takeover.record?.uplinks[position]?.unproven ?? [];
      if (gateways.length === 0) continue;
      await expectGateways(
        vpp,
        this.#carriers,
        { uplink, gateways, timeoutMs: config.vpp.gatewaySeconds * 1000 },
        signal,
      );
      if (!this.#isStaged(position)) takeover.amend(position, { unproven: [] });
    }
    if (config.calicoDir && !this.provisional) {
      const running = { vpp, pid: this.#parts.details.pid, uplinks: this.#uplinks, host };
      this.#watchers.push(publishForCalico(config.calicoDir, this.#parts.paths, running));
    }
  }

  get provisional(): boolean {
    return this.#uplinks.some(({ position }) => this.#isStaged(position));
  }

  broken(): string | undefined {
    const { takeover, parking, vpp } = this.#parts;
    // Too much in VPP hangs on these to be mended piece by piece.
    const remade = [SORTER, ...LOOP, ...this.#uplinks.flatMap(({ wire, tap }) => [wire, tap])].find((name) =>
      vpp.made.has(name),
    );
    if (remade) return `${remade} has been removed from VPP`;
    const lost = this.#uplinks.find(({ position }) => !takeover.standing(position, parking));
    return lost && `${lost.name}: the tap or the NIC has been removed`;
  }

  died(): string | undefined {
    return this.#parts.vpp.client.connected ? undefined : "VPP died";
  }

  hostChanged(): void {
    for (const { position, index } of this.#uplinks) {
      retireStandIns(index);
      this.#parts.takeover.remember(position, this.#parts.parking);
    }
  }

  status(): DataplaneStatus {
    const { mode, details, takeover } = this.#parts;
    const unmirrored = (takeover.record?.uplinks ?? []).flatMap(({ snapshot }) =>
      unmirroredRoutes(snapshot).map((what) => `${snapshot.link.name}: ${what}. It has no effect until release.`),
    );
    return {
      uplinks: this.#uplinks.map(({ name, driver, mac, mtu }) => ({ name, driver, mac, mtu })),
      vpp: { ...details, ports: mode.pods, hostPort: mode.host },
      drops: {},
      warnings: [...(mode.pods === "veth" ? [VETH_WARNING] : []), ...unmirrored],
    };
  }

  async samples(): Promise<Sample[]> {
    const start = performance.now();
    const { vpp, paths } = this.#parts;
    await vpp.api.control_ping();
    const value = (performance.now() - start) / 1000;
    const latency = {
      name: "vpp_api_latency_seconds",
      help: "How long VPP took to answer a ping for this scrape",
      labels: {},
      value,
    };
    return [latency, ...(await readCounters(paths, (index) => vpp.name(index)))];
  }

  close(): void {
    for (const stop of this.#watchers.splice(0)) stop();
    this.#parts.onClose();
  }

  /** Whether af_packet only stands in until VPP has been started again. */
  #isStaged(position: number): boolean {
    const taken = this.#parts.takeover.record?.uplinks[position];
    return taken !== undefined && taken.settings.driver !== "auto" && taken.settings.driver !== taken.driver;
  }

  async #teach(position: number): Promise<void> {
    const { vpp } = this.#parts;
    const { index, wire } = this.#uplinks[position] ?? {};
    const requests = this.#learned
      .filter(({ link }) => link === index)
      .map(({ address, mac = "" }) => neighbourRequest(vpp, { link: wire ?? "", address, mac }, 0));
    await Promise.all(
      requests.map((neighbor) => unlessRefused(vpp.api.ip_neighbor_add_del({ is_add: true, neighbor }))),
    );
  }
}
