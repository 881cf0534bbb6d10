/** A pod on a VPP node. */

import { findLink } from "../linux/link.ts";
import { podShapers } from "../linux/pod-bandwidth.ts";
import { inPod, openPod, podLink, unseenError } from "../linux/pod-link.ts";
import { FAMILIES, type Family, hostPrefix, ofFamily } from "../model/address.ts";
import { POD_MAC, type Pod, podTag } from "../model/pod.ts";
import { mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { vppFilter } from "../vpp/classifier/filter-kind.ts";
import { screenHeaderChains } from "../vpp/classifier/header-chains.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Stage, when } from "../vpp/classifier/match.ts";
import { vppLink, vppLinkUp, vppSourceCheck, vppUnnumbered } from "../vpp/link-kinds.ts";
import { type Path, path } from "../vpp/paths.ts";
import type { PortMode, Ports } from "../vpp/ports.ts";
import { puntRedirect } from "../vpp/redirect-kind.ts";
import { vppNeighbour, vppRoute } from "../vpp/route-kinds.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { POD_RING } from "../vpp/startup.ts";
import type { CompiledPod } from "./compile.ts";
import { BY_TUN, intoSorter, memifName, memifResources } from "./vpp-memif.ts";

/** `pod` is absent from a port that serves no pod of ours, or has lost its device. */
const podPort = defineKind<{ name: string; pod: Pod | undefined }>("pod-port", ({ name }) => name);

const POD_TAG = `${TAG} pod`;

export const portName = ({ slot }: Pod): string => `tun${slot}`;

/** Returns the links by which a pod sends. */
export const linksOf = (pod: Pod): string[] => (pod.memif ? [portName(pod), memifName(pod)] : [portName(pod)]);

/** Returns where a route to the pod leads. */
export const wayToPod = (pod: Pod): Path => (pod.memif ? intoSorter(pod) : path({ link: portName(pod) }));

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

/** A pod whose policy cannot be enforced is not `connected`: its port stays down. */
export function podResources(compiled: CompiledPod, uplink: string, ports: PortMode, connected = true): Resource[] {
  const { pod, mtu, routes } = compiled;
  const link = portName(pod);
  const ethernet = ports === "veth";
  return [
    podPort({ name: link, pod }),
    ...FAMILIES.map((family) => vppSourceCheck({ link, family, ...(pod.memif && { table: BY_TUN }) })),
    vppLink({ name: link, mtu, mac: ethernet ? POD_MAC : undefined }),
    vppLinkUp({ link, up: connected }),
    vppUnnumbered({ link, uses: uplink }),
    ...routes.flatMap(({ address, prefix }) => [
      ...(ethernet ? [vppNeighbour({ link, address, mac: POD_MAC, routed: false })] : []),
      ...(pod.memif ? [vppRoute({ table: BY_TUN, prefix, paths: [path({ link })] })] : []),
      vppRoute({ table: 0, prefix, paths: [wayToPod(pod)] }),
    ]),
    ...(pod.memif ? memifResources(compiled, pod.memif, uplink, connected) : []),
    ...podShapers(pod),
    podLink({ pod, mtu, configured: true }),
  ];
}

/** VPP punts IPv4 with options before it checks the source. Where pods enter the loop, nothing else is punted here. */
export const dropPunted = (pod: Pod, from = portName(pod)): Resource =>
  puntRedirect({ from, family: 4, path: path({ type: "drop" }) });

/** What the loop's gates would do for a pod, on a node that translates nothing. `addresses` are the uplinks'. */
export function podFilters(pod: Pod, addresses: readonly string[], link = portName(pod)): Resource[] {
  const filter = (family: Family, stages: Stage[]): Resource[] =>
    stages.length > 0 ? [vppFilter({ place: "input", family, link, stages, otherwise: "pass" })] : [];
  // VPP's own stack would drop IPv4 fragments. The pod's address is named, since the source check may run later.
  const toHost = ofFamily(pod.addresses, 4).flatMap((source) =>
    ofFamily(addresses, 4).map((address) => [match.source(hostPrefix(source)), match.destination(hostPrefix(address))]),
  );
  return [...filter(4, when("punt", toHost)), ...filter(6, screenHeaderChains())];
}

export const podPortNames = (vpp: Vpp): string[] => vpp.tagged(POD_TAG).map(({ name }) => name);
