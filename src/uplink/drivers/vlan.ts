/**
 * A VLAN whose lower link is bound to VPP. The uplink is a sub-interface of that link's port. All the port's other frames
 * pass as they are to a tap in the lower link's place, and back.
 */
import { service as interfaces } from "../../../vpp-api/generated/interface.ts";
import { service as l2 } from "../../../vpp-api/generated/l2.ts";
import { IfStatusFlags } from "../../../vpp-api/generated/types.ts";
import type { Vpp } from "../../vpp/session.ts";

const operations = {
  create_vlan_subif: interfaces.create_vlan_subif,
  sw_interface_set_l2_xconnect: l2.sw_interface_set_l2_xconnect,
};

/** Returns the sub-interface, which VPP names after the port and the VLAN. */
export async function addVlanOnPort(vpp: Vpp, port: number, vlan_id: number, tap: number): Promise<number> {
  const api = vpp.client.service(operations);
  await api.sw_interface_set_l2_xconnect({ rx_sw_if_index: port, tx_sw_if_index: tap, enable: true });
  await api.sw_interface_set_l2_xconnect({ rx_sw_if_index: tap, tx_sw_if_index: port, enable: true });
  // A sub-interface cannot come up before its port.
  await vpp.api.sw_interface_set_flags({ sw_if_index: port, flags: IfStatusFlags.IF_STATUS_API_FLAG_ADMIN_UP });
  return (await api.create_vlan_subif({ sw_if_index: port, vlan_id })).sw_if_index;
}
