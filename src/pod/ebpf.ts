/** A pod on an eBPF node: a veth with the programs on it, a map entry and a route. */

import { hook } from "../ebpf/hook-kind.ts";
import { pack } from "../ebpf/layouts.ts";
import { byAddress, entryHandler, entryKind } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { linuxRoute } from "../linux/kinds.ts";
import { requireLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { podShapers } from "../linux/pod-bandwidth.ts";
import { podLink } from "../linux/pod-link.ts";
import { type Family, familyOf } from "../model/address.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";
import type { CompiledPod } from "./compile.ts";
import { podVeth, podVethUp, vethName } from "./ebpf-veth.ts";

/** The link is named here, and gets its index when the entry is written. */
const podEntry = entryKind<{ link: string }>("pods");

export interface PodPlace {
  /** Whether the node translates addresses, in which case the host's packets to the pod may be a backend's answers. */
  readonly translating: boolean;
  /** Returns the address from which the host talks to the pod. */
  sourceFor(family: Family): string | undefined;
}

export function podResources({ pod, mtu, routes, isolation }: CompiledPod, place: PodPlace): Resource[] {
  const link = vethName(pod);
  return [
    podVeth({ name: link, pod }),
    hook({ link, direction: "ingress", program: "from_pod" }),
    ...(place.translating || isolation ? [hook({ link, direction: "egress", program: "host_to_pod" })] : []),
    podVethUp({ name: link }),
    ...routes.flatMap(({ address, prefix }) => [
      podEntry({ key: address, value: { link } }),
      linuxRoute({ prefix, link, gateway: undefined, onlink: false, source: place.sourceFor(familyOf(address)), mtu }),
    ]),
    ...podShapers(pod),
    podLink({ pod, mtu, configured: true }),
  ];
}

export function podEntries(maps: Maps): Handler {
  const bytesOf = ({ link }: { link: string }): Buffer => {
    const { index, peerNamespace = 0 } = requireLink(Namespace.own.netlink, link);
    return pack("pod", { link: index, netns: peerNamespace });
  };
  return entryHandler(podEntry, maps, { keys: byAddress, bytesOf });
}
