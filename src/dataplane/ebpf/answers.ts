/** The programs send held DNS answers to a tun of the agent's, which puts them on the pod's veth. */

import { closeSync } from "node:fs";
import { Maps } from "../../ebpf/maps.ts";
import type { Pins } from "../../ebpf/pins.ts";
import { openRing, type Ring } from "../../ebpf/ring.ts";
import type { AnswerGate, TakeAnswer } from "../../flow/answers.ts";
import { secondsSinceBoot } from "../../flow/records.ts";
import { ignoring } from "../../linux/libc.ts";
import { Namespace } from "../../linux/namespace.ts";
import { u32 } from "../../linux/netlink/attributes.ts";
import { changeLink, findLink, IFF, requireLink } from "../../linux/netlink/link.ts";
import { openPacketSocket, sendFrame } from "../../linux/packets/packet-sockets.ts";
import { openTun } from "../../linux/packets/tun.ts";
import { inPod } from "../../linux/pod/link.ts";
import { macToBytes } from "../../model/address.ts";
import type { Pod } from "../../model/pod.ts";
import { POD_MAC } from "../../model/pod.ts";
import { vethName } from "../../pod/ebpf-veth.ts";
import { cutUp } from "../../policy/names/fragments.ts";

const TUN = "twdns";
const LEASE_SECONDS = 2;
const LEAST_MTU = 576;
/** A frame from this MAC has been through the core. */
const HEADER_MACS = Buffer.concat([macToBytes(POD_MAC), macToBytes("02:ca:11:c0:eb:01")]);
const ETHERTYPES = { 4: Buffer.of(0x08, 0x00), 6: Buffer.of(0x86, 0xdd) };

const mtuIn = (pod: Pod): number | undefined => inPod(pod, ({ netlink }) => findLink(netlink, pod.ifName)?.mtu);

export function holdAnswers(maps: Maps, pins: Pins | undefined, take: TakeAnswer): AnswerGate {
  const { netlink } = Namespace.own;
  const links = new WeakMap<Pod, number>();
  const closers: (() => void)[] = [];
  const close = (): void => {
    for (const each of closers) each();
  };
  let socket: number;
  let missed: Ring;
  try {
    closers.push(openTun(TUN, take));
    const link = requireLink(netlink, TUN);
    changeLink(netlink, link, { set: IFF.UP });
    maps.get("answer_tun").write(u32(0), u32(link.index));
    missed = openRing(pins, "missed_answers");
    closers.push(() => missed.close());
    socket = openPacketSocket(0);
    closers.push(() => closeSync(socket));
  } catch (error) {
    close();
    throw error;
  }
  return {
    release(packet, pod) {
      const ethernet = [HEADER_MACS, ETHERTYPES[packet.readUInt8() >> 4 === 4 ? 4 : 6]];
      // The pod may have gone, or be full. It asks again if it can.
      ignoring(["ENODEV", "ENXIO", "ENETDOWN", "ENOBUFS", "EAGAIN", "EMSGSIZE"], () => {
        const link = links.get(pod) ?? requireLink(netlink, vethName(pod)).index;
        links.set(pod, link);
        // The host's end of the veth has the largest MTU. Asking the pod's end takes a while.
        const mtu = (packet.length > LEAST_MTU && mtuIn(pod)) || LEAST_MTU;
        for (const piece of cutUp(packet, mtu)) sendFrame(socket, link, Buffer.concat([...ethernet, piece]));
      });
    },
    renew: () => maps.get("answer_lease").write(u32(0), u32(secondsSinceBoot() + LEASE_SECONDS)),
    missed: async () => missed.empty().samples,
    close,
  };
}
