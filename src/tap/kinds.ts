import { formatAddress } from "../../vpp-api/index.ts";
import { Namespace } from "../linux/namespace.ts";
import { findLink, type Link } from "../linux/netlink/link.ts";
import { isPermanent, listNeighbours, putNeighbour } from "../linux/netlink/neighbour.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { Ports } from "../vpp/ports.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { HOST_RING } from "../vpp/startup.ts";
import { tapMac } from "../vpp/uplink-view.ts";

export const hostPort = defineKind<{ position: number; name: string }>("host-port", ({ name }) => name);
/** VPP answers the host's ARP requests for every address in this range. */
export const proxyArp = defineKind<{ first: string; last: string }>(
  "vpp-proxy-arp",
  ({ first, last }) => `${first}-${last}`,
);
/** A destination MAC that a veth port lets in besides its own. A real tap lets in all. */
export const acceptedMac = defineKind<{ link: string; mac: string }>(
  "vpp-accepted-mac",
  ({ link, mac }) => `${mac} on ${link}`,
);

const HOST_TAG = `${TAG} host`;
/** Past the pods' ids, of which tap0 leaves 1 upwards free. */
const EXTRA_TAP_IDS = 8000;

/** Where a host tap is, or is to be made. */
export interface TapSite {
  readonly parking: Namespace;
  readonly parkedName: string;
  readonly mac: string;
  readonly standing: Link | undefined;
  readonly offloads: boolean;
}

export function hostPorts(vpp: Vpp, ports: Ports, site: (position: number) => TapSite): Handler {
  const { netlink } = Namespace.own;
  return handle(hostPort, {
    list: () => vpp.tagged(HOST_TAG).map(({ name, rest }) => ({ position: Number(rest), name })),
    async create({ position, name }) {
      const { parking, parkedName, mac, standing, offloads } = site(position);
      const linux = standing
        ? { namespace: Namespace.own, name: standing.name, mac }
        : { namespace: parking, name: parkedName, mac };
      // On attaching, VPP sets the tap's MAC again, and that makes Linux drop even its static neighbours.
      const statics = listNeighbours(netlink).filter((each) => each.link === standing?.index && isPermanent(each));
      const id = position === 0 ? 0 : EXTRA_TAP_IDS + position;
      await ports.create({
        name,
        id,
        tag: `${HOST_TAG} ${position}`,
        layer: 2,
        vppMac: tapMac(position),
        ring: HOST_RING,
        offloads,
        linux,
      });
      if (standing && findLink(netlink, standing.index)) for (const each of statics) putNeighbour(netlink, each);
    },
    // Removing the port would take the host's interface with it. Only a hand-back does that.
    remove: () => {},
    showCommand: ({ name }) => `vppctl show interface ${name}`,
    serial: true,
  });
}

export function proxyArps({ api }: Vpp): Handler {
  const change = (is_add: boolean) => (spec: { first: string; last: string }) =>
    api.proxy_arp_add_del({ is_add, proxy: { low: spec.first, hi: spec.last } });
  return handle(proxyArp, {
    // Ours span nearly all addresses, so no one else could have a use for another in this table.
    async list() {
      const rows = await api.proxy_arp_dump().toArray();
      return rows.flatMap(({ proxy }) =>
        proxy.table_id === 0 ? { first: formatAddress(proxy.low), last: formatAddress(proxy.hi) } : [],
      );
    },
    create: change(true),
    remove: change(false),
    showCommand: () => "vppctl show arp proxy",
  });
}

/** VPP has no dump of these. Adding one again is harmless, so each agent adds them once. */
export function acceptedMacs(vpp: Vpp, assumePresent: boolean): Handler {
  type Spec = Parameters<typeof acceptedMac>[0];
  const added = new Map<string, Spec>();
  const change = (is_add: number, { link, mac }: Spec): Promise<unknown> =>
    vpp.api.sw_interface_add_del_mac_address({ is_add, sw_if_index: vpp.index(link), addr: mac });
  return handle(acceptedMac, {
    list: (wanted) => (assumePresent ? [...wanted] : [...added.values()]),
    async create(spec) {
      await change(1, spec);
      added.set(acceptedMac.key(spec), spec);
    },
    async remove(spec) {
      await change(0, spec);
      added.delete(acceptedMac.key(spec));
    },
    showCommand: ({ link }) => `vppctl show interface secondary-mac-address ${link}`,
  });
}
