/** The uplinks of one running VPP: how they stand in the host, and the proof that VPP can use them. */

import { Host } from "../../linux/host.ts";
import { isLacp } from "../../linux/netlink/bond.ts";
import { requireLink } from "../../linux/netlink/link.ts";
import type { Neighbour } from "../../linux/netlink/neighbour.ts";
import { isPermanent } from "../../linux/netlink/neighbour.ts";
import { readSysctl } from "../../linux/sysctl.ts";
import { addressOf, defaultPrefix, FAMILIES, hostPrefix } from "../../model/address.ts";
import type { ClusterNode } from "../../model/cluster.ts";
import type { NodeView } from "../../model/node.ts";
import { StepFailed } from "../../reconcile/outcome.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import type { Lower, Selected } from "../../uplink/drivers/startup-settings.ts";
import { lowerPosition } from "../../uplink/takeover/lower.ts";
import { parkedNic } from "../../uplink/takeover/parking.ts";
import type { TakeoverRecord, UplinkPlan } from "../../uplink/takeover/record.ts";
import { takenLinks } from "../../uplink/takeover/record.ts";
import { Carriers } from "../../uplink/wire/carrier.ts";
import { announceFailovers } from "../../uplink/wire/failover.ts";
import { relayFrames } from "../../uplink/wire/frame-relay.ts";
import { answeringGateways, expectGateways, SilentGateway } from "../../uplink/wire/gateway-probe.ts";
import { GroupFilters } from "../../uplink/wire/group-filters.ts";
import { relayInlet } from "../../uplink/wire/relay-port.ts";
import { neighbourRequest } from "../../vpp/route-kinds.ts";
import type { LowerView, UplinkView } from "../../vpp/uplink-view.ts";
import { tapName, wireName } from "../../vpp/uplink-view.ts";
import { ignoringRefusal } from "../../vpp/wire.ts";
import type { DriverChoice } from "../errors.ts";
import { DriverError } from "../errors.ts";
import { replaceableOf } from "./drivers.ts";
import type { VppParts } from "./parts.ts";

/** A bond has carrier before its partner has agreed to LACP, and a partner at the slow rate speaks every 30 s. */
const LACP_SECONDS = 35;

function viewLower(above: number, { index, vlan }: Lower, host: Host, record: TakeoverRecord | undefined): LowerView {
  const position = lowerPosition(above);
  const taken = takenLinks(record).get(position)?.nic;
  // The host lacks it from its parking until its tap stands.
  const link = host.links.get(index) ?? taken;
  if (!link) throw new Error(`the link below VLAN ${vlan} has gone`);
  return { position, name: link.name, index, mac: (taken ?? link).mac, mtu: link.mtu, tap: tapName(position), vlan };
}

/** A node's address that is on the host's loopback counts as one of the first uplink's, since its packets come by that. */
export function viewUplinks(
  { settings, self }: Pick<NodeView, "settings" | "self">,
  host: Host,
  record: TakeoverRecord | undefined,
  selected: readonly Selected[],
): [UplinkView, ...UplinkView[]] {
  const views = settings.uplinks.map((uplink, position): UplinkView => {
    // By index once taken: the operator may rename the tap.
    const taken = record?.uplinks[position]?.nic;
    const link = taken ? host.links.get(taken.index) : host.link(uplink.name);
    if (!link) throw new Error(`${uplink.name}: no such interface`);
    const { name, index } = link;
    const { driver = "af_packet", ...stack } = selected[position] ?? {};
    const bound: Omit<Selected, "driver"> = driverNamed[driver].binds ? stack : {};
    const lower = bound.lower && viewLower(position, bound.lower, host, record);
    const port = wireName(bound.lower?.name ?? uplink.name);
    const mtu = Math.min(link.mtu, driverNamed[driver].maxMtu ?? link.mtu);
    const { mac } = taken ?? link;
    const ipv6 = readSysctl(`ipv6/conf/${name}/disable_ipv6`) === "0";
    const own = host.addressesOf(index).map(({ prefix }) => prefix);
    const floating = host.floating(position === 0 ? self.addresses : []);
    const addresses = [...own, ...floating.filter((each) => !own.map(addressOf).includes(each)).map(hostPrefix)];
    return {
      position,
      name,
      index,
      mac,
      mtu,
      driver,
      ipv6,
      addresses,
      wire: lower ? `${port}.${lower.vlan}` : port,
      tap: tapName(position),
      port,
      isBond: (bound.lower ?? bound).members !== undefined,
      lower,
    };
  });
  return views as [UplinkView, ...UplinkView[]];
}

export class Uplinks {
  readonly replaceableDrivers: readonly DriverChoice[];
  readonly carriers: Carriers;
  /** These two are as they were last observed. */
  views: readonly UplinkView[] = [];
  self: ClusterNode | undefined;
  readonly #parts: VppParts;
  readonly #plans: UplinkPlan[] = [];
  readonly #watchers: (() => void)[] = [];
  readonly #filters = new Map<string, GroupFilters>();
  /** What Linux had learned on each NIC. VPP drops the packet that makes it ask, so it is told beforehand. */
  #learned: Neighbour[] = [];

  constructor(parts: VppParts) {
    this.#parts = parts;
    this.replaceableDrivers = replaceableOf(parts.settings, parts.selected);
    this.carriers = new Carriers(parts.vpp, parts.local.takeover, parts.parking);
  }

  get hasInterimDriver(): boolean {
    return this.views.some(({ position }) => this.#isInterim(position));
  }

  get filterWarnings(): string[] {
    return [...this.#filters].flatMap(([name, { refused }]) =>
      refused.size > 0
        ? `${name}: the NIC has no filter left for the multicast groups ${[...refused].join(", ")}. Make the virtual function trusted.`
        : [],
    );
  }

  observe(node: NodeView): [UplinkView, ...UplinkView[]] {
    const { local, selected } = this.#parts;
    const views = viewUplinks(node, local.host, local.takeover.record, selected);
    this.self = node.self;
    this.views = views;
    return views;
  }

  /** Notes what the host can reach while it still has its NICs. */
  async planTakeover(node: NodeView): Promise<void> {
    const { local, settings, selected } = this.#parts;
    const { host, takeover } = local;
    for (const uplink of takeover.record ? [] : this.observe(node)) {
      const { position } = uplink;
      this.#plans.push({
        ...(selected[position] as Selected),
        settings: settings.uplinks[position] as UplinkPlan["settings"],
        unproven: await answeringGateways(uplink, host),
      });
    }
    // The gateways are left for VPP to find: that is the proof that it can.
    const defaults = FAMILIES.flatMap((family) => host.routes.get(defaultPrefix(family)) ?? []);
    const gateways = new Set(defaults.flatMap(({ hops }) => hops.map(({ gateway }) => gateway)));
    this.#learned = [...host.neighbours.values()].filter((each) => !isPermanent(each) && !gateways.has(each.address));
  }

  planOf(position: number): UplinkPlan {
    return this.#plans[position] as UplinkPlan;
  }

  /** Tells VPP of the neighbours that Linux had learned on an uplink. */
  async teachNeighbours(position: number): Promise<void> {
    const { vpp } = this.#parts;
    const { index, wire } = this.views[position] ?? {};
    const requests = this.#learned
      .filter(({ link }) => link === index)
      .map(({ address, mac = "" }) => neighbourRequest(vpp, { link: wire ?? "", address, mac }, 0));
    // VPP refuses to change a static neighbour into a learned one, with the code of a bad interface.
    const refusals = ["INVALID_SW_IF_INDEX", "LIMIT_EXCEEDED"];
    await Promise.all(
      requests.map((neighbor) => ignoringRefusal(refusals, vpp.api.ip_neighbor_add_del({ is_add: true, neighbor }))),
    );
  }

  /** Starts the frame relays, and waits until the gateways that answered Linux have answered VPP. */
  async prove(signal: AbortSignal): Promise<void> {
    for (const uplink of this.views) await this.#proveOne(uplink, signal);
  }

  /** A step on an uplink's own interface in VPP fails by its driver's fault. Any other would fail with every driver. */
  blameDriver(error: unknown): never {
    const uplink =
      error instanceof StepFailed &&
      this.views.find(({ wire, port }) => wire === error.failure.key || port === error.failure.key);
    if (!uplink) throw error;
    // A driver answers with a bare number, and gives its reason only to the log.
    const { lastWords } = this.#parts.local.vppProcess;
    throw this.#driverError(uplink.position, `${error.message}${lastWords && `. VPP's log ends: ${lastWords}`}`, error);
  }

  close(): void {
    for (const stop of this.#watchers.splice(0)) stop();
  }

  async #proveOne(uplink: UplinkView, signal: AbortSignal): Promise<void> {
    const { vpp, local, parking, settings } = this.#parts;
    const { position, index, driver } = uplink;
    signal.throwIfAborted();
    const exit = requireLink(parking.netlink, (driverNamed[driver].binds ? relayInlet : parkedNic)(position));
    this.#watchers.push(relayFrames(index, parking, exit.index, uplink.lower?.vlan));
    if (exit.kind === "bond") this.#watchers.push(announceFailovers(parking, exit));
    if (driverNamed[driver].filtersGroups) {
      const filters = new GroupFilters(vpp, uplink);
      this.#filters.set(uplink.name, filters);
      this.#watchers.push(() => filters.close());
      await filters.follow();
    }
    const gateways = local.takeover.record?.uplinks[position]?.unproven ?? [];
    if (gateways.length === 0) return;
    const bond = local.takeover.taken(uplink.lower?.position ?? position)?.stack?.bond;
    const seconds = settings.vpp.gatewaySeconds + (bond && isLacp(bond) ? LACP_SECONDS : 0);
    const probe = { uplink, gateways, timeoutMs: seconds * 1000 };
    await expectGateways(vpp, this.carriers, probe, signal).catch((error: unknown) => {
      throw error instanceof SilentGateway ? this.#driverError(position, error.message, error) : error;
    });
    if (!this.#isInterim(position)) local.takeover.amend(position, { unproven: [] });
  }

  #driverError(position: number, message: string, cause: Error): DriverError {
    const replaceable = this.replaceableDrivers.find((choice) => choice.position === position);
    return new DriverError(message, replaceable, { cause });
  }

  /** Whether af_packet serves an uplink only until VPP has been started again. */
  #isInterim(position: number): boolean {
    const taken = this.#parts.local.takeover.record?.uplinks[position];
    return taken !== undefined && taken.settings.driver !== "auto" && taken.settings.driver !== taken.driver;
  }
}
