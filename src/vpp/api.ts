/** The messages that the agent uses. Only these are checked against VPP, so a change in any other is harmless. */

import { service as afPacket } from "../../vpp-api/generated/af_packet.ts";
import { service as arp } from "../../vpp-api/generated/arp.ts";
import { service as classify } from "../../vpp-api/generated/classify.ts";
import { service as feature } from "../../vpp-api/generated/feature.ts";
import { service as fib } from "../../vpp-api/generated/fib.ts";
import { service as interfaces } from "../../vpp-api/generated/interface.ts";
import { service as ip } from "../../vpp-api/generated/ip.ts";
import { service as neighbour } from "../../vpp-api/generated/ip_neighbor.ts";
import { service as l2 } from "../../vpp-api/generated/l2.ts";
import { service as memif } from "../../vpp-api/generated/memif.ts";
import { service as punt } from "../../vpp-api/generated/punt.ts";
import { service as tap } from "../../vpp-api/generated/tapv2.ts";
import { service as vlib } from "../../vpp-api/generated/vlib.ts";
import { service as vpe } from "../../vpp-api/generated/vpe.ts";
import { service as wireguard } from "../../vpp-api/generated/wireguard.ts";
import { core, type Methods, type Service } from "../../vpp-api/index.ts";
import { service as tapwright } from "./generated/tapwright.ts";

function pick<S extends Service, Name extends keyof S>(service: S, ...names: Name[]): Pick<S, Name> {
  return Object.fromEntries(names.map((name) => [name, service[name]])) as Pick<S, Name>;
}

export const CORE_OPERATIONS = {
  ...pick(core, "control_ping"),
  ...pick(vpe, "show_version"),
  ...pick(vlib, "add_node_next", "cli_inband", "get_node_index", "show_threads"),
  ...pick(arp, "proxy_arp_add_del", "proxy_arp_dump"),
  ...pick(feature, "feature_enable_disable", "feature_is_enabled"),
  ...pick(fib, "fib_source_add", "fib_source_dump"),
  ...pick(l2, "l2_patch_add_del"),
  ...pick(punt, "set_punt"),
  ...pick(neighbour, "ip_neighbor_add_del", "ip_neighbor_dump", "ip_neighbor_config", "ip_neighbor_config_get"),
  ...pick(
    classify,
    "classify_add_del_table",
    "classify_add_del_session",
    "classify_table_ids",
    "classify_table_info",
    "classify_session_dump",
    "output_acl_set_interface",
    "punt_acl_add_del",
    "punt_acl_get",
  ),
  ...pick(
    interfaces,
    "create_loopback_instance",
    "delete_loopback",
    "hw_interface_set_mtu",
    "want_interface_events",
    "sw_interface_event",
    "sw_interface_dump",
    "sw_interface_set_flags",
    "sw_interface_set_mtu",
    "sw_interface_set_mac_address",
    "sw_interface_add_del_mac_address",
    "sw_interface_set_promisc",
    "sw_interface_set_rx_mode",
    "sw_interface_set_interface_name",
    "sw_interface_tag_add_del",
    "sw_interface_add_del_address",
    "sw_interface_set_unnumbered",
  ),
  ...pick(
    ip,
    "ip_address_dump",
    "ip_unnumbered_dump",
    "ip_table_add_del",
    "ip_table_dump",
    "ip_route_add_del_v2",
    "ip_route_v2_dump",
    "ip_route_lookup_v2",
    "ip_mroute_add_del",
    "ip_mroute_dump",
    "add_del_ip_punt_redirect_v2",
    "ip_punt_redirect_v2_dump",
    "ip_local_reass_enable_disable",
    "ip_local_reass_get",
    "sw_interface_ip6_enable_disable",
    "sw_interface_ip6_set_link_local_address",
    "sw_interface_ip6_get_link_local_address",
  ),
};

/** By the plugin that serves them. */
export const PLUGIN_OPERATIONS = {
  af_packet: pick(afPacket, "af_packet_create_v3", "af_packet_delete", "af_packet_dump"),
  memif: pick(memif, "memif_socket_filename_add_del_v2", "memif_create_v2", "memif_delete", "memif_dump"),
  tap: pick(tap, "tap_create_v3", "tap_delete_v2"),
  tapwright,
  wireguard: pick(
    wireguard,
    "wireguard_interface_create",
    "wireguard_interface_delete",
    "wireguard_interface_dump",
    "wireguard_peer_add",
    "wireguard_peer_remove",
    "wireguard_peers_dump",
  ),
};

export const OPERATIONS = {
  // Only the commands that diagnose a node use these, so a VPP that lacks them still runs it.
  ...pick(interfaces, "pcap_trace_on", "pcap_trace_off"),
  ...CORE_OPERATIONS,
  ...PLUGIN_OPERATIONS.af_packet,
  ...PLUGIN_OPERATIONS.memif,
  ...PLUGIN_OPERATIONS.tap,
  ...PLUGIN_OPERATIONS.tapwright,
  ...PLUGIN_OPERATIONS.wireguard,
};

export type Api = Methods<typeof OPERATIONS>;
