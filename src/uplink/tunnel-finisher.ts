/**
 * A node that routes directly keeps large segments on its checksum bridge, yet a peer in another mode still sends it
 * VXLAN. So those frames alone take a turn through an ifb device without offloads, where Linux finishes them.
 */
import { setTxOffload } from "../linux/ethtool.ts";
import { changeLink, createLink, deleteLink, findLink, IFF, MAX_MTU } from "../linux/link.ts";
import type { Namespace } from "../linux/namespace.ts";
import { redirect, redirects, type WordTest } from "../linux/shaping.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { finishName } from "./checksum-bridge.ts";

interface Finisher {
  readonly position: number;
  readonly port: number;
}

export const tunnelFinisher = defineKind<Finisher>("tunnel-finisher", ({ position }) => String(position));

const ifbName = (position: number): string => `tunnels${position}`;
/** The config allows no more. */
const POSITIONS = [0, 1, 2, 3, 4, 5, 6, 7];
/** With segmentation off, one large segment becomes dozens of packets in this queue. */
const QUEUE_LENGTH = 4096;

// biome-ignore format: the version, the protocol and the port, in IPv4 and in IPv6
const udpTo = (port: number): WordTest[][] => [
  [[0, 0xff000000, 0x45000000], [8, 0x00ff0000, PROTOCOLS.udp << 16], [20, 0xffff, port]],
  [[0, 0xf0000000, 0x60000000], [4, 0x0000ff00, PROTOCOLS.udp << 8], [40, 0xffff, port]],
];

export function tunnelFinishers(parking: Namespace): Handler {
  const { netlink } = parking;
  const put = ({ position, port }: Finisher): void => {
    const finish = findLink(netlink, finishName(position));
    if (!finish) return;
    const ifb = findLink(netlink, ifbName(position)) ?? createLink(netlink, "ifb", { name: ifbName(position) });
    parking.run(() => setTxOffload(ifb.name, false));
    changeLink(netlink, ifb, { mtu: MAX_MTU, txQueueLength: QUEUE_LENGTH, set: IFF.UP });
    redirect(netlink, finish.index, "egress", ifb.index, udpTo(port));
    changeLink(netlink, ifb, { alias: String(port) });
  };
  const read = (position: number): Finisher[] => {
    const [finish, ifb] = [finishName, ifbName].map((name) => findLink(netlink, name(position)));
    return finish && ifb && redirects(netlink, finish.index, "egress", ifb.index)
      ? [{ position, port: Number(ifb.alias) }]
      : [];
  };
  return handle(tunnelFinisher, {
    // A NIC that has no checksum bridge needs nothing.
    list: (wanted) => [
      ...POSITIONS.flatMap(read),
      ...[...wanted].filter(({ position }) => !findLink(netlink, finishName(position))),
    ],
    create: put,
    update: put,
    remove({ position }) {
      const finish = findLink(netlink, finishName(position));
      if (!finish) return;
      redirect(netlink, finish.index, "egress", 0, []);
      deleteLink(netlink, ifbName(position));
    },
    showCommand: ({ position }) => `nsenter --net=RUNDIR/netns tc filter show dev ${finishName(position)} egress`,
  });
}
