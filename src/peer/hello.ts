/**
 * An eBPF node tells from a peer's tunnel packets whether it can take forwarded NodePort traffic. So that it knows
 * before the first client comes, and hears of a change of dataplane, each node sends its peers a few empty datagrams.
 */
import { createSocket } from "node:dgram";
import { setTimeout as sleep } from "node:timers/promises";
import { familyOf, ofFamily } from "../model/address.ts";
import { tunnelAddress } from "../model/cluster.ts";
import type { Config } from "../model/settings.ts";

const DISCARD_PORT = 9;
/** The first may be lost while the next hop is resolved. */
const PAUSES_MS = [0, 500, 3000];
/** Bounds the burst of neighbour lookups and answers on a large cluster. */
const BATCH = 100;

export class Greeter {
  readonly #greeted = new Set<string>();

  /** Greets the peers that it has not yet. Nothing depends on it but the source that backends see. */
  greet({ services, self, tunnels }: Config, peersChanged: boolean): void {
    if (services.size === 0 || (!peersChanged && this.#greeted.size > 0)) return;
    const fresh = tunnels.filter(({ remote }) => this.#greeted.size < this.#greeted.add(remote).size);
    const family = familyOf(self.podCidrs[0] ?? "");
    const targets = fresh.flatMap(({ peer }) => ofFamily(peer.podCidrs, family).slice(0, 1).map(tunnelAddress));
    if (targets.length > 0) send(targets).catch(() => {});
  }
}

async function send(targets: readonly string[]): Promise<void> {
  const socket = createSocket(familyOf(targets[0] ?? "") === 4 ? "udp4" : "udp6").unref();
  socket.on("error", () => {});
  for (const pause of PAUSES_MS) {
    for (const [position, target] of targets.entries()) {
      if (position % BATCH === 0) await sleep(position === 0 ? pause : 100, undefined, { ref: false });
      socket.send("", DISCARD_PORT, target, () => {});
    }
  }
  await sleep(100, undefined, { ref: false });
  socket.close();
}
