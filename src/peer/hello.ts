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

  /** Notes the peers that are new or have changed, and says hello to them once the node has a service. */
  update({ services, peers, view }: NodeModel, changed: Iterable<string>): void {
    for (const name of changed) {
      if (peers.get(name)) this.#due.add(name);
      else this.#due.delete(name);
    }
    if (services.size === 0 || this.#due.size === 0) return;
    const family = familyOf(view.self.podCidrs[0] ?? "");
    const ranges = [...this.#due].flatMap((name) => ofFamily(peers.get(name)?.peer.podCidrs ?? [], family)[0] ?? []);
    this.#due.clear();
    if (ranges.length > 0) send(ranges).catch(() => {});
  }
}

async function send(ranges: readonly string[]): Promise<void> {
  const socket = createSocket(familyOf(ranges[0] ?? "") === 4 ? "udp4" : "udp6").unref();
  socket.on("error", () => {});
  for (const pause of PAUSES_MS) {
    for (const [position, range] of ranges.entries()) {
      if (position % BATCH === 0) await sleep(position === 0 ? pause : 100, undefined, { ref: false });
      socket.send("", DISCARD_PORT, tunnelAddress(range), () => {});
    }
  }
  await sleep(100, undefined, { ref: false });
  socket.close();
}
