/**
 * Notices a NIC that has stopped while VPP still answers. No kernel driver looks after one that is bound to VPP, and VPP's
 * own ignore a reset of the device, as when a virtual function's physical one is reset.
 */

import { type Combined, VppStats } from "../../../vpp-api/index.ts";
import { Namespace } from "../../linux/namespace.ts";
import { findLink, IFF } from "../../linux/netlink/link.ts";
import type { RunPaths } from "../../model/paths.ts";
import type { Vpp } from "../../vpp/session.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import { portsOf } from "../drivers/bond.ts";
import type { Driver } from "../drivers/driver.ts";
import { DEVICE_INPUT } from "../drivers/driver.ts";

const ROUND_MS = 2000;
/** VPP asks its neighbours again after 20 s, so a port that works has heard from one by this time. */
const SILENCE_MS = 30_000;
const JAM_MS = 6000;
/** The two counters are not read at one instant. */
const JAMMED_SHARE = 0.99;

export interface PortReading {
  /** Only unicast counts. Broadcasts go on arriving at a port that can no longer send. */
  readonly received: number;
  /** The packets that VPP has tried to send. */
  readonly sent: number;
  /** Those of them for which the transmit rings had no room. */
  readonly refused: number;
  readonly hasCarrier: boolean;
}

/** Follows one port from round to round. */
export class PortSilence {
  #last: PortReading = { received: 0, sent: 0, refused: 0, hasCarrier: false };
  #silentMs = 0;

  /** Says whether the port has stopped. One that has never received is not judged, so a restart that did not help is the last. */
  hasStopped(reading: PortReading): boolean {
    const { received, sent, hasCarrier } = reading;
    if (received !== this.#last.received || !hasCarrier) {
      this.#last = reading;
      this.#silentMs = 0;
    } else this.#silentMs += ROUND_MS;
    return received > 0 && sent > this.#last.sent && this.#silentMs >= SILENCE_MS;
  }
}

/** Follows a port's transmit rings, which a NIC may stop while it goes on receiving. */
export class PortJam {
  #last = { sent: 0, refused: 0 };
  #jammedMs = 0;

  /** A port that is only overloaded still takes some packets. */
  hasStopped({ sent, refused, hasCarrier }: PortReading): boolean {
    const [offered, turnedAway] = [sent - this.#last.sent, refused - this.#last.refused];
    this.#last = { sent, refused };
    if (!hasCarrier || turnedAway < offered * JAMMED_SHARE) this.#jammedMs = 0;
    else if (offered > 0) this.#jammedMs += ROUND_MS;
    return this.#jammedMs >= JAM_MS;
  }
}

/** Has VPP count the unicast packets that a new port receives, and notes the name of its error counters. */
export async function prepareWatch({ api, firstNames }: Vpp, driver: Driver, sw_if_index: number): Promise<void> {
  const arc_name = driver.inputArc ?? DEVICE_INPUT;
  await api.feature_enable_disable({ sw_if_index, enable: true, arc_name, feature_name: "stats-collect-rx" });
  for await (const { interface_name } of api.sw_interface_dump({ sw_if_index }))
    firstNames.set(sw_if_index, interface_name);
}

/** Calls `lost` when a port has stopped. A new VPP then sets the device up again. Returns what stops watching. */
export function watchPorts(
  vpp: Vpp,
  paths: RunPaths,
  uplinks: readonly UplinkView[],
  lost: (reason: string) => void,
): () => void {
  const silences = uplinks.map(() => new PortSilence());
  const jams = uplinks.map(() => new PortJam());
  const round = async (): Promise<void> => {
    const segment = await VppStats.connect({ path: `${paths.vpp}/stats.sock` });
    const stats = await segment.read(/^\/if\/(rx-unicast|tx)$|^\/err\/.*-tx\//).finally(() => segment.close());
    for (const [position, { name, index, port: own, isBond }] of uplinks.entries()) {
      const ports = await portsOf(vpp, own, isBond);
      const packets = (counter: string, links: Iterable<number>): number =>
        [...links].reduce((sum, port) => sum + ((stats.get(counter) as Combined[])[port]?.packets ?? 0), 0);
      const hasCarrier = ((findLink(Namespace.own.netlink, index)?.flags ?? 0) & IFF.LOWER_UP) !== 0;
      const failures = [...stats].filter(([counter]) =>
        ports.some((port) => counter.startsWith(`/err/${vpp.firstNames.get(port)}-tx/`)),
      );
      const refused = failures.reduce((sum, [, count]) => sum + Number(count), 0);
      // With DPDK, VPP counts a member's packets only after it has made them the bond's.
      const received = packets("/if/rx-unicast", new Set([...ports, vpp.index(own)]));
      const reading = { received, sent: packets("/if/tx", ports), refused, hasCarrier };
      if (jams[position]?.hasStopped(reading))
        lost(`${name}: the NIC has taken no packet to send for ${JAM_MS / 1000} s`);
      else if (silences[position]?.hasStopped(reading))
        lost(`${name}: the NIC has a link and is sent packets, but has received no unicast for ${SILENCE_MS / 1000} s`);
    }
  };
  // A VPP that cannot be read is its own watchdog's affair.
  const timer = setInterval(() => void round().catch(() => {}), ROUND_MS);
  return () => clearInterval(timer);
}
