/** Qdiscs, and BPF filters on the clsact qdisc. Ours have one priority and handle, so other filters on the hook are left alone. */

import { ignoring } from "../libc.ts";
import { Attributes, attribute, join, nested, textAttribute, u32, u32Attribute } from "./attributes.ts";
import { CREATE, EXCLUSIVE, type Netlink, REPLACE } from "./socket.ts";

export const RTM = {
  NEWQDISC: 36,
  DELQDISC: 37,
  GETQDISC: 38,
  NEWTFILTER: 44,
  DELTFILTER: 45,
  GETTFILTER: 46,
} as const;
export const TCA = { KIND: 1, OPTIONS: 2 } as const;
const TCA_BPF = { OPS_LENGTH: 4, OPS: 5, FD: 6, NAME: 7, FLAGS: 8, ID: 11 } as const;
const DIRECT_ACTION = 1;
export const CLSACT = { handle: 0xffff0000, parent: 0xfffffff1, ingress: 0xfffffff2, egress: 0xfffffff3 } as const;
export const ROOT = 0xffffffff;
const PRIORITY = 119;
const HANDLE = 0x7477;
/** ETH_P_ALL in network order, under the priority. */
export const INFO = (PRIORITY << 16) | 0x0300;
const GONE = ["ENOENT", "ENODEV", "EINVAL"];

export type Direction = "ingress" | "egress";

const qdisc = (link: number): Buffer =>
  join(u32(0, link, CLSACT.handle, CLSACT.parent, 0), textAttribute(TCA.KIND, "clsact"));
const filter = (link: number, direction: Direction): Buffer =>
  join(u32(0, link, HANDLE, CLSACT[direction], INFO), textAttribute(TCA.KIND, "bpf"));

/** The kinds of those that someone added. The kernel's defaults have handle 0, and come back by themselves. */
export function configuredQdiscs(netlink: Netlink, link: number): string[] {
  return netlink.dump("list qdiscs", RTM.GETQDISC, Buffer.alloc(20), (body) =>
    body.readInt32LE(4) === link && body.readUInt32LE(8) !== 0 ? new Attributes(body, 20).text(TCA.KIND) : undefined,
  );
}

/** Gives a link that has no queue, as virtual ones have not, the plainest kind. It goes if the link changes namespace. */
export function ensureQueue(netlink: Netlink, link: number): void {
  const [kind] = netlink.dump("list qdiscs", RTM.GETQDISC, Buffer.alloc(20), (body) =>
    body.readInt32LE(4) === link && body.readUInt32LE(12) === ROOT
      ? new Attributes(body, 20).text(TCA.KIND)
      : undefined,
  );
  if (kind !== undefined && kind !== "noqueue") return;
  const request = join(u32(0, link, 0, ROOT, 0), textAttribute(TCA.KIND, "pfifo_fast"));
  netlink.request("add a queue", RTM.NEWQDISC, CREATE | REPLACE, request);
}

function filters(
  netlink: Netlink,
  link: number,
  direction: Direction,
): { ours: boolean; program: number; name: string | undefined }[] {
  return netlink.dump("list filters", RTM.GETTFILTER, u32(0, link, 0, CLSACT[direction], 0), (body) => {
    const options = new Attributes(body, 20).nested(TCA.OPTIONS);
    return {
      ours: body.readUInt32LE(8) === HANDLE && body.readUInt32LE(16) === INFO,
      program: options.u32(TCA_BPF.ID) ?? 0,
      name: options.text(TCA_BPF.NAME),
    };
  });
}

/** The id of the program in our filter. Classic instructions have 0. */
export const filterProgram = (netlink: Netlink, link: number, direction: Direction): number | undefined =>
  filters(netlink, link, direction).find(({ ours }) => ours)?.program;

export function ensureClsact(netlink: Netlink, link: number): void {
  // An ingress qdisc would take an egress filter too, and run it on ingress.
  if (configuredQdiscs(netlink, link).includes("ingress"))
    throw new Error("it has an ingress qdisc. Replace that with clsact.");
  ignoring(["EEXIST"], () => netlink.request("add the clsact qdisc", RTM.NEWQDISC, CREATE | EXCLUSIVE, qdisc(link)));
}

/** Adds the filter, or swaps its program between two packets. `program` is a descriptor, or classic instructions. */
export function putFilter(
  netlink: Netlink,
  link: number,
  direction: Direction,
  program: number | Buffer,
  name = "tapwright",
): void {
  ensureClsact(netlink, link);
  const code =
    typeof program === "number"
      ? join(u32Attribute(TCA_BPF.FD, program), textAttribute(TCA_BPF.NAME, name))
      : join(attribute(TCA_BPF.OPS_LENGTH, Uint8Array.of(program.length / 8, 0)), attribute(TCA_BPF.OPS, program));
  const options = nested(TCA.OPTIONS, code, u32Attribute(TCA_BPF.FLAGS, DIRECT_ACTION));
  netlink.request(
    `add the ${direction} filter`,
    RTM.NEWTFILTER,
    CREATE | REPLACE,
    join(filter(link, direction), options),
  );
}

export function deleteFilter(netlink: Netlink, link: number, direction: Direction): void {
  ignoring(GONE, () => netlink.request(`delete the ${direction} filter`, RTM.DELTFILTER, 0, filter(link, direction)));
}

export function deleteClsactIfEmpty(netlink: Netlink, link: number): void {
  if (filters(netlink, link, "ingress").length + filters(netlink, link, "egress").length > 0) return;
  ignoring(GONE, () => netlink.request("delete the clsact qdisc", RTM.DELQDISC, 0, qdisc(link)));
}
