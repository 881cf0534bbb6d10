import { changeLink, findLink, IFF, isUp, requireLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { PortModes } from "../vpp/ports.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { attachAfPacket, detachAfPacket } from "./af-packet.ts";
import { parkedNic } from "./parking.ts";
import type { Takeover } from "./takeover.ts";

export interface Nic {
  readonly position: number;
  readonly name: string;
  readonly index: number;
  /** The tap's. */
  readonly mtu: number;
  readonly up: boolean;
}

export const nic = defineKind<Nic>("parked-nic", ({ name }) => name);
export const vppUplink = defineKind<{ position: number; name: string }>("vpp-uplink", ({ name }) => name);
/** The tap in the NIC's place, configured as the NIC was. */
export const hostLink = defineKind<{ position: number; name: string; mac: string }>("host-link", ({ name }) => name);

export const UPLINK_TAG = `${TAG} uplink`;

/** Uplinks change only with a restart, which gives the old ones back first. */
const keep = (): void => {};

export function nics(takeover: Takeover, parking: Namespace, ports: PortModes): Handler {
  const follow = ({ position, mtu }: Nic): void =>
    changeLink(parking.netlink, requireLink(parking.netlink, parkedNic(position)), { mtu, set: IFF.UP });
  return handle(nic, {
    list: (wanted) =>
      [...wanted].flatMap((spec) => {
        const link = findLink(parking.netlink, parkedNic(spec.position));
        return link ? { ...spec, mtu: link.mtu, up: isUp(link) } : [];
      }),
    create(spec) {
      takeover.park(spec.position, spec.index, parking, ports);
      follow(spec);
    },
    update: follow,
    remove: keep,
    witness: ({ position }) => `nsenter --net=RUNDIR/netns ip link show ${parkedNic(position)}`,
    serial: true,
  });
}

export function vppUplinks(vpp: Vpp, parking: Namespace): Handler {
  return handle(vppUplink, {
    list: () =>
      [...vpp.interfaces]
        .filter(([, { tag }]) => tag.startsWith(UPLINK_TAG))
        .map(([name, { tag }]) => ({ position: Number(tag.slice(UPLINK_TAG.length)), name })),
    async create({ position, name }) {
      const { mac } = requireLink(parking.netlink, parkedNic(position));
      await vpp.adopt(await attachAfPacket(vpp, parking, position, mac), name, `${UPLINK_TAG} ${position}`);
    },
    async remove({ position, name }) {
      await detachAfPacket(vpp, position);
      vpp.forget(name);
    },
    witness: ({ name }) => `vppctl show hardware-interfaces ${name}`,
    serial: true,
    removeFirst: true,
  });
}

/** `before` runs when VPP is ready and the host is not yet connected. */
export function hostLinks(
  takeover: Takeover,
  parking: Namespace,
  before: (position: number) => Promise<void>,
): Handler {
  return handle(hostLink, {
    list: (wanted) =>
      [...wanted].flatMap((spec) => {
        const tap = takeover.standing(spec.position, parking);
        return tap ? { ...spec, mac: tap.mac } : [];
      }),
    // A udev rule or a network manager may give a virtual device a MAC of its own, which the network would not know.
    update: ({ name, mac }) => changeLink(Namespace.own.netlink, requireLink(Namespace.own.netlink, name), { mac }),
    async create({ position }) {
      await before(position);
      await takeover.standTap(position, parking);
    },
    remove: keep,
    witness: ({ name }) => `ip address show ${name}`,
    serial: true,
  });
}
