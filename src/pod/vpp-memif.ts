/**
 * A pod's memif port. It shares the pod's addresses with the tun, so its routes are in a table of their own. The plugin
 * looks a packet up there if its port is one of those that the pod has listed.
 */

import { IfStatusFlags, RxMode } from "../../vpp-api/generated/types.ts";
import { type Fields, LAYOUTS } from "../flow/layouts.ts";
import { rowHandler, rowKind } from "../flow/row-kind.ts";
import type { Tables } from "../flow/table.ts";
import { u32 } from "../linux/netlink/attributes.ts";
import { FAMILIES } from "../model/address.ts";
import { type Memif, POD_MAC, type Pod, podTag } from "../model/pod.ts";
import { blocksOf } from "../model/prefixes.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { corePort } from "../vpp/core-port-kind.ts";
import { vppFeature, vppLink, vppLinkUp, vppUnnumbered } from "../vpp/link-kinds.ts";
import { createMemif, deleteMemif } from "../vpp/memif.ts";
import { path } from "../vpp/paths.ts";
import { vppNeighbour, vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import type { CompiledPod } from "./compile.ts";

const BY_MEMIF = 7434;
const MEMIF_TAG = `${TAG} memif`;
/** Applications that were written for Calico VPP have this MAC. */
const APPLICATION_MAC = "02:00:00:00:00:01";
/** A pod's slot is added to this. */
const FIRST_SOCKET = 7400;
/** The bits of a key that come before its port. */
const BEFORE_PORT = 144;

const RX_MODES = {
  polling: RxMode.RX_MODE_API_POLLING,
  interrupt: RxMode.RX_MODE_API_INTERRUPT,
  adaptive: RxMode.RX_MODE_API_ADAPTIVE,
} as const;

/** `pod` is absent from a port that serves no pod of ours. */
const memifPort = defineKind<{ name: string; pod: Pod | undefined }>("memif-port", ({ name }) => name);

export const memifName = ({ slot }: Pod): string => `memif${slot}`;
const slotOf = (name: string): number => Number(name.slice("memif".length));
const tagOf = (pod: Pod): string => podTag(pod).replace(`${TAG} pod`, MEMIF_TAG);

export const memifNames = (vpp: Vpp): string[] => vpp.tagged(MEMIF_TAG).map(({ name }) => name);

export const memifTables = (): Resource[] => FAMILIES.map((family) => vppTable({ id: BY_MEMIF, family }));

const portsRow = rowKind<number, Fields<"memif_key">>(
  "memif_ports",
  ({ pod, protocol, port, length }) => `${pod} protocol ${protocol} ports ${port}/${length - BEFORE_PORT}`,
);

export const memifPortsHandler = (tables: Tables): Handler =>
  rowHandler(portsRow, tables, {
    keys: { write: LAYOUTS.memif_key.pack, read: (bytes) => LAYOUTS.memif_key.read(bytes) },
    bytesOf: u32,
  });

/** The ranges may overlap. */
function portRows(pod: string, { ports }: Memif): Resource[] {
  const rows = ports.flatMap(({ protocol, first, last }) =>
    Array.from(blocksOf([BigInt(first), BigInt(last)], 16), ([start, length]) => ({
      key: { length: BEFORE_PORT + length, pod, unused: 0, protocol, port: Number(start) },
      value: BY_MEMIF,
    })),
  );
  return Array.from(new Map(rows.map((row) => [portsRow.key(row), row])).values(), (row) => portsRow(row));
}

export function memifResources({ pod, mtu, routes }: CompiledPod, memif: Memif, uplink: string): Resource[] {
  const [link, ethernet] = [memifName(pod), memif.layer === 2];
  const arp = (node: string, on: boolean): Resource => vppFeature({ link, arc: "arp", node, on });
  return [
    memifPort({ name: link, pod }),
    corePort({ link, origin: "pod", number: pod.slot }),
    vppLink({ name: link, mtu, mac: ethernet ? POD_MAC : undefined }),
    vppLinkUp({ link, up: true }),
    vppUnnumbered({ link, uses: uplink }),
    // The node that answers for VPP's own addresses would drop the request, since the pod is on no subnet of theirs.
    ...(ethernet ? [arp("arp-reply", false), arp("arp-proxy", true)] : []),
    ...routes.flatMap(({ address, prefix }) => [
      ...(ethernet ? [vppNeighbour({ link, address, mac: APPLICATION_MAC, routed: false })] : []),
      vppRoute({ table: BY_MEMIF, prefix, paths: [path({ link })] }),
      ...portRows(address, memif),
    ]),
  ];
}

export class MemifPorts {
  readonly #vpp: Vpp;
  readonly #wanted = new Map<string, Memif>();

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  handler(): Handler {
    const vpp = this.#vpp;
    const read = ({ name, pod }: Parameters<typeof memifPort>[0]): Parameters<typeof memifPort>[0] => {
      const serves = pod?.memif && vpp.interfaces.get(name)?.tag === tagOf(pod);
      if (serves) this.#wanted.set(name, pod.memif);
      return { name, pod: serves ? pod : undefined };
    };
    return handle(memifPort, {
      list(wanted) {
        const pods = new Map(Array.from(wanted, ({ name, pod }) => [name, pod]));
        return memifNames(vpp).map((name) => read({ name, pod: pods.get(name) }));
      },
      create: ({ name, pod }) => pod?.memif && this.#create(name, pod, pod.memif),
      remove: ({ name }) => this.#remove(name),
      showCommand: ({ name }) => `vppctl show memif ${name}`,
      serial: true,
    });
  }

  /** VPP makes a port's queues when its application connects, and polls them until it is told otherwise. */
  async linkChanged(sw_if_index: number, flags: number): Promise<void> {
    const { rxMode = "polling" } = this.#wanted.get(this.#vpp.name(sw_if_index) ?? "") ?? {};
    if (rxMode !== "polling" && flags & IfStatusFlags.IF_STATUS_API_FLAG_LINK_UP)
      await this.#vpp.api.sw_interface_set_rx_mode({ sw_if_index, mode: RX_MODES[rxMode] });
  }

  async #create(name: string, pod: Pod, memif: Memif): Promise<void> {
    const port = { name, tag: tagOf(pod), socket: FIRST_SOCKET + pod.slot, layer: memif.layer, mac: POD_MAC };
    await createMemif(this.#vpp, pod, port);
    this.#wanted.set(name, memif);
  }

  async #remove(name: string): Promise<void> {
    await deleteMemif(this.#vpp, name, FIRST_SOCKET + slotOf(name));
    this.#wanted.delete(name);
  }
}
