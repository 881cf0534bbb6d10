/**
 * VPP tells IPv4 from IPv6, when it cuts up a large TCP segment, by a flag that its tap driver sets and its af_packet
 * driver does not. So IPv4 from a veth port is cut up as IPv6, and ruined. VPP cuts for a tunnel and for every uplink
 * driver but af_packet, so on a node with either, such ports leave IPv4 segmentation to Linux.
 */
import { hasTso4, setTso4 } from "../linux/ethtool.ts";
import { ignoring } from "../linux/libc.ts";
import { Namespace } from "../linux/namespace.ts";
import { inPod, unseenError } from "../linux/pod-link.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";

interface Segmentation {
  /** Absent for a host's port. */
  readonly pod: Pod | undefined;
  readonly link: string;
  readonly offloaded: boolean;
}

export const segmentation = defineKind<Segmentation>("port-segmentation", ({ pod, link }) =>
  pod ? podKey(pod) : link,
);

function at<T>({ pod }: Segmentation, action: () => T): T | undefined {
  return pod ? inPod(pod, (namespace) => namespace.run(action)) : Namespace.own.run(action);
}

export function segmentations(): Handler {
  const put = (spec: Segmentation): void => {
    const done = at(spec, () => {
      setTso4(spec.link, spec.offloaded);
      return true;
    });
    if (spec.pod && !done) throw unseenError(spec.pod);
  };
  return handle(segmentation, {
    list: (wanted) =>
      mapInSlices(wanted, (spec) => {
        const offloaded = at(spec, () => ignoring(["ENODEV"], () => hasTso4(spec.link)));
        return offloaded === undefined ? undefined : { ...spec, offloaded };
      }),
    create: put,
    update: put,
    remove: () => {},
    showCommand: ({ pod, link }) => `${pod ? `nsenter --net=${pod.netns} ` : ""}ethtool -k ${link}`,
  });
}
