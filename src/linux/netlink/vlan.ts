/** Makes a VLAN device after the pattern of another. */
import { Attributes, findAttribute } from "./attributes.ts";
import { addLink, type Link, type LinkChange } from "./link.ts";
import type { Netlink } from "./socket.ts";

const [ID, FLAGS, PROTOCOL] = [1, 2, 5];
const DOT1Q = 0x8100;
/** This is the one flag that a new device has by default. */
const REORDER_HEADERS = 1;

/** The new device has the tag, the flags and the priority maps of `pattern`. */
export function addVlan(
  netlink: Netlink,
  pattern: Link,
  link: LinkChange & { name: string; lower: number; index?: number },
): void {
  const data = Buffer.from(pattern.data, "hex");
  // Linux reports the flags with a mask of all ones, but refuses a mask with bits that it does not know.
  const at = findAttribute(data, 0, FLAGS);
  data.writeUInt32LE(data.readUInt32LE(at) | REORDER_HEADERS, at + 4);
  addLink(netlink, "vlan", link, data);
}

export const vlanIdOf = ({ kind, data }: Link): number | undefined =>
  kind === "vlan" ? new Attributes(Buffer.from(data, "hex")).bytes(ID)?.readUInt16LE() : undefined;

export const isDot1q = ({ data }: Link): boolean =>
  new Attributes(Buffer.from(data, "hex")).bytes(PROTOCOL)?.readUInt16BE() === DOT1Q;
