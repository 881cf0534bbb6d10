/**
 * An eBPF node tells from a peer's tunnel packets whether it can take forwarded NodePort traffic. So that it knows
 * before the first client comes, and hears of a change of dataplane, each node sends its peers a few empty datagrams.
 */
import { createSocket } from "node:dgram";
import { setTimeout as sleep } from "node:timers/promises";
import { familyOf, ofFamily } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { NodeModel } from "../model/node.ts";

const DISCARD_PORT = 9;
/** The first may be lost while the next hop is resolved. */
const PAUSES_MS = [0, 500, 3000];
/** Bounds the burst of neighbour lookups and answers on a large cluster. */
const BATCH = 100;

/** Nothing depends on a hello but the source address that backends see. */
export class PeerHello {
  /** The peers that have yet to be sent one. */
  readonly #due = new Set<string>();

  /**
   * Notes the peers that are new or have changed, and says hello to them once the node has a service. `signal` aborts
   * when the dataplane goes, since a hello would then take the host's default route.
   */
  update({ services, peers, view }: NodeModel, changed: Iterable<string>, signal: AbortSignal): void {
    for (const name of changed) {
      if (peers.get(name)) this.#due.add(name);
      else this.#due.delete(name);
    }
    if (services.size === 0 || this.#due.size === 0) return;
    const family = familyOf(view.self.podCidrs[0] ?? "");
    const ranges = [...this.#due].flatMap((name) => ofFamily(peers.get(name)?.peer.podCidrs ?? [], family)[0] ?? []);
    this.#due.clear();
    if (ranges.length > 0) send(ranges, signal).catch(() => {});
  }
}

async function send(ranges: readonly string[], signal: AbortSignal): Promise<void> {
  const socket = createSocket(familyOf(ranges[0] ?? "") === 4 ? "udp4" : "udp6").unref();
  const wait = (ms: number): Promise<void> => sleep(ms, undefined, { ref: false, signal });
  socket.on("error", () => {});
  try {
    for (const pause of PAUSES_MS) {
      for (const [position, range] of ranges.entries()) {
        if (position % BATCH === 0) await wait(position === 0 ? pause : 100);
        socket.send("", DISCARD_PORT, tunnelAddress(range), () => {});
      }
    }
    await wait(100);
  } finally {
    socket.close();
  }
}
