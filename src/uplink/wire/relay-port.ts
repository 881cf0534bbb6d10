/** Where Linux no longer has the NIC, the frame relay sends by this port: a veth that VPP patches to the uplink. */

import type { Namespace } from "../../linux/namespace.ts";
import { changeLink, createVeth, findLink, IFF, requireLink } from "../../linux/netlink/link.ts";
import { defineKind, type Handler, handle, type Resource } from "../../reconcile/kind.ts";
import { createAfPacket } from "../../vpp/af-packet.ts";
import { vppLink } from "../../vpp/link-kinds.ts";
import { TAG, type Vpp } from "../../vpp/session.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";

const MAC = "02:ca:11:c0:fa:01";
const MTU = 9216;

const relayPort = defineKind<{ position: number; port: string }>("relay-port", ({ port }) => port);

/** Where frames are sent, and where VPP reads them. */
export const relayInlet = (position: number): string => `inject${position}`;
const portName = (position: number): string => `relay${position}`;

export const relayPortResources = ({ position, port }: UplinkView): Resource[] => [
  relayPort({ position, port }),
  vppLink({ name: portName(position), mtu: MTU, mac: MAC, up: true }),
];

export function relayPorts(vpp: Vpp, parking: Namespace): Handler {
  const { netlink } = parking;
  return handle(relayPort, {
    list: (wanted) => [...wanted].filter(({ position }) => vpp.interfaces.has(portName(position))),
    async create({ position, port }) {
      const [near, far] = [relayInlet(position), portName(position)];
      if (!findLink(netlink, near)) createVeth(netlink, { name: near, mtu: MTU }, { name: far, mtu: MTU });
      for (const name of [near, far]) changeLink(netlink, requireLink(netlink, name), { set: IFF.UP });
      const index = await createAfPacket(vpp, parking, { link: far, mac: MAC, frames: 32 });
      await vpp.api.l2_patch_add_del({ rx_sw_if_index: index, tx_sw_if_index: vpp.index(port) });
      await vpp.adopt(index, far, `${TAG} relay`);
    },
    remove: () => {},
    showCommand: () => "vppctl show l2patch",
  });
}
