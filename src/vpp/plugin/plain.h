/*
 * Most packets are plain: TCP or UDP of a known flow, in one buffer, on their way to a pod, a tunnel or the wire. This
 * does for those what receive.h would, in far fewer steps. It leaves every other packet untouched.
 */
#pragma once
#include "../../flow/core/decide.h"
#include "send.h"

#define NOT_PLAIN 0

/* What a frame's packets share. */
struct batch {
	struct flow_shape shape;
	const struct bucket *index;
	struct flow *flows;
	struct log_entry *log;
	u32 now, pod_mtu, uplink_mtu;
	__be16 overlay_port, wireguard_port;
};

INLINE struct ends ends_of(const u8 *ip, bool v4)
{
	const u8 *addresses = ip + addresses_at(v4), *ports = ip + plain_header_size(v4);
	struct ends ends = { from_ipv4(get32(addresses)), from_ipv4(get32(addresses + 4)), get16(ports),
			     get16(ports + 2) };
	if (!v4)
		memcpy(&ends, addresses, 2 * sizeof(struct address));
	return ends;
}

/* Returns the hash of the flow of a packet that has `size` bytes to lie in, or NOT_PLAIN. */
INLINE u64 hash_if_plain(const u8 *ip, u32 size, bool v4, const struct batch *batch)
{
	u32 length = length_of(ip, v4), header_size = plain_header_size(v4);
	u8 protocol = protocol_of(ip, v4);
	struct ends ends = ends_of(ip, v4);
	if (UNLIKELY(length > size || (v4 ? !is_whole_ipv4(ip) : is_ipv4(&ends.source))))
		return NOT_PLAIN;
	bool is_tunnels =
		ends.destination_port == batch->overlay_port || ends.destination_port == batch->wireguard_port;
	if (UNLIKELY(protocol == PROTOCOL_UDP ? length < header_size + UDP_HEADER || is_tunnels
					      : protocol != PROTOCOL_TCP || length < header_size + TCP_HEADER))
		return NOT_PLAIN;
	return hash_ends(&ends, protocol, batch->shape.seed);
}

/* A node that has not yet been noted for what it is, and a forwarded flow, take the long way. */
static u32 way_of_sender(const u8 *outer, const struct settings *settings)
{
	static const u8 datapath_mac[] = DATAPATH_MAC;
	struct ends ends = ends_of(outer, true);
	struct arrival arrival = { .origin = FROM_TUNNEL, .sender = ends.source };
	const struct node *node = find_nodes(&ends.source);
	u32 vni = net32(get32(outer + OUTER_HEADERS - ETHERNET_HEADER - 4)) >> 8;
	if (!settings->overlay_failsafe || accept_sender(&arrival, node, vni, settings) || arrival.is_forwarded ||
	    !same_address(&ends.destination, &node->tunnel.local))
		return 0;
	return node->forwards == !memcmp(outer + OUTER_HEADERS - 8, datapath_mac, sizeof(datapath_mac))
		       ? way_of(&arrival)
		       : 0;
}

/* Returns the way of the inner packet, if the outer headers are those of a peer and ask for nothing. Otherwise zero. */
INLINE u32 way_if_wrapped(struct worker *worker, const vlib_buffer_t *buffer, const struct batch *batch)
{
	const u8 *outer = buffer->data + buffer->current_data, *udp = outer + sizeof(struct ipv4_header);
	const u8 *inner = outer + OUTER_HEADERS;
	u32 length = length_of(outer, true), rest = length - sizeof(struct ipv4_header);
	bool v4 = inner[0] >> 4 == 4;
	if (get16(udp + 2) != batch->overlay_port || protocol_of(outer, true) != PROTOCOL_UDP ||
	    !is_whole_ipv4(outer) || port_of(vnet_buffer(buffer)->sw_if_index[VLIB_RX])->origin != FROM_UPLINK ||
	    is_checksum_pending(buffer) || length != buffer->current_length ||
	    length != OUTER_HEADERS + length_of(inner, v4) || ecn_of(outer, true) == ECN_CONGESTED)
		return 0;
	if (get16(udp + 4) != net16(rest) || get32(udp + UDP_HEADER) != VXLAN_HAS_VNI || inner[-ETHERNET_HEADER] & 1 ||
	    get16(inner - 2) != net16(v4 ? ETHERTYPE_IPV4 : ETHERTYPE_IPV6) ||
	    (v4 ? fold(sum_of(inner, sizeof(struct ipv4_header))) : inner[0] >> 4 != 6))
		return 0;
	if (get16(udp + UDP_CHECKSUM_AT) &&
	    fold(pseudo_header_sum(outer, true, PROTOCOL_UDP, rest) + sum_of(udp, rest)))
		return 0;
	struct sender sender = { get64(outer + addresses_at(true)), get32(udp + UDP_HEADER + 4) };
	if (UNLIKELY(sender.addresses != worker->sender.addresses || sender.vni != worker->sender.vni)) {
		sender.way = way_of_sender(outer, worker->settings);
		worker->sender = sender;
	}
	return worker->sender.way;
}

/* Returns the place that the first bucket suggests for a hash, or NOWHERE. */
INLINE i32 likely_place(u64 hash, const struct batch *batch)
{
	const u32 *entries = batch->index[bucket_number(hash, 0, &batch->shape)].entries;
	for (int i = 0; i < BUCKET_SIZE; i++)
		if (LIKELY(entries[i] >> TAG_SHIFT == tag_of(hash) && entries[i]))
			return (entries[i] & ENTRY_PLACE) - 1;
	return NOWHERE;
}

INLINE const struct peer *peer_to(struct worker *worker, const struct address *destination)
{
	if (UNLIKELY(!same_address(&worker->peer_destination, destination))) {
		worker->peer_destination = *destination;
		worker->peer = peer_for(destination);
	}
	return worker->peer;
}

/* A packet that may be plain. */
struct candidate {
	i32 place;
	u32 way;
	bool is_wrapped;
};

/* Sends the packet on and returns true, or else leaves it as it is. If it `is_wrapped`, the rest is about the inner
 * one. */
INLINE bool follow_flow(struct worker *worker, u32 index, vlib_buffer_t *buffer, const struct candidate *candidate,
			bool v4, bool is_wrapped, const struct batch *batch)
{
	struct flow *flow = &batch->flows[candidate->place >> 1];
	u8 *ip = (u8 *)vlib_buffer_get_current(buffer) + (is_wrapped ? OUTER_HEADERS : 0),
	   *transport = ip + plain_header_size(v4);
	u64 side = candidate->place & 1;
	enum origin origin = origin_in(candidate->way);
	u32 ticket = ticket_of(flow), length = length_of(ip, v4), mtu = batch->pod_mtu;
	order_loads();
	struct tuple key = { .ends = ends_of(ip, v4), .protocol = protocol_of(ip, v4) };
	u8 flags = flow->flags, exit = flow->exit[side];
	u8 ttl = ip[v4 ? offsetof(struct ipv4_header, ttl) : offsetof(struct ipv6_header, hop_limit)];
	if (UNLIKELY(!is_live(ticket) || !has_key(flow, side, &key) ||
		     !is_current(flow, side, candidate->way, batch->shape.generation) || flags & FLOW_WATCHED ||
		     has_expired(flow, batch->now) || origin == FROM_HOST || ttl <= 1))
		return false;
	struct ends answers = flow->ends[side ^ 1];
	const struct peer *peer = NULL;
	if (UNLIKELY(exit != EXIT_POD)) {
		if (is_wrapped || (origin != FROM_POD && !(flags & FLOW_TRANSLATED)))
			return false;
		peer = exit == EXIT_PEER ? peer_to(worker, &answers.source) : NULL;
		if (peer ? peer->path != PATH_VXLAN && peer->path != PATH_DIRECT : exit != EXIT_ROUTE)
			return false;
		mtu = !peer ? batch->uplink_mtu : flags & FLOW_TRANSLATED ? clib_min(mtu, peer->mtu) : peer->mtu;
	}
	struct segment segment = {};
	if (key.protocol == PROTOCOL_TCP)
		segment = (struct segment){ net32(get32(transport + 4)), net32(get32(transport + 8)), transport[13] };
	if (UNLIKELY(length > mtu || segment.flags & BIT_SYN || !is_unchanged(flow, ticket)))
		return false;

	follow_packet(flow, side, &segment, batch->now);
	count_packet(flow, &batch->log[flow->log_place % LOG_ENTRIES], pair(candidate->place >> 1, ticket), side,
		     length);
	if (length >= WORTH_JOINING && origin != FROM_POD && key.protocol == PROTOCOL_TCP)
		worker->may_join = true;
	if (flags & FLOW_TRANSLATED)
		rewrite_ends(ip, v4, transport, key.protocol, &answers.destination, &answers.source,
			     ports_word(answers.destination_port, answers.source_port), is_checksum_pending(buffer));
	buffer->flags = (buffer->flags & ~(is_wrapped ? CHECKED_BY_NIC : 0)) | BUFFER_DECIDED;
	if (is_wrapped)
		buffer->current_data += OUTER_HEADERS;
	buffer->current_length = length;
	if (LIKELY(!peer || peer->path == PATH_DIRECT)) {
		u32 table = exit == EXIT_POD ? table_for_pod(worker, &answers.source, key.protocol, answers.source_port)
					     : MAIN_TABLE;
		output_by_routes(worker, table, index, buffer, v4);
		return true;
	}
	if (is_checksum_pending(buffer))
		fill_checksum(worker->vm, buffer, key.protocol, plain_header_size(v4), length);
	clear_offloads(buffer);
	struct ends to;
	struct departure departure = { .worker = worker };
	reverse_into(&to, &answers);
	depart_to_peer(&departure, peer, false, &to);
	send_wrapped(&departure, index, buffer);
	return true;
}
