/* Looks packets up in VPP's routes, so that most can skip its lookup node. */
#pragma once
#include <vnet/dpo/load_balance.h>
#include <vnet/fib/fib_table.h>
#include <vnet/fib/ip4_fib.h>
#include <vnet/fib/ip6_fib.h>

#include "../../flow/native/rewrite.h"
#include "state.h"

#define MAIN_TABLE 0
#define FIRST_GATEWAY_TABLE (1U << 30)
#define UPLINK_STEP (1U << 26)

INLINE const load_balance_t *paths_to(u32 table, const struct address *address)
{
	ip4_address_t ip4 = { .as_u32 = address->word[3] };
	ip6_address_t ip6;
	memcpy(&ip6, address, sizeof(ip6));
	return load_balance_get(is_ipv4(address) ? ip4_fib_forwarding_lookup(table, &ip4)
						 : ip6_fib_table_fwding_lookup(table, &ip6));
}

/* An uplink's one output feature is ours, which has nothing to do for a routed packet. */
INLINE bool has_work_on_output(const struct port *port, const ip_adjacency_t *neighbour)
{
	const ip_lookup_main_t *family =
		neighbour->ia_link == VNET_LINK_IP4 ? &ip4_main.lookup_main : &ip6_main.lookup_main;
	const vnet_rewrite_header_t *rewrite = &neighbour->rewrite_header;
	return rewrite->flags & VNET_REWRITE_HAS_FEATURES &&
	       (port->origin != FROM_UPLINK ||
		vnet_get_feature_count(family->output_feature_arc_index, rewrite->sw_if_index) > 1);
}

static void look_up_route(struct route *route)
{
	const load_balance_t *paths = paths_to(route->table, &route->destination);
	const dpo_id_t *first = load_balance_get_bucket_i(paths, 0);
	route->adjacency = first->dpoi_index;
	route->port = NULL;
	route->plain_mtu = 0;
	if (paths->lb_n_buckets != 1 || first->dpoi_type != DPO_ADJACENCY)
		return;
	route->neighbour = adj_get(route->adjacency);
	const vnet_rewrite_header_t *rewrite = &route->neighbour->rewrite_header;
	route->port = port_of(rewrite->sw_if_index);
	if (route->port->way && !has_work_on_output(route->port, route->neighbour))
		route->plain_mtu = rewrite->max_l3_packet_bytes;
}

/* `table` is the index of one of VPP's tables. */
INLINE const struct route *route_to(struct worker *worker, u32 table, const struct address *destination)
{
	if (UNLIKELY(!same_address(&worker->route.destination, destination) || worker->route.table != table)) {
		worker->route.destination = *destination;
		worker->route.table = table;
		look_up_route(&worker->route);
	}
	return &worker->route;
}

/* Returns the index of the table that has this id, or else that of the main one. */
INLINE u32 table_with(u32 id, bool v4)
{
	u32 table = fib_table_find(v4 ? FIB_PROTOCOL_IP4 : FIB_PROTOCOL_IP6, id);
	return table == ~0U ? MAIN_TABLE : table;
}

INLINE const u32 *ruled_route_to(const struct address *destination)
{
	return UNLIKELY(tables[TABLE_ruled_routes].rows.count) ? ruled_route_for(destination) : NULL;
}

/* For a packet to the outside that Linux has not routed. */
INLINE u32 table_for_outside(const struct address *destination)
{
	const u32 *id = ruled_route_to(destination);
	return id ? table_with(*id, is_ipv4(destination)) : MAIN_TABLE;
}

/* For a packet that goes to a peer's address `to` by VXLAN, or to its pod by a direct path. */
INLINE u32 table_for_peer(const struct peer *peer, const struct address *to)
{
	return UNLIKELY(peer->link) ? table_with(peer->link, is_ipv4(to)) : MAIN_TABLE;
}

/* For the outer packet of any tunnel. */
INLINE u32 table_for_node(const struct address *address)
{
	const struct node *node = find_nodes(address);
	return node ? table_for_peer(&node->tunnel, address) : MAIN_TABLE;
}

/* For a frame of the host's, whose MAC may stand for a gateway. See uplink/mirror/policy-gateways.ts. */
INLINE u32 table_for_frame(const vlib_buffer_t *buffer, const struct port *port, bool v4)
{
	const u8 *mac = buffer->data + vnet_buffer(buffer)->l2_hdr_offset;
	return table_with(
		(net32(get32(mac + 2)) + port->link * UPLINK_STEP) % FIRST_GATEWAY_TABLE + FIRST_GATEWAY_TABLE, v4);
}

INLINE struct memif_key memif_key_of(const struct address *pod, u8 protocol, __be16 port)
{
	return (struct memif_key){ 8 * (sizeof(struct memif_key) - sizeof(u32)), *pod, 0, protocol, port };
}

static void look_up_diversion(struct diversion *diversion)
{
	const u32 *id = find_memif_ports(&diversion->key);
	diversion->table = id ? table_with(*id, is_ipv4(&diversion->key.pod)) : MAIN_TABLE;
}

/* A pod's memif shares its addresses with the tun, and gets the packets for the ports that the pod has listed. */
INLINE u32 table_for_pod(struct worker *worker, const struct address *pod, u8 protocol, __be16 port)
{
	struct memif_key *last = &worker->diversion.key;
	if (LIKELY(!tables[TABLE_memif_ports].rows.count))
		return MAIN_TABLE;
	if (UNLIKELY(!same_address(&last->pod, pod) || last->port != port || last->protocol != protocol)) {
		*last = memif_key_of(pod, protocol, port);
		look_up_diversion(&worker->diversion);
	}
	return worker->diversion.table;
}

INLINE struct address destination_in(const u8 *ip, bool v4)
{
	struct address address = from_ipv4(get32(ip + offsetof(struct ipv4_header, destination)));
	if (!v4)
		memcpy(&address, ip + offsetof(struct ipv6_header, destination), sizeof(address));
	return address;
}

INLINE void output_by(struct worker *worker, const struct route *route, u32 index, vlib_buffer_t *buffer, bool v4)
{
	if (LIKELY(route->port)) {
		vnet_buffer(buffer)->ip.adj_index[VLIB_TX] = route->adjacency;
		return output(worker, index, v4 ? NEXT_REWRITE4 : NEXT_REWRITE6);
	}
	/* The lookup takes this for the index of a table. */
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = route->table;
	output(worker, index, v4 ? NEXT_LOOKUP4 : NEXT_LOOKUP6);
}

INLINE void output_by_routes(struct worker *worker, u32 table, u32 index, vlib_buffer_t *buffer, bool v4)
{
	struct address destination = destination_in(vlib_buffer_get_current(buffer), v4);
	output_by(worker, route_to(worker, table, &destination), index, buffer, v4);
}

/* Sends a plain packet by the worker's route. As a rule it can skip VPP's rewrite node. */
INLINE void output_plain(struct worker *worker, u32 index, vlib_buffer_t *buffer, bool v4)
{
	const struct route *route = &worker->route;
	u8 *ip = vlib_buffer_get_current(buffer);
	if (UNLIKELY(buffer->current_length > route->plain_mtu || worker->needs_rewrite_node))
		return output_by(worker, route, index, buffer, v4);
	const vnet_rewrite_header_t *rewrite = &route->neighbour->rewrite_header;
	if (!(buffer->flags & VNET_BUFFER_F_LOCALLY_ORIGINATED))
		decrement_ttl(ip, v4);
	vnet_rewrite_one_header(*route->neighbour, ip, ETHERNET_HEADER);
	vlib_buffer_advance(buffer, -(word)rewrite->data_bytes);
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = rewrite->sw_if_index;
	output(worker, index, route->port->next[v4]);
}
