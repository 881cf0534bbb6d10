/** The maps that belong to no one feature: the node's settings, its uplinks, and the programs that others call. */
import { type Fields, pack } from "../../ebpf/layouts.ts";
import { byNumber, entryHandler, entryKind } from "../../ebpf/map-kind.ts";
import type { Maps } from "../../ebpf/maps.ts";
import type { TAIL_CALLS } from "../../ebpf/object.ts";
import { type Pins, programPin } from "../../ebpf/pins.ts";
import { u32 } from "../../linux/attributes.ts";
import { requireLink } from "../../linux/link.ts";
import { Namespace } from "../../linux/namespace.ts";
import type { Handler } from "../../reconcile/kind.ts";

/** The tunnel's link is named here, and gets its index when the entry is written. */
export const settingsEntry = entryKind<Fields<"settings">>("settings");
export const uplinkEntry = entryKind<Fields<"uplink">>("uplinks");
export const tailCallEntry = entryKind<{ program: (typeof TAIL_CALLS)[number] }>("tail_calls");

export const settingsHandlers = (maps: Maps): Handler[] => [
  entryHandler(settingsEntry, maps, {
    keys: byNumber,
    bytesOf: (value) =>
      pack("settings", { ...value, tunnel_link: requireLink(Namespace.own.netlink, String(value.tunnel_link)).index }),
  }),
  entryHandler(uplinkEntry, maps, { keys: byNumber, bytesOf: (value) => pack("uplink", value) }),
];

/** A program array takes a descriptor, and gives back an id. */
export const tailCalls = (maps: Maps, pins: Pins | undefined): Handler =>
  entryHandler(tailCallEntry, maps, {
    keys: byNumber,
    bytesOf: ({ program }) => u32(pins?.idOf(programPin(program)) ?? 0),
    write: ({ program }, write) => pins?.use(programPin(program), (fd) => write(u32(fd))),
  });
