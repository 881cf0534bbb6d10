/** What an eBPF node tells people of itself. */

import { recordDrops } from "../../ebpf/events.ts";
import { Hooks } from "../../ebpf/hook-kind.ts";
import { Maps } from "../../ebpf/maps.ts";
import { Pins } from "../../ebpf/pins.ts";
import { Namespace } from "../../linux/namespace.ts";
import { forwardDroppers } from "../../linux/netfilter/firewall.ts";
import { isOpened } from "../../linux/netfilter/firewall-openings.ts";
import type { Link } from "../../linux/netlink/link.ts";
import { requireLink } from "../../linux/netlink/link.ts";
import { captureLink } from "../../linux/packets/capture.ts";
import { findings } from "../../model/findings.ts";
import type { Diagnosis } from "../contract/diagnosis.ts";

const DROPS =
  "drops forwarded traffic, as Docker's does. New flows out of the cluster and oversized packets go through it.";
const toOpenByHand = (chain: string): string => `${chain} ${DROPS} Accept traffic from and to the pod ranges there.`;

/** Before a start, the operator is also told which chains tapwright will add rules to. */
export const firewallWarnings = (): string[] =>
  forwardDroppers().map((chain) =>
    isOpened(chain)
      ? `${chain} ${DROPS} tapwright adds rules at its end that accept the pods' traffic.`
      : toOpenByHand(chain),
  );

export interface EbpfInsides {
  readonly pins: Pins | undefined;
  readonly maps: Maps;
  readonly hooks: Hooks;
  readonly withoutFragments: string | undefined;
  readonly uplinks: () => readonly Link[];
}

export function ebpfDiagnosis({ pins, maps, hooks, withoutFragments, uplinks }: EbpfInsides): Diagnosis {
  const closedChains = forwardDroppers().filter((chain) => !isOpened(chain));
  return {
    status: () => ({
      uplinks: uplinks().map(({ name, mac, mtu }) => ({ name, driver: "kernel", mac, mtu })),
      details: { attachment: hooks.mechanism, fragments: withoutFragments === undefined },
    }),
    warnings: () => [
      ...findings(
        "no-fragment-program",
        withoutFragments &&
          `the fragment program is not loaded, so only first fragments are judged: ${withoutFragments}`,
      ),
      ...findings("firewall-drops", closedChains.map(toOpenByHand)),
    ],
    drops: async () => maps.drops(),
    async samples() {
      const help = "Packets that the eBPF datapath dropped";
      const drops = Object.entries(maps.drops());
      const counted = drops.map(([reason, value]) => ({ name: "bpf_drops_total", help, labels: { reason }, value }));
      return [...counted, ...(await maps.fill())];
    },
    recordDrops: async () => recordDrops(pins),
    recordPort: async (name) => captureLink(requireLink(Namespace.own.netlink, name).index, "ethernet", undefined),
  };
}
