/** The inside of a pod: its one device, with host addresses and default routes. The same on every dataplane. */

import { defaultPrefix, familyOf, hostPrefix, isLinkLocal6 } from "../../model/address.ts";
import { type Pod, podKey, podName } from "../../model/pod.ts";
import { mapInSlices } from "../../model/slices.ts";
import { defineKind, type Handler, handle } from "../../reconcile/kind.ts";
import { ignoring } from "../libc.ts";
import { Namespace } from "../namespace.ts";
import { deleteAddress, IFA_F, listAddresses, putAddress } from "../netlink/address.ts";
import { changeLink, deleteLink, findLink, IFF, isUp, requireLink } from "../netlink/link.ts";
import { addRoute, listRoutes, ownRoute } from "../netlink/route.ts";
import { writeSysctl } from "../sysctl.ts";
import { noteAddresses, notedAddresses } from "./note.ts";

export interface PodLink {
  readonly pod: Pod;
  readonly mtu: number;
  /** Up, with its addresses and their note, and the pod has a default route for each of their families. */
  readonly configured: boolean;
}

/** A pod's first device, or one on a further network. */
export type PodDevice = Pick<Pod, "containerId" | "ifName" | "netns" | "netnsCookie">;

export const podLink = defineKind<PodLink>("pod-link", ({ pod }) => podKey(pod));

const GONE = ["ENOENT", "EINVAL", "ESRCH", "ENOTDIR"];

/** Absent if nothing is at the path, or no network namespace. */
export function openNamespace(path: string): Namespace | undefined {
  const namespace = ignoring(GONE, () => new Namespace(path));
  if (ignoring(GONE, () => namespace?.netlink)) return namespace;
  namespace?.close();
  return undefined;
}

/** The caller closes it soon: an open namespace outlives its container. */
export function openPod(pod: Pick<Pod, "netns" | "netnsCookie">): Namespace | undefined {
  const namespace = openNamespace(pod.netns);
  if (namespace?.netlink.namespaceCookie === pod.netnsCookie) return namespace;
  namespace?.close();
  return undefined;
}

/** Gives `undefined` if the pod's namespace is gone. */
export function inPod<T>(pod: Pick<Pod, "netns" | "netnsCookie">, action: (namespace: Namespace) => T): T | undefined {
  const namespace = openPod(pod);
  try {
    return namespace && action(namespace);
  } finally {
    namespace?.close();
  }
}

/** A pod whose namespace is known to be gone has been forgotten before a pass, so this one may well be running. */
export const unseenError = (pod: Pick<Pod, "netns" | "workload" | "containerId" | "ifName">): Error =>
  new Error(
    `the namespace ${pod.netns} of pod ${podName(pod)} cannot be seen. The pod is kept until its runtime deletes it. ` +
      "Mount that folder from the host, with slave propagation.",
  );

export function readPodLink(pod: Pod): PodLink | undefined {
  return inPod(pod, ({ netlink }) => {
    const link = findLink(netlink, pod.ifName);
    if (!link) return undefined;
    const held = new Set(listAddresses(netlink, link.index).map(({ prefix }) => prefix));
    const routed = new Set(listRoutes(netlink).map(({ prefix }) => prefix));
    const noted = notedAddresses(netlink);
    const usable = (address: string): boolean =>
      noted.includes(address) && held.has(hostPrefix(address)) && routed.has(defaultPrefix(familyOf(address)));
    return { pod, mtu: link.mtu, configured: isUp(link) && pod.addresses.every(usable) };
  });
}

function configure({ pod, mtu }: PodLink): void {
  const done = inPod(pod, (namespace) => {
    const { netlink } = namespace;
    const link = requireLink(netlink, pod.ifName);
    noteAddresses(netlink, pod.addresses);
    // A link-local address would only make the pod solicit routers that it has none of.
    namespace.run(() => writeSysctl(`ipv6/conf/${pod.ifName}/addr_gen_mode`, "1"));
    changeLink(netlink, link, { mtu, set: IFF.UP });
    // VPP has brought a tun up before that.
    for (const held of listAddresses(netlink, link.index)) if (isLinkLocal6(held.prefix)) deleteAddress(netlink, held);
    for (const address of pod.addresses) {
      const v6 = familyOf(address) === 6;
      if (v6) namespace.run(() => writeSysctl(`ipv6/conf/${pod.ifName}/disable_ipv6`, "0"));
      putAddress(netlink, { link: link.index, prefix: hostPrefix(address), flags: v6 ? IFA_F.NODAD : 0 });
      // A pod's second interface leaves the default route to the first.
      const route = ownRoute(defaultPrefix(familyOf(address)), { link: link.index, onlink: false });
      ignoring(["EEXIST"], () => addRoute(netlink, route, "exclusive"));
    }
    return true;
  });
  if (!done) throw unseenError(pod);
}

/** A pod with a limit on what it receives has this device too. */
export const ifbName = ({ slot }: Pod): string => `twifb${slot}`;

export const removePodDevice = (pod: Pod): void =>
  inPod(pod, ({ netlink }) => {
    deleteLink(netlink, pod.ifName);
    if (pod.bandwidth?.ingress) deleteLink(netlink, ifbName(pod));
  });

export function podLinks(afterSetUp: (device: PodDevice) => void): Handler {
  const setUp = (spec: PodLink): void => {
    configure(spec);
    afterSetUp(spec.pod);
  };
  return handle(podLink, {
    list: (wanted) => mapInSlices(wanted, ({ pod }) => readPodLink(pod)),
    create: setUp,
    update: setUp,
    // It goes with its port.
    remove: () => {},
    showCommand: ({ pod }) => `nsenter --net=${pod.netns} ip address show ${pod.ifName}`,
  });
}
