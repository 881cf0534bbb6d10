/** VPP's copy of the host's routes. */

import { isDeepStrictEqual } from "node:util";
import { Host } from "../../linux/host.ts";
import { retireStandIns } from "../../linux/nic/snapshot.ts";
import type { Family } from "../../model/address.ts";
import { addressOf, contains } from "../../model/address.ts";
import type { ClusterNode } from "../../model/cluster.ts";
import type { NodeView } from "../../model/node.ts";
import { merged } from "../../model/prefixes.ts";
import { forEachInSlices } from "../../model/slices.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { Masquerade } from "../../service/masquerade.ts";
import { OtherExits } from "../../uplink/mirror/other-exits.ts";
import { Mirror } from "../../uplink/mirror/routes.ts";
import { leadingPrefixes } from "../../uplink/takeover/leading-routes.ts";
import { takenLinks } from "../../uplink/takeover/record.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import { globalPrefixes } from "../../vpp/uplink-view.ts";
import type { HostMirror, WantRoute } from "../contract/mirror.ts";
import type { VppParts } from "./parts.ts";
import { Uplinks } from "./uplinks.ts";
/** How the host's routes are read, for one view of the node and its uplinks. */
export interface Routing {
  readonly mirror: Mirror;
  readonly masquerade: Masquerade;
  /** The pod ranges that only WireGuard may carry. */
  readonly fenced: readonly string[];
  /** All that the copy of a route depends on, besides that route. */
  readonly basis: unknown;
}

/** Returns the address that the cluster knows the node by, if one of these uplinks has it, or else their first. */
export function addressOn(uplinks: readonly UplinkView[], self: ClusterNode, family: Family): string | undefined {
  const held = uplinks.flatMap((uplink) => globalPrefixes(uplink, family).map(addressOf));
  return held.find((address) => self.addresses.includes(address)) ?? held[0];
}

export function routingOf(
  { settings, self, encryption }: NodeView,
  host: Host,
  uplinks: readonly [UplinkView, ...UplinkView[]],
): Routing {
  const mirror = new Mirror(host, uplinks);
  const masquerade = new Masquerade({
    host,
    uplinks: uplinks.map(({ index }) => index),
    exitFor: (prefix) => mirror.exitFor(prefix),
    nodeAddress: (family) => addressOn(uplinks, self, family),
  });
  const fenced = merged(encryption?.fenced ?? []);
  return { mirror, masquerade, fenced, basis: [settings, self, uplinks, masquerade.sources, fenced] };
}

export class RouteMirror implements HostMirror {
  /** The prefixes that the first pass began with, if it left others out. */
  leading: ReadonlySet<string> | undefined;
  readonly #parts: VppParts;
  readonly #uplinks: Uplinks;
  readonly #otherExits = new OtherExits();
  #routing: Routing | undefined;
  /** What the next update is to copy. */
  #due: "leading" | "all" | "changes" = "all";

  constructor(parts: VppParts, uplinks: Uplinks) {
    this.#parts = parts;
    this.#uplinks = uplinks;
  }

  beginWithLeadingRoutes(): void {
    this.#due = "leading";
  }

  follow(routing: Routing): void {
    if (this.#due === "changes" && !isDeepStrictEqual(routing.basis, this.#routing?.basis)) this.#due = "all";
    this.#routing = routing;
  }

  async update(changed: ReadonlySet<string>, peers: () => string[], want: WantRoute): Promise<void> {
    const { host } = this.#parts.local;
    const leading = this.#due === "leading" ? (this.leading = leadingPrefixes(host, peers())) : undefined;
    const prefixes = leading ?? (this.#due === "changes" ? changed : new Set([...changed, ...host.routes.keys()]));
    this.#due = leading ? "all" : "changes";
    const isUplink = (link: number): boolean => this.#uplinks.views.some(({ index }) => index === link);
    const others = await this.#otherExits.update(host, prefixes, isUplink);
    const copy = (prefix: string): void => want(prefix, this.#copyOf(prefix));
    await forEachInSlices(prefixes, copy);
    await forEachInSlices(leading ? [] : others, (prefix) => prefixes.has(prefix) || copy(prefix));
  }

  async finishFirstPass(): Promise<boolean> {
    await this.#parts.local.takeover.finishRoutes();
    return this.leading !== undefined;
  }

  hostChanged(): boolean {
    const { local, parking } = this.#parts;
    for (const { index } of this.#uplinks.views) retireStandIns(index);
    return [...takenLinks(local.takeover.record).keys()].every((position) =>
      local.takeover.remember(position, parking),
    );
  }

  #copyOf(prefix: string): Resource[] {
    const { mirror, masquerade, fenced } = this.#routing as Routing;
    // A routing daemon's more specific route would take a pod's packet past WireGuard.
    const isFenced = fenced.some((range) => contains(range, prefix));
    return [
      ...(isFenced ? [] : mirror.routes(prefix)),
      ...masquerade.routes(prefix, this.#otherExits.surround(prefix)),
    ];
  }
}
