/*
 * Most packets are plain: TCP or UDP of a known flow, in one buffer, on their way to a pod, a tunnel or the wire. This
 * picks those out of a frame for passage.h, and changes no packet.
 */
#pragma once
#include "../../flow/core/decide.h"
#include "send.h"

/* This stands in for the hash of a packet whose flow is not looked up. */
#define NO_HASH 0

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

/* The packet has `size` bytes to lie in. */
INLINE bool is_plain(const u8 *ip, u32 size, bool v4, const struct batch *batch)
{
	u32 length = length_of(ip, v4), header_size = plain_header_size(v4);
	struct ends ends = ends_of(ip, v4);
	if (UNLIKELY(length > size || (v4 ? !is_whole_ipv4(ip) : is_ipv4(&ends.source))))
		return false;
	if (protocol_of(ip, v4) != PROTOCOL_UDP)
		return protocol_of(ip, v4) == PROTOCOL_TCP && length >= header_size + TCP_HEADER;
	return length >= header_size + UDP_HEADER && ends.destination_port != batch->overlay_port &&
	       ends.destination_port != batch->wireguard_port;
}

/* Whether two plain packets have the same version, protocol, addresses and ports. */
INLINE bool have_same_tuple(const u8 *ip, const u8 *other, bool v4)
{
	u32 at = addresses_at(v4), ports_at = plain_header_size(v4);
	return get32(ip + ports_at) == get32(other + ports_at) && !memcmp(ip + at, other + at, ports_at - at) &&
	       protocol_of(ip, v4) == protocol_of(other, v4) && ip[0] == other[0];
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

/* A packet that may be plain. If it `is_wrapped`, the rest is about the inner one. */
struct candidate {
	i32 place;
	u32 way;
	bool is_wrapped;
	/* It came the same way as the packet before it, and has the same tuple. */
	bool follows;
};

/* The packet before the one in hand. Its way is zero unless it was plain. */
struct predecessor {
	const u8 *ip;
	u32 way;
};

INLINE u64 hash_unless_following(const u8 *ip, bool v4, struct candidate *candidate, struct predecessor *last,
				 const struct batch *batch)
{
	candidate->follows = candidate->way == last->way && have_same_tuple(ip, last->ip, v4);
	*last = (struct predecessor){ ip, candidate->way };
	if (candidate->follows)
		return NO_HASH;
	struct ends ends = ends_of(ip, v4);
	u64 hash = hash_ends(&ends, protocol_of(ip, v4), batch->shape.seed);
	__builtin_prefetch(&batch->index[bucket_number(hash, 0, &batch->shape)]);
	return hash;
}

/* Returns the hash of the packet's flow, or NO_HASH. */
INLINE u64 examine(struct worker *worker, const vlib_buffer_t *buffer, struct candidate *candidate,
		   struct predecessor *last, bool v4, const struct batch *batch)
{
	const u8 *ip = buffer->data + buffer->current_data, *inner = ip + OUTER_HEADERS;
	u32 size = buffer->current_length;
	candidate->way = port_of(vnet_buffer(buffer)->sw_if_index[VLIB_RX])->way;
	candidate->is_wrapped = false;
	if (LIKELY(!(buffer->flags & NEVER_PLAIN) && candidate->way)) {
		if (LIKELY(is_plain(ip, size, v4, batch)))
			return hash_unless_following(ip, v4, candidate, last, batch);
		candidate->is_wrapped = v4 && (candidate->way = way_if_wrapped(worker, buffer, batch));
		if (candidate->is_wrapped && inner[0] >> 4 == 4 && is_plain(inner, size, true, batch))
			return hash_unless_following(inner, true, candidate, last, batch);
		if (candidate->is_wrapped && inner[0] >> 4 == 6 && is_plain(inner, size, false, batch))
			return hash_unless_following(inner, false, candidate, last, batch);
	}
	candidate->follows = false;
	last->way = 0;
	return NO_HASH;
}

/* A frame's buffers do not all fit into the first cache. */
INLINE void prefetch_ahead(vlib_buffer_t *const *buffers, u32 position, u32 count)
{
	if (position + 4 < count) {
		__builtin_prefetch(buffers[position + 4], 1);
		__builtin_prefetch(buffers[position + 4]->data, 1);
	}
}

/* This goes through the frame twice, so that the index and the records are in the cache when they are read. */
INLINE void find_candidates(struct worker *worker, vlib_buffer_t *const *buffers, struct candidate *candidates,
			    u32 count, bool v4, const struct batch *batch)
{
	u64 hashes[VLIB_FRAME_SIZE];
	struct predecessor last = {};
	i32 place = NOWHERE;
	for (u32 i = 0; i < count; i++) {
		prefetch_ahead(buffers, i, count);
		hashes[i] = examine(worker, buffers[i], &candidates[i], &last, v4, batch);
	}
	for (u32 i = 0; i < count; i++) {
		if (!candidates[i].follows) {
			place = LIKELY(hashes[i] != NO_HASH) ? likely_place(hashes[i], batch) : NOWHERE;
			__builtin_prefetch(&batch->flows[place >> 1].ticket);
			__builtin_prefetch(&batch->flows[place >> 1].via);
		}
		candidates[i].place = place;
	}
}
