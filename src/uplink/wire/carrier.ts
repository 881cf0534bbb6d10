/** The NIC's carrier, shown on the tap, so that the host's daemons see a pulled cable as they did before. */

import { IfStatusFlags } from "../../../vpp-api/generated/types.ts";
import { Namespace } from "../../linux/namespace.ts";
import { changeLink, findLink, IFF, isUp, type Link, parseLink, RTM_NEWLINK } from "../../linux/netlink/link.ts";
import { Netlink } from "../../linux/netlink/socket.ts";
import { defineKind, type Handler, handle } from "../../reconcile/kind.ts";
import type { Vpp } from "../../vpp/session.ts";
import { tapName, wireName } from "../../vpp/uplink-view.ts";
import { driverNamed } from "../drivers/index.ts";
import { uplinkPosition } from "../takeover/lower.ts";
import { parkedNic } from "../takeover/parking.ts";
import type { Takeover } from "../takeover/takeover.ts";

const LINK_EVENTS = 1;

export const carrier = defineKind<{ position: number; name: string; shown: boolean }>(
  "host-carrier",
  ({ name }) => name,
);

const hasCarrier = (link: Link | undefined): boolean => ((link?.flags ?? 0) & IFF.LOWER_UP) !== 0;

export class Carriers {
  readonly #vpp: Vpp;
  readonly #takeover: Takeover;
  readonly #parking: Namespace;

  constructor(vpp: Vpp, takeover: Takeover, parking: Namespace) {
    this.#vpp = vpp;
    this.#takeover = takeover;
    this.#parking = parking;
  }

  /** Gives the tap the wire's carrier, and returns that. */
  async show(position: number): Promise<boolean> {
    const { netlink } = this.#parking;
    const on = await this.#onWire(position);
    const tap = this.#takeover.standing(position, this.#parking);
    // A veth has carrier while its other end is up.
    const other = findLink(netlink, tapName(position));
    if (other) changeLink(netlink, other, on ? { set: IFF.UP } : { clear: IFF.UP });
    else if (tap) changeLink(Namespace.own.netlink, tap, { carrier: on });
    return on;
  }

  handler(): Handler {
    type Spec = Parameters<typeof carrier>[0];
    const read = async (spec: Spec): Promise<Spec> => {
      const tap = this.#takeover.standing(spec.position, this.#parking);
      return { ...spec, shown: !tap || !isUp(tap) || hasCarrier(tap) === (await this.#onWire(spec.position)) };
    };
    const put = ({ position }: Spec): Promise<boolean> => this.show(position);
    return handle(carrier, {
      list: (wanted) => Promise.all([...wanted].map(read)),
      create: put,
      update: put,
      remove: () => {},
      showCommand: ({ name }) => `ip link show ${name}`,
    });
  }

  async #onWire(position: number): Promise<boolean> {
    const { driver = "af_packet", settings, lower } = this.#takeover.taken(uplinkPosition(position)) ?? {};
    if (!driverNamed[driver].binds) return hasCarrier(findLink(this.#parking.netlink, parkedNic(position)));
    const { sw_if_index } = this.#vpp.interfaces.get(wireName((lower ?? settings)?.name ?? "")) ?? {};
    const [details] = sw_if_index === undefined ? [] : await this.#vpp.api.sw_interface_dump({ sw_if_index }).toArray();
    return ((details?.flags ?? 0) & IfStatusFlags.IF_STATUS_API_FLAG_LINK_UP) !== 0;
  }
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
