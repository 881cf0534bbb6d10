/**
 * The host's routes that use no uplink. VPP hands what they cover to Linux, which must also be the one to masquerade it:
 * it alone knows the right address for that NIC, and it would drop a packet that came with one of its own.
 */
import type { Host } from "../../linux/host.ts";
import { ROUTE_TYPE, type Route } from "../../linux/netlink/route.ts";
import { addressOf, bitsOf, familyOf, isLinkLocal6, lengthOf, networkOf } from "../../model/address.ts";
import { forEachInSlices, mapInSlices } from "../../model/slices.ts";

export const usesUplink = ({ type, unsupported, hops }: Route, isUplink: (link: number) => boolean): boolean =>
  type === ROUTE_TYPE.UNICAST && !unsupported && hops.some(({ link }) => isUplink(link));

/** Whether the route leads straight onto an uplink's link. VPP has link-local prefixes of its own. */
export const isOnUplink = (route: Route, isUplink: (link: number) => boolean): boolean =>
  usesUplink(route, isUplink) && route.hops.some(({ gateway }) => !gateway) && !isLinkLocal6(route.prefix);

/** A set of prefixes that can say which of them lie around another, at a cost that follows the number of their lengths. */
class Prefixes {
  readonly #all = new Set<string>();
  readonly #lengths = { 4: new Set<number>(), 6: new Set<number>() };

  get isEmpty(): boolean {
    return this.#all.size === 0;
  }

  /** Says whether that changed anything. */
  set(prefix: string, present: boolean): boolean {
    if (present === this.#all.has(prefix)) return false;
    if (present) this.#lengths[familyOf(prefix)].add(lengthOf(prefix));
    return Boolean(present ? this.#all.add(prefix) : this.#all.delete(prefix));
  }

  surround(prefix: string): boolean {
    for (const length of this.#lengths[familyOf(prefix)])
      if (length < lengthOf(prefix) && this.#all.has(networkOf(`${addressOf(prefix)}/${length}`))) return true;
    return false;
  }
}

export class OtherExits {
  readonly #prefixes = new Prefixes();

  /** Whether the prefix lies within a wider one that leaves by another NIC. */
  surround(prefix: string): boolean {
    return this.#prefixes.surround(prefix);
  }

  /** Takes note of the prefixes whose routes have changed. Returns the others for which `surround` may now differ. */
  async update(host: Host, changed: Iterable<string>, isUplink: (link: number) => boolean): Promise<string[]> {
    const flipped = new Prefixes();
    await forEachInSlices(changed, (prefix) => {
      // Nothing lies within a single address, and link-local prefixes are not mirrored.
      if (lengthOf(prefix) === bitsOf(familyOf(prefix)) || prefix.startsWith("fe80:")) return;
      const isOther = host.routes.get(prefix)?.every((route) => !usesUplink(route, isUplink)) ?? false;
      if (this.#prefixes.set(prefix, isOther)) flipped.set(prefix, true);
    });
    return mapInSlices(flipped.isEmpty ? [] : host.routes.keys(), (prefix) =>
      flipped.surround(prefix) ? prefix : undefined,
    );
  }
}
