/** The datapath's ring of drop events. */

import { dropIn } from "../flow/records.ts";
import { Namespace } from "../linux/namespace.ts";
import { findLink } from "../linux/netlink/link.ts";
import { type Drop, RECORDER_ROOM, type Recorder } from "../model/flow.ts";
import type { Pins } from "./pins.ts";
import { openRing } from "./ring.ts";

export function recordDrops(pins: Pins | undefined): Recorder<Drop> {
  const ring = openRing(pins, "drop_events");
  // What the ring holds now is from before anyone asked.
  ring.empty(0);
  return {
    async take() {
      const names = new Map<number, string>();
      const nameOf = (link: number): string => {
        if (!names.has(link)) names.set(link, findLink(Namespace.own.netlink, link)?.name ?? "-");
        return names.get(link) as string;
      };
      const { samples, count } = ring.empty(RECORDER_ROOM);
      return { items: samples.map((bytes) => dropIn(bytes, nameOf)), overflowed: count > RECORDER_ROOM };
    },
    close: async () => ring.close(),
  };
}
