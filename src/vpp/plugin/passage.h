/*
 * Does for a plain packet what receive.h would, in far fewer steps. The packets of a flow come in trains. The first of
 * a train finds a passage in the flow's record, and the others follow it.
 */
#pragma once
#include "plain.h"

/* What a train's packets share. Their route is the worker's. */
struct passage {
	/* This is NULL if there is no passage. */
	struct flow *flow;
	u32 ticket, mtu;
	/* The record's other side, whose ends the packets get, reversed. */
	struct ends answers;
	bool is_translated;
	/* This is NULL unless the packets enter a tunnel. */
	const struct peer *peer;
	u32 hash;
};

INLINE const struct peer *peer_to(struct worker *worker, const struct address *destination)
{
	if (UNLIKELY(!same_address(&worker->peer_destination, destination))) {
		worker->peer_destination = *destination;
		worker->peer = peer_for(destination);
	}
	return worker->peer;
}

/* Returns false if the packet's flow needs a closer look. `follow_passage` checks that the record was whole. */
INLINE bool find_passage(struct worker *worker, struct passage *passage, const u8 *ip,
			 const struct candidate *candidate, bool v4, bool is_wrapped, const struct batch *batch)
{
	struct flow *flow = passage->flow = &batch->flows[candidate->place >> 1];
	u64 side = candidate->place & 1;
	enum origin origin = origin_in(candidate->way);
	passage->ticket = ticket_of(flow);
	order_loads();
	struct tuple key = { .ends = ends_of(ip, v4), .protocol = protocol_of(ip, v4) };
	u8 flags = flow->flags, exit = flow->exit[side];
	if (UNLIKELY(!is_live(passage->ticket) || !has_key(flow, side, &key) ||
		     !is_current(flow, side, candidate->way, batch->shape.generation) || flags & FLOW_WATCHED ||
		     has_expired(flow, batch->now) || origin == FROM_HOST))
		return false;
	passage->answers = flow->ends[side ^ 1];
	passage->is_translated = flags & FLOW_TRANSLATED;
	passage->peer = NULL;
	const struct address *destination = &passage->answers.source;
	if (LIKELY(exit == EXIT_POD)) {
		if (origin == FROM_UPLINK && side == SERVER && ruled_route_to(&flow->ends[SERVER].source))
			return false;
		passage->mtu = batch->pod_mtu;
		route_to(worker, table_for_pod(worker, destination, key.protocol, passage->answers.source_port),
			 destination);
		return true;
	}
	if (is_wrapped || (origin != FROM_POD && !passage->is_translated))
		return false;
	/* Linux is to masquerade it. */
	if (flags & FLOW_MASQUERADED && same_address(&passage->answers.destination, &flow->ends[side].source))
		return false;
	const struct peer *peer = exit == EXIT_PEER ? peer_to(worker, destination) : NULL;
	if (peer ? peer->path != PATH_VXLAN && peer->path != PATH_DIRECT
		 : exit != EXIT_ROUTE || ruled_route_to(destination))
		return false;
	passage->mtu = !peer			? batch->uplink_mtu
		       : passage->is_translated ? clib_min(batch->pod_mtu, peer->mtu)
						: peer->mtu;
	if (peer && peer->path == PATH_VXLAN) {
		struct ends to;
		reverse_into(&to, &passage->answers);
		passage->peer = peer;
		passage->hash = entropy_of(&to);
		destination = &peer->remote;
	}
	route_to(worker, peer ? table_for_peer(peer, destination) : MAIN_TABLE, destination);
	return true;
}

/* Sends the packet on and returns true, or else leaves it as it is. */
INLINE bool follow_passage(struct worker *worker, const struct passage *passage, u32 index, vlib_buffer_t *buffer,
			   u8 *ip, const struct candidate *candidate, bool v4, bool is_wrapped,
			   const struct batch *batch)
{
	struct flow *flow = passage->flow;
	const struct ends *answers = &passage->answers;
	u8 *transport = ip + plain_header_size(v4), protocol = protocol_of(ip, v4);
	u8 ttl = ip[v4 ? offsetof(struct ipv4_header, ttl) : offsetof(struct ipv6_header, hop_limit)];
	u32 length = length_of(ip, v4);
	struct segment segment = {};
	if (protocol == PROTOCOL_TCP)
		segment = (struct segment){ net32(get32(transport + 4)), net32(get32(transport + 8)), transport[13] };
	if (UNLIKELY(length > passage->mtu || ttl <= 1 || segment.flags & BIT_SYN ||
		     !is_unchanged(flow, passage->ticket)))
		return false;

	follow_packet(flow, candidate->place & 1, &segment, batch->now);
	count_packet(flow, &batch->log[flow->log_place % LOG_ENTRIES], pair(candidate->place >> 1, passage->ticket),
		     candidate->place & 1, length);
	if (length >= WORTH_JOINING && protocol == PROTOCOL_TCP && origin_in(candidate->way) != FROM_POD)
		worker->may_join = worker->needs_rewrite_node = true;
	if (passage->is_translated)
		rewrite_ends(ip, v4, transport, protocol, &answers->destination, &answers->source,
			     ports_word(answers->destination_port, answers->source_port), is_checksum_pending(buffer));
	buffer->flags = (buffer->flags & ~(is_wrapped ? CHECKED_BY_NIC : 0)) | BUFFER_DECIDED;
	if (is_wrapped)
		buffer->current_data += OUTER_HEADERS;
	buffer->current_length = length;
	if (LIKELY(is_wrapped || !passage->peer)) {
		output_plain(worker, index, buffer, v4);
		return true;
	}
	if (is_checksum_pending(buffer))
		fill_checksum(worker->vm, buffer, protocol, plain_header_size(v4), length);
	clear_offloads(buffer);
	struct departure departure = { worker, BY_VXLAN, passage->peer, worker->settings->vni, passage->hash };
	output_plain(worker, index, buffer, wrap_buffer(&departure, buffer));
	return true;
}

INLINE bool pass(struct worker *worker, struct passage *passage, u32 index, vlib_buffer_t *buffer,
		 const struct candidate *candidate, bool v4, bool is_wrapped, const struct batch *batch)
{
	u8 *ip = (u8 *)vlib_buffer_get_current(buffer) + (is_wrapped ? OUTER_HEADERS : 0);
	return ((candidate->follows && passage->flow) ||
		find_passage(worker, passage, ip, candidate, v4, is_wrapped, batch)) &&
	       follow_passage(worker, passage, index, buffer, ip, candidate, v4, is_wrapped, batch);
}

/* `passage` is that of the packet before. The caller must forget it if this returns false. */
INLINE bool send_if_plain(struct worker *worker, struct passage *passage, u32 index, vlib_buffer_t *buffer,
			  const struct candidate *candidate, bool v4, const struct batch *batch)
{
	if (UNLIKELY(candidate->place == NOWHERE))
		return false;
	if (LIKELY(!v4 || !candidate->is_wrapped))
		return pass(worker, passage, index, buffer, candidate, v4, false, batch);
	if (buffer->data[buffer->current_data + OUTER_HEADERS] >> 4 == 4)
		return pass(worker, passage, index, buffer, candidate, true, true, batch);
	return pass(worker, passage, index, buffer, candidate, false, true, batch);
}
