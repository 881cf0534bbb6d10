/** The ports of further networks on a VPP node. The plugin takes their frames before VPP's own Ethernet node does. */

import { Namespace } from "../linux/namespace.ts";
import { changeLink, findLink, IFF, requireLink } from "../linux/netlink/link.ts";
import { keepVlanTags } from "../linux/nic/ethtool.ts";
import { inPod, openPod, unseenError } from "../linux/pod/link.ts";
import type { PodInterface } from "../model/network.ts";
import { interfaceTag } from "../model/network.ts";
import { mapInSlices } from "../model/slices.ts";
import type { Handler } from "../reconcile/kind.ts";
import { defineKind, handle } from "../reconcile/kind.ts";
import { DEVICE_INPUT } from "../uplink/drivers/driver.ts";
import { driverNamed } from "../uplink/drivers/index.ts";
import { parkedNic } from "../uplink/takeover/parking.ts";
import { vppFeature, vppLink, vppLinkUp } from "../vpp/link-kinds.ts";
import { createMemif, deleteMemif } from "../vpp/memif.ts";
import type { PortMode } from "../vpp/ports.ts";
import { Ports } from "../vpp/ports.ts";
import { TAG, Vpp } from "../vpp/session.ts";
import { ENCRYPTED } from "../vpp/shared-tables.ts";
import { POD_RING } from "../vpp/startup.ts";
import type { UplinkView } from "../vpp/uplink-view.ts";
import type { NetworkPorts } from "./resources.ts";

/** `of` is absent from a port that serves no interface of ours, or has lost its device. */
const networkPort = defineKind<{ name: string; of: PodInterface | undefined }>("network-port", ({ name }) => name);
const trunk = defineKind<{ link: string }>("vpp-trunk", ({ link }) => link);

const PORT_TAG = `${TAG} net`;
/** An interface's slot is added to this. */
const FIRST_SOCKET = 10_000;
/** VPP's end has this MAC, which no frame carries. */
const VPP_END = "02:ca:11:c0:fe:02";
const SWITCH = { arc: DEVICE_INPUT, node: "tapwright-switch" };

export const interfacePortName = ({ isMemif, slot }: PodInterface): string => `${isMemif ? "memnet" : "net"}${slot}`;
const socketOf = (name: string): number => FIRST_SOCKET + Number(name.slice("memnet".length));

export function vppNetworkPorts(uplinks: readonly UplinkView[]): NetworkPorts {
  return {
    wireguard: ENCRYPTED,
    ofInterface(of, mtu) {
      const link = interfacePortName(of);
      const resources = [
        networkPort({ name: link, of }),
        vppLink({ name: link, mtu, mac: VPP_END }),
        vppFeature({ link, ...SWITCH, on: true }),
        vppLinkUp({ link, up: true }),
      ];
      return { link, resources };
    },
    ofUplink(name) {
      const uplink = uplinks.find((each) => each.name === name);
      return uplink && { link: uplink.wire, mtu: uplink.mtu, resources: [trunk({ link: uplink.wire })] };
    },
  };
}

/** VPP's own taps each hold a ring of buffers, which the pool has room for only once a pod. So these are plain taps. */
export function networkPorts(vpp: Vpp, parking: Namespace, mode: PortMode): Handler {
  const ports = new Ports(vpp, parking, mode === "veth" ? mode : "plain-tap");
  const serves = (name: string, of: PodInterface): boolean =>
    vpp.interfaces.get(name)?.tag === interfaceTag(of) &&
    (of.isMemif || inPod(of, ({ netlink }) => findLink(netlink, of.ifName) !== undefined) !== false);
  return handle(networkPort, {
    list(wanted) {
      const served = new Map(Array.from(wanted, ({ name, of }) => [name, of]));
      return mapInSlices(vpp.tagged(PORT_TAG), ({ name }) => {
        const of = served.get(name);
        return { name, of: of && serves(name, of) ? of : undefined };
      });
    },
    async create({ name, of }) {
      if (!of) return;
      const port = { name, tag: interfaceTag(of), layer: 2 } as const;
      if (of.isMemif) return createMemif(vpp, of, { ...port, socket: socketOf(name), mac: VPP_END });
      const namespace = openPod(of);
      if (!namespace) throw unseenError(of);
      const linux = { namespace, name: of.ifName, mac: of.mac };
      await ports.create({ ...port, id: 0, vppMac: VPP_END, ring: POD_RING, linux }).finally(() => namespace.close());
    },
    remove: ({ name }) => (name.startsWith("memnet") ? deleteMemif(vpp, name, socketOf(name)) : ports.remove(name)),
    showCommand: ({ name }) => `vppctl show interface ${name}`,
    serial: true,
  });
}

/** An uplink with a network on it shows its frames to the switch first. It stays promiscuous until it is released. */
export function trunks(vpp: Vpp, parking: Namespace, uplinks: () => readonly UplinkView[]): Handler {
  const { api } = vpp;
  const uplinkOf = (link: string): UplinkView => uplinks().find(({ wire }) => wire === link) as UplinkView;
  const feature = (link: string): { sw_if_index: number; arc_name: string; feature_name: string } => ({
    sw_if_index: vpp.index(link),
    arc_name: driverNamed[uplinkOf(link).driver].inputArc ?? SWITCH.arc,
    feature_name: SWITCH.node,
  });
  const isOn = async (link: string): Promise<boolean> => (await api.feature_is_enabled(feature(link))).is_enabled;
  return handle(trunk, {
    list: async () =>
      (
        await Promise.all(
          uplinks().map(async ({ wire: link }) => (vpp.interfaces.has(link) && (await isOn(link)) ? { link } : [])),
        )
      ).flat(),
    async create({ link }) {
      const { position, driver } = uplinkOf(link);
      const name = parkedNic(position);
      if (driverNamed[driver].binds && findLink(parking.netlink, name)?.kind === "bond")
        throw new Error("a VLAN of a bond can be bridged only with driver: af_packet");
      // XDP sees no tag that the NIC has taken off, and the frame would then pass for one of the host's.
      if (driver === "af_xdp") parking.run(() => keepVlanTags(name));
      if (driver === "af_xdp" || driver === "af_packet")
        changeLink(parking.netlink, requireLink(parking.netlink, name), { set: IFF.PROMISC });
      else await api.sw_interface_set_promisc({ sw_if_index: vpp.index(link), promisc_on: true });
      if (!(await isOn(link))) await api.feature_enable_disable({ ...feature(link), enable: true });
    },
    remove: vpp.unlessGone(({ link }) => api.feature_enable_disable({ ...feature(link), enable: false })),
    showCommand: ({ link }) => `vppctl show interface features ${link}`,
  });
}
