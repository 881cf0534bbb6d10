/** A pod on a VPP node. */

import { findLink } from "../linux/netlink/link.ts";
import { podShapers } from "../linux/pod/bandwidth.ts";
import { inPod, openPod, podLink, unseenError } from "../linux/pod/link.ts";
import { POD_MAC, type Pod, podTag } from "../model/pod.ts";
import { mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { corePort } from "../vpp/core-port-kind.ts";
import { vppLink, vppLinkUp, vppUnnumbered } from "../vpp/link-kinds.ts";
import { path } from "../vpp/paths.ts";
import type { PortMode, Ports } from "../vpp/ports.ts";
import { vppNeighbour, vppRoute } from "../vpp/route-kinds.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { POD_RING } from "../vpp/startup.ts";
import type { CompiledPod } from "./compile.ts";
import { memifResources } from "./vpp-memif.ts";

/** `pod` is absent from a port that serves no pod of ours, or has lost its device. */
const podPort = defineKind<{ name: string; pod: Pod | undefined }>("pod-port", ({ name }) => name);

const POD_TAG = `${TAG} pod`;

export const portName = ({ slot }: Pod): string => `tun${slot}`;

/** A pod whose namespace cannot be seen keeps the port that it has. */
const serves = (pod: Pod | undefined, tag: string | undefined): boolean =>
  pod !== undefined &&
  podTag(pod) === tag &&
  inPod(pod, ({ netlink }) => findLink(netlink, pod.ifName) !== undefined) !== false;

export function podPorts(vpp: Vpp, ports: Ports): Handler {
  return handle(podPort, {
    list(wanted) {
      const pods = new Map([...wanted].map(({ name, pod }) => [name, pod]));
      return mapInSlices(podPortNames(vpp), (name) => {
        const pod = pods.get(name);
        return { name, pod: serves(pod, vpp.interfaces.get(name)?.tag) ? pod : undefined };
      });
    },
    async get({ name, pod }) {
      if (!vpp.interfaces.has(name)) return undefined;
      return { name, pod: serves(pod, (await vpp.readInterface(name))?.tag) ? pod : undefined };
    },
    async create({ name, pod }) {
      if (!pod) return;
      const namespace = openPod(pod);
      if (!namespace) throw unseenError(pod);
      try {
        const linux = { namespace, name: pod.ifName, mac: POD_MAC };
        await ports.create({ name, id: pod.slot, tag: podTag(pod), layer: 3, vppMac: POD_MAC, ring: POD_RING, linux });
      } finally {
        namespace.close();
      }
    },
    remove: ({ name }) => ports.remove(name),
    showCommand: ({ name }) => `vppctl show interface ${name}`,
    serial: true,
  });
}

export function podResources(compiled: CompiledPod, uplink: string, ports: PortMode): Resource[] {
  const { pod, mtu, routes } = compiled;
  const link = portName(pod);
  const ethernet = ports !== "tap";
  return [
    podPort({ name: link, pod }),
    corePort({ link, origin: "pod", number: pod.slot }),
    vppLink({ name: link, mtu, mac: ethernet ? POD_MAC : undefined }),
    vppLinkUp({ link, up: true }),
    vppUnnumbered({ link, uses: uplink }),
    ...routes.flatMap(({ address, prefix }) => [
      ...(ethernet ? [vppNeighbour({ link, address, mac: POD_MAC, routed: false })] : []),
      vppRoute({ table: 0, prefix, paths: [path({ link })] }),
    ]),
    ...(pod.memif ? memifResources(compiled, pod.memif, uplink) : []),
    ...podShapers(pod),
    podLink({ pod, mtu, configured: true }),
  ];
}

export const podPortNames = (vpp: Vpp): string[] => vpp.tagged(POD_TAG).map(({ name }) => name);
