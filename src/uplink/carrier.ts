/** The NIC's carrier, shown on the tap, so that the host's daemons see a pulled cable as they did before. */
import { changeLink, findLink, IFF, isUp, type Link, parseLink, RTM_NEWLINK } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { Netlink } from "../linux/netlink.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { tapName } from "../vpp/uplink-view.ts";
import { parkedNic } from "./parking.ts";
import type { Takeover } from "./takeover.ts";

const LINK_EVENTS = 1;

export const carrier = defineKind<{ position: number; name: string; shown: boolean }>(
  "host-carrier",
  ({ name }) => name,
);

const hasCarrier = (link: Link | undefined): boolean => ((link?.flags ?? 0) & IFF.LOWER_UP) !== 0;

export function carriers(takeover: Takeover, parking: Namespace): Handler {
  const onWire = (position: number): boolean => hasCarrier(findLink(parking.netlink, parkedNic(position)));
  const put = ({ position }: { position: number }): void => {
    const tap = takeover.standing(position, parking);
    // A veth has carrier while its other end is up.
    const other = findLink(parking.netlink, tapName(position));
    if (other) changeLink(parking.netlink, other, onWire(position) ? { set: IFF.UP } : { clear: IFF.UP });
    else if (tap) changeLink(Namespace.own.netlink, tap, { carrier: onWire(position) });
  };
  return handle(carrier, {
    list: (wanted) =>
      [...wanted].map((spec) => {
        const tap = takeover.standing(spec.position, parking);
        return { ...spec, shown: !tap || !isUp(tap) || hasCarrier(tap) === onWire(spec.position) };
      }),
    create: put,
    update: put,
    remove: () => {},
    witness: ({ name }) => `ip link show ${name}`,
  });
}

/** Calls `changed` when a parked NIC may have changed. Returns what stops watching. */
export function watchNics(parking: Namespace, changed: () => void): () => void {
  const events = parking.run(() => new Netlink());
  events.subscribe(
    LINK_EVENTS,
    ({ type, body }) => type === RTM_NEWLINK && /^uplink\d$/.test(parseLink(body).name) && changed(),
    changed,
  );
  return () => events.close();
}
