/** How the host and the pods reach VPP. */

import { closeSync, openSync } from "node:fs";
import { RxMode, TapFlags } from "../../vpp-api/generated/types.ts";
import { SystemError } from "../linux/libc.ts";
import type { Namespace } from "../linux/namespace.ts";
import { changeLink, createVeth, deleteLink, findLink, IFF, type Link, requireLink } from "../linux/netlink/link.ts";
import { keepOnlyPlainOffloads, turnOffOffloads } from "../linux/nic/ethtool.ts";
import { isUnderNetworkManager } from "../linux/nic/network-managers.ts";
import { macToBytes } from "../model/address.ts";
import { createAfPacket, deleteAfPacket } from "./af-packet.ts";
import { unpinVhostThreads } from "./cpus.ts";
import type { Vpp } from "./session.ts";
import { ignoringRefusal } from "./wire.ts";

/**
 * VPP's own taps and tuns need vhost-net. Without it the plugin serves plain taps. A veth, which VPP reads with af_packet,
 * is for where there can be no tap at all.
 */
export type PortMode = "tap" | "plain-tap" | "veth";

export interface PortModes {
  readonly host: PortMode;
  readonly pods: PortMode;
}

/** VPP's own MTU for the interface is what limits packets, so the veth ends that only VPP sees never do. */
export const UNLIMITED_MTU = 65535;

const MAX_FRAMES = 512;

function canOpen(device: string): boolean {
  try {
    closeSync(openSync(device, "r+"));
    return true;
  } catch {
    return false;
  }
}

export function availablePortMode(): PortMode {
  if (!canOpen("/dev/net/tun")) return "veth";
  return canOpen("/dev/vhost-net") ? "tap" : "plain-tap";
}

export function choosePortModes(uplinks: readonly Link[]): PortModes {
  const pods = availablePortMode();
  return { pods, host: uplinks.some(isUnderNetworkManager) ? "veth" : pods };
}

export interface Port {
  /** In VPP, and of the veth end that VPP reads. */
  readonly name: string;
  /** Taps and tuns share one range of ids. */
  readonly id: number;
  readonly tag: string;
  readonly layer: 2 | 3;
  readonly vppMac: string;
  readonly ring: number;
  /** Whether Linux may leave checksums and segmentation to VPP. By default it may. */
  readonly offloads?: boolean;
  readonly linux: { readonly namespace: Namespace; readonly name: string; readonly mac: string };
}

export class Ports {
  readonly mode: PortMode;
  readonly #vpp: Vpp;
  readonly #parking: Namespace;
  readonly #threads = new Set<string>();

  constructor(vpp: Vpp, parking: Namespace, mode: PortMode) {
    this.#vpp = vpp;
    this.#parking = parking;
    this.mode = mode;
  }

  /** Takes up the Linux device that an earlier VPP left, with its addresses, or else makes it. */
  async create(port: Port): Promise<void> {
    try {
      const sw_if_index = await this.#attach(port);
      if (port.offloads === false) port.linux.namespace.run(() => turnOffOffloads(port.linux.name));
      await this.#vpp.adopt(sw_if_index, port.name, port.tag);
    } catch (error) {
      // The first error is the one to report. What this leaves, the next `create` clears.
      await this.#detach(port.name).catch(() => {});
      throw error;
    }
  }

  /** The Linux device goes too. */
  async remove(name: string): Promise<void> {
    await this.#detach(name);
    this.#vpp.forget(name);
    deleteLink(this.#parking.netlink, name);
  }

  #attach(port: Port): Promise<number> {
    if (this.mode === "tap") return this.#createTap(port);
    return this.mode === "plain-tap" ? this.#createPlainTap(port) : this.#createVeth(port);
  }

  async #detach(name: string): Promise<void> {
    if (this.mode === "veth") return deleteAfPacket(this.#vpp, name);
    const sw_if_index = this.#vpp.interfaces.get(name)?.sw_if_index ?? (await this.#vpp.find(name));
    const remove = this.mode === "tap" ? this.#vpp.api.tap_delete_v2 : this.#vpp.api.tapwright_tap_delete;
    if (sw_if_index !== undefined) await ignoringRefusal(["INVALID_SW_IF_INDEX"], remove({ sw_if_index }));
  }

  async #createTap({ name, id, layer, vppMac, ring, linux }: Port): Promise<number> {
    const { api } = this.#vpp;
    await this.#detach(name);
    const found = findLink(linux.namespace.netlink, linux.name);
    if (found && found.kind !== "tun") deleteLink(linux.namespace.netlink, found.index);
    // Persistent, so that the device keeps its addresses and its connections while VPP restarts.
    const flags = TapFlags.TAP_API_FLAG_PERSIST | TapFlags.TAP_API_FLAG_ATTACH | TapFlags.TAP_API_FLAG_GSO;
    const { sw_if_index } = await api.tap_create_v3({
      id,
      tap_flags: flags | (layer === 3 ? TapFlags.TAP_API_FLAG_TUN : 0),
      use_random_mac: false,
      mac_address: vppMac,
      // One for each thread. From 26.10 on, 1 makes a device of another kind, which cannot be attached to this one.
      num_tx_queues: 0,
      rx_ring_sz: ring,
      tx_ring_sz: ring,
      host_namespace_set: true,
      host_namespace: linux.namespace.path,
      host_if_name_set: true,
      host_if_name: linux.name,
      host_mac_addr_set: true,
      host_mac_addr: linux.mac,
    });
    await api.sw_interface_set_rx_mode({ sw_if_index, mode: RxMode.RX_MODE_API_INTERRUPT });
    unpinVhostThreads((await api.control_ping()).vpe_pid, this.#threads);
    // The host addresses link-local and static neighbours by their real MACs.
    if (layer === 2) await api.sw_interface_set_promisc({ sw_if_index, promisc_on: true });
    return sw_if_index;
  }

  /** A pod's is an Ethernet device too, without ARP. */
  async #createPlainTap({ name, layer, vppMac, linux }: Port): Promise<number> {
    const { netlink, path } = linux.namespace;
    await this.#detach(name);
    const found = findLink(netlink, linux.name);
    if (found && (found.kind !== "tun" || found.flags & IFF.POINTOPOINT)) deleteLink(netlink, found.index);
    const request = { mac_address: macToBytes(vppMac), host_namespace: path, host_if_name: linux.name };
    const { sw_if_index, tap_errno } = await this.#vpp.api.tapwright_tap_create(request);
    if (tap_errno) throw new SystemError(`make the tap ${linux.name}`, tap_errno);
    // The name comes first, since an attempt that is cut short is found by it.
    await this.#vpp.api.sw_interface_set_interface_name({ sw_if_index, name });
    const link = requireLink(netlink, linux.name);
    if (link.mac !== linux.mac) changeLink(netlink, link, { mac: linux.mac, set: layer === 3 ? IFF.NOARP : 0 });
    return sw_if_index;
  }

  async #createVeth({ name, layer, vppMac, ring, linux }: Port): Promise<number> {
    const { netlink } = this.#parking;
    let near = findLink(netlink, name);
    if (!near || !findLink(linux.namespace.netlink, linux.name)) {
      deleteLink(netlink, name);
      deleteLink(linux.namespace.netlink, linux.name);
      const far = { name: linux.name, mac: linux.mac, namespace: linux.namespace, set: layer === 3 ? IFF.NOARP : 0 };
      near = createVeth(netlink, { name, mtu: UNLIMITED_MTU }, far);
    }
    linux.namespace.run(() => keepOnlyPlainOffloads(linux.name));
    changeLink(netlink, near, { set: IFF.UP });
    return createAfPacket(this.#vpp, this.#parking, { link: name, mac: vppMac, frames: Math.min(ring, MAX_FRAMES) });
  }
}
