/** The af_packet driver: the NIC keeps its kernel driver, and VPP reads it through a packet socket. */
import { changeLink, IFF, requireLink } from "../linux/link.ts";
import type { Namespace } from "../linux/namespace.ts";
import { createAfPacket, deleteAfPacket } from "../vpp/af-packet.ts";
import type { Vpp } from "../vpp/session.ts";
import { parkedNic } from "./parking.ts";

const FRAMES = 512;

export async function attachAfPacket(vpp: Vpp, parking: Namespace, position: number, mac: string): Promise<number> {
  const nic = requireLink(parking.netlink, parkedNic(position));
  // VPP and the host join groups that the NIC's driver never hears of.
  changeLink(parking.netlink, nic, { set: IFF.UP | IFF.ALLMULTI });
  return createAfPacket(vpp, { link: nic.name, mac, frames: FRAMES });
}

export const detachAfPacket = (vpp: Vpp, position: number): Promise<void> => deleteAfPacket(vpp, parkedNic(position));
