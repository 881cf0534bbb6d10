/** The eBPF dataplane: loading, inspecting, trying out and releasing it. */
import { DIRECTIONS, detachPinned, Hooks } from "../../ebpf/hook-kind.ts";
import { HostRecord } from "../../ebpf/host-record.ts";
import { Maps } from "../../ebpf/map-kind.ts";
import { type Loaded, loadDatapath } from "../../ebpf/object.ts";
import { Pins, programPin } from "../../ebpf/pins.ts";
import { forwardDroppers } from "../../linux/firewall.ts";
import type { Host } from "../../linux/host.ts";
import { linuxNeighbours, linuxRoutes } from "../../linux/kinds.ts";
import { deleteLink, listLinks } from "../../linux/link.ts";
import { Namespace } from "../../linux/namespace.ts";
import { podLinks } from "../../linux/pod-link.ts";
import { deleteRoute, listRoutes, PROTOCOL } from "../../linux/route.ts";
import { deleteFilter, filterProgram } from "../../linux/tc.ts";
import type { RunPaths } from "../../model/paths.ts";
import type { Sample } from "../../model/sample.ts";
import { type Config, Problems } from "../../model/settings.ts";
import {
  isOurTunnel,
  LEGACY_TUNNEL,
  TUNNEL,
  vxlanAddresses,
  vxlanDevices,
  vxlanLinks,
  vxlanPortOf,
} from "../../peer/ebpf-device.ts";
import { isPodVeth, podVeths, podVethsUp } from "../../pod/ebpf-veth.ts";
import type { Handler } from "../../reconcile/kind.ts";
import { masqueradeRules, removeMasquerade } from "../../service/ebpf-masquerade.ts";
import type { Dataplane, DataplaneStatus, ResourceBuilder } from "../contract.ts";
import { EbpfDesign } from "./resources.ts";

interface Datapath {
  readonly pins: Pins | undefined;
  readonly dropReasons: readonly string[];
  readonly withoutFragments: string | undefined;
}

export const firewallWarnings = (): string[] =>
  forwardDroppers().map(
    (chain) =>
      `${chain} drops forwarded traffic, as Docker's does. New flows out of the cluster and oversized packets go through it. Accept traffic from and to the pod ranges there.`,
  );

class EbpfNode implements Dataplane {
  readonly name = "ebpf";
  readonly handlers: Handler[];
  readonly #datapath: Datapath;
  readonly #record: HostRecord;
  readonly #maps: Maps;
  readonly #hooks: Hooks;
  readonly #pinned: string[];
  readonly #firewall = firewallWarnings();
  #design: EbpfDesign | undefined;

  constructor(datapath: Datapath, record: HostRecord) {
    this.#datapath = datapath;
    this.#record = record;
    this.#maps = new Maps(datapath.pins);
    this.#hooks = new Hooks(datapath.pins, record);
    this.#pinned = datapath.pins?.names().filter((name) => !name.startsWith("link_")) ?? [];
    this.handlers = [
      record.sysctls(),
      vxlanDevices(),
      podVeths(),
      ...this.#maps.handlers(),
      this.#hooks.handler(),
      masqueradeRules(),
      vxlanLinks(),
      vxlanAddresses(),
      podVethsUp(),
      linuxNeighbours(),
      linuxRoutes(),
      podLinks(),
    ];
  }

  design(config: Config, host: Host): ResourceBuilder {
    this.#design = new EbpfDesign(config, host, this.#record, this.#datapath.withoutFragments === undefined);
    return this.#design;
  }

  start(_config: Config, _host: Host, firstPass: () => Promise<void>): Promise<void> {
    return firstPass();
  }

  broken(thorough: boolean): string | undefined {
    const present = new Set(thorough ? this.#datapath.pins?.names() : this.#pinned);
    const missing = this.#pinned.find((name) => !present.has(name));
    return missing && `the pin ${missing} has been removed`;
  }

  status(): DataplaneStatus {
    const { dropReasons, withoutFragments } = this.#datapath;
    const degraded = withoutFragments
      ? [`the fragment program is not loaded, so only first fragments are judged: ${withoutFragments}`]
      : [];
    return {
      uplinks: this.#design?.uplinks.map(({ name, mac, mtu }) => ({ name, driver: "kernel", mac, mtu })) ?? [],
      ebpf: { attachment: this.#hooks.mechanism, fragments: withoutFragments === undefined },
      drops: this.#maps.drops(dropReasons),
      warnings: [...degraded, ...this.#firewall],
    };
  }

  samples(): Promise<Sample[]> {
    const help = "Packets that the eBPF datapath dropped";
    const drops = Object.entries(this.#maps.drops(this.#datapath.dropReasons));
    const counted = drops.map(([reason, value]) => ({ name: "bpf_drops_total", help, labels: { reason }, value }));
    return Promise.resolve([...counted, ...this.#maps.fill()]);
  }

  close(): void {
    this.#maps.close();
  }
}

/** Devices of someone else's that the tunnel cannot live beside. */
export function ebpfProblems({ overlay }: Config, host: Host): string[] {
  const others = [...host.links.values()].filter(
    ({ kind, name }) => kind === "vxlan" && name !== TUNNEL && name !== LEGACY_TUNNEL,
  );
  return others
    .filter((link) => vxlanPortOf(link) === overlay.port)
    .map(
      ({ name }) =>
        `the VXLAN device ${name} is in the way: it uses UDP port ${overlay.port}. Remove it, or set overlay.port.`,
    );
}

function load(config: Config, pins: Pins | undefined): Loaded {
  try {
    return loadDatapath(config, pins);
  } catch (error) {
    throw new Problems([(error as Error).message]);
  }
}

/** What keeps the programs from loading. They are attached nowhere, and gone afterwards. */
export function tryEbpf(config: Config): readonly string[] {
  try {
    load(config, undefined).object.close();
    return [];
  } catch (error) {
    return (error as Problems).problems;
  }
}

/** Loads and pins new programs. Those already attached go on until the first pass swaps them. */
export function openEbpf(config: Config, paths: RunPaths, reason: string): Dataplane {
  const record = new HostRecord(paths);
  const { object, withoutFragments } = load(config, Pins.find(paths));
  try {
    record.begin(reason);
    const pins = Pins.ensure(paths);
    object.pin(pins);
    return new EbpfNode({ pins, dropReasons: object.dropReasons, withoutFragments }, record);
  } finally {
    object.close();
  }
}

export function inspectEbpf(config: Config, paths: RunPaths): Dataplane {
  const pins = Pins.find(paths);
  const fragments = pins ? pins.names().includes(programPin("fragment")) : config.fragments.enabled;
  return new EbpfNode(
    { pins, dropReasons: [], withoutFragments: fragments ? undefined : "not pinned" },
    new HostRecord(paths),
  );
}

/** Removes every link, pin, route and device, and restores the host's settings. Says whether any was installed. */
export function releaseEbpf(paths: RunPaths): boolean {
  const { netlink } = Namespace.own;
  const record = new HostRecord(paths);
  const pins = Pins.find(paths);
  if (record.reason === undefined && !pins) return false;
  // The devices first: without their programs they would let anything through.
  for (const link of listLinks(netlink)) if (isPodVeth(link) || isOurTunnel(link)) deleteLink(netlink, link.index);
  for (const name of pins?.names() ?? []) if (pins && name.startsWith("link_")) detachPinned(pins, name);
  for (const { index } of listLinks(netlink)) {
    for (const direction of DIRECTIONS)
      if (filterProgram(netlink, index, direction) !== undefined) deleteFilter(netlink, index, direction);
  }
  for (const route of listRoutes(netlink, PROTOCOL.OURS)) deleteRoute(netlink, route);
  removeMasquerade();
  Pins.remove(paths);
  record.restore();
  return true;
}
