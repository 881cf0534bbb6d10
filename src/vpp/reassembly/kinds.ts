/** The port that leads to the fragment guard, and the guard's program on its Linux end. */
import { createHash } from "node:crypto";
import { closeSync, readFileSync } from "node:fs";
import { loadTcProgram } from "../../linux/bpf-program.ts";
import { changeLink, findLink, IFF, isUp, requireLink } from "../../linux/link.ts";
import type { Namespace } from "../../linux/namespace.ts";
import { filterName, putFilter } from "../../linux/tc.ts";
import { packaged } from "../../model/paths.ts";
import { defineKind, type Handler, handle } from "../../reconcile/kind.ts";
import type { Ports } from "../ports.ts";
import { TAG, type Vpp } from "../session.ts";
import { POD_RING } from "../startup.ts";

/** The port's name and MAC in VPP. guard.c has the MAC too. */
export const GUARD_LINK = "fragments0";
export const GUARD_MAC = "02:ca:11:c0:f9:01";

/** The port's other end, which is in VPP's network namespace. */
export const LINUX_END = { name: "guard0", mac: "02:ca:11:c0:f9:02" };
/** The largest that a tap allows. */
const LINUX_MTU = 65_521;
/** Past the ids of the pods' tuns and the host's taps. */
const TAP_ID = 8100;
const GUARD_TAG = `${TAG} fragment guard`;

export const guardPort = defineKind<{ name: string }>("fragment-port", ({ name }) => name);
const guardProgram = defineKind<{ link: string }>("fragment-guard", ({ link }) => link);

/**
 * A node works without it. But it loses the datagrams that VPP would have had to reassemble, and IPv6's "packet too big"
 * about translated flows.
 */
export const GUARD_PROGRAM = guardProgram({ link: LINUX_END.name });

export function guardHandlers(vpp: Vpp, ports: Ports, parking: Namespace): Handler[] {
  const { netlink } = parking;
  const port = handle(guardPort, {
    list: () => (vpp.interfaces.has(GUARD_LINK) ? [{ name: GUARD_LINK }] : []),
    create: ({ name }) =>
      ports.create({
        name,
        id: TAP_ID,
        tag: GUARD_TAG,
        layer: 2,
        vppMac: GUARD_MAC,
        ring: POD_RING,
        linux: { namespace: parking, ...LINUX_END },
      }),
    remove: ({ name }) => ports.remove(name),
    showCommand: ({ name }) => `vppctl show interface ${name}`,
  });
  const instructions = readFileSync(packaged("dist/native/guard.bin"));
  // The port outlives the agent, so a new release must see that the program on it is an older one.
  const programName = `${TAG} ${createHash("sha256").update(instructions).digest("hex").slice(0, 12)}`;
  const isAttached = ({ link }: { link: string }): boolean => {
    const found = findLink(netlink, link);
    return found !== undefined && isUp(found) && filterName(netlink, found.index, "ingress") === programName;
  };
  const program = handle(guardProgram, {
    list: (wanted) => [...wanted].filter(isAttached),
    create({ link }) {
      const found = requireLink(netlink, link);
      const descriptor = loadTcProgram(instructions);
      try {
        putFilter(netlink, found.index, "ingress", descriptor, programName);
      } finally {
        closeSync(descriptor);
      }
      changeLink(netlink, found, { mtu: LINUX_MTU, set: IFF.UP });
    },
    // It goes with the port.
    remove: () => {},
    showCommand: ({ link }) => `nsenter --net=RUNDIR/netns tc filter show dev ${link} ingress`,
  });
  return [port, program];
}
