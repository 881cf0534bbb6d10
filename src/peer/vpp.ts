/** A VPP node's side of the overlay: one Ethernet-mode VXLAN tunnel for each peer. */
import { createHash } from "node:crypto";
import { familyOf } from "../model/address.ts";
import { type Tunnel, tunnelAddress } from "../model/cluster.ts";
import type { Config } from "../model/settings.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { vppLink, vppUnnumbered } from "../vpp/link-kinds.ts";
import { path } from "../vpp/paths.ts";
import { vppNeighbour, vppRoute } from "../vpp/route-kinds.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { fromAddress, NONE, toAddress, unlessRefused } from "../vpp/wire.ts";

interface VppTunnel {
  readonly name: string;
  readonly local: string;
  readonly remote: string;
  readonly vni: number;
  readonly port: number;
}

const vppTunnel = defineKind<VppTunnel>("vpp-tunnel", ({ name }) => name);

/** VPP's names hold 63 bytes. */
export function tunnelName(peer: string): string {
  return `vxlan-${peer.length <= 56 ? peer : `${peer.slice(0, 44)}-${createHash("sha256").update(peer).digest("hex").slice(0, 12)}`}`;
}

export function vppTunnels(vpp: Vpp): Handler {
  const { api } = vpp;
  const ends = ({ local, remote, vni, port }: VppTunnel): object => ({
    src_address: toAddress(local),
    dst_address: toAddress(remote),
    src_port: port,
    dst_port: port,
    mcast_sw_if_index: NONE,
    vni,
  });
  const remove = (spec: VppTunnel): Promise<unknown> =>
    unlessRefused(api.vxlan_add_del_tunnel_v3({ ...ends(spec), is_add: false }));
  return handle(vppTunnel, {
    async list() {
      const rows = await api.vxlan_tunnel_v2_dump({ sw_if_index: NONE }).toArray();
      return rows.flatMap(({ sw_if_index, src_address, dst_address, vni, dst_port }) => {
        const name = vpp.name(sw_if_index);
        return name
          ? { name, local: fromAddress(src_address), remote: fromAddress(dst_address), vni, port: dst_port }
          : [];
      });
    },
    async create(spec) {
      // The default, l2-input, drops frames on a tunnel that is in no bridge.
      const next = await api.add_node_next({
        node_name: `vxlan${familyOf(spec.local)}-input`,
        next_name: "ethernet-input",
      });
      const add = (): Promise<{ sw_if_index: number }> =>
        api.vxlan_add_del_tunnel_v3({ ...ends(spec), decap_next_index: next.next_index });
      // An agent that was killed before it tagged the tunnel has left it in the way.
      let created = await unlessRefused(add());
      if (!created) {
        await remove(spec);
        created = await add();
      }
      await vpp.adopt(created.sw_if_index, spec.name, `${TAG} peer`);
    },
    async remove(spec) {
      await remove(spec);
      vpp.forget(spec.name);
    },
    showCommand: () => "vppctl show vxlan tunnel",
    // A renamed peer keeps its address, and VPP allows one tunnel to it.
    removeFirst: true,
  });
}

export function peerResources(
  config: Config,
  { peer, local, remote }: Tunnel,
  uplink: string,
  mtu: number,
): Resource[] {
  const link = tunnelName(peer.name);
  return [
    vppTunnel({ name: link, local, remote, vni: config.overlay.vni, port: config.overlay.port }),
    vppLink({ name: link, mtu, mac: config.self.mac, up: true }),
    vppUnnumbered({ link, uses: uplink }),
    ...peer.podCidrs.flatMap((prefix) => [
      vppNeighbour({ link, address: tunnelAddress(prefix), mac: peer.mac, routed: false }),
      vppRoute({ table: 0, prefix, paths: [path({ link, gateway: tunnelAddress(prefix) })] }),
    ]),
  ];
}
