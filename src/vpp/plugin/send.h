/* The ways by which a packet leaves the plugin. */
#pragma once
#include "../../flow/core/flow-table.h"
#include "../../flow/native/rewrite.h"
#include "buffers.h"
#include "route.h"

/* A punt leaves the TTL alone. What comes from a host's tap is redirected to the wire, and all else to the host. */
enum leg { BY_ROUTES, BY_PUNT, TO_HOST, BY_VXLAN, BY_WIREGUARD };

struct departure {
	struct worker *worker;
	enum leg leg;
	const struct peer *peer;
	u32 vni, hash;
	/* The index of the table whose routes it follows. */
	u32 table;
	bool keeps_ttl;
};

/* The redirect of this interface is the one for all that have none of their own. */
#define ANY_INTERFACE 0
/* NICs refuse to cut smaller segments, and some then stop sending. A remote client chooses the size. */
#define LEAST_OFFLOADED_SEGMENT 256

/* Returns whether the outer header is IPv4. */
INLINE bool wrap_buffer(const struct departure *departure, vlib_buffer_t *buffer)
{
	vlib_main_t *vm = departure->worker->vm;
	u8 *inner = vlib_buffer_get_current(buffer);
	u32 length = vlib_buffer_length_in_chain(vm, buffer);
	bool v4 = is_ipv4(&departure->peer->remote);
	if (!departure->keeps_ttl)
		decrement_ttl(inner, inner[0] >> 4 == 4);
	u32 size = wrap_packet(inner, length, departure->peer, departure->vni, departure->hash);
	vlib_buffer_advance(buffer, -(word)size);
	if (!v4)
		fill_checksum(vm, buffer, PROTOCOL_UDP, sizeof(struct ipv6_header), size + length);
	buffer->flags |= VNET_BUFFER_F_LOCALLY_ORIGINATED;
	return v4;
}

/* A packet that enters a tunnel has its checksums and fits, unless it `may_stay_large`. */
static void send_buffer(const struct departure *departure, u32 index)
{
	struct worker *worker = departure->worker;
	vlib_buffer_t *buffer = vlib_get_buffer(worker->vm, index);
	u32 *interfaces = vnet_buffer(buffer)->sw_if_index;
	bool v4 = *(u8 *)vlib_buffer_get_current(buffer) >> 4 == 4;
	buffer->flags |= BUFFER_DECIDED;
	if (departure->leg == BY_VXLAN)
		return output_by_routes(worker, departure->table, index, buffer, wrap_buffer(departure, buffer));
	if (departure->leg == BY_PUNT || departure->leg == TO_HOST) {
		if (departure->leg == TO_HOST && port_of(interfaces[VLIB_RX])->origin == FROM_HOST)
			interfaces[VLIB_RX] = ANY_INTERFACE;
		interfaces[VLIB_TX] = ~0;
		return output(worker, index, v4 ? NEXT_PUNT4 : NEXT_PUNT6);
	}
	if (departure->keeps_ttl)
		buffer->flags |= VNET_BUFFER_F_LOCALLY_ORIGINATED;
	if (departure->leg == BY_ROUTES)
		return output_by_routes(worker, departure->table, index, buffer, v4);
	/* The lookup takes this for the index of a table. */
	interfaces[VLIB_TX] = fib_table_find(v4 ? FIB_PROTOCOL_IP4 : FIB_PROTOCOL_IP6, departure->peer->link);
	if (interfaces[VLIB_TX] != ~0U)
		return output(worker, index, v4 ? NEXT_LOOKUP4 : NEXT_LOOKUP6);
	buffer->error = plugin.first_counter + DROP_NO_PATH;
	output(worker, index, NEXT_DROP);
}

static bool send_copy(void *context, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size)
{
	const struct departure *departure = context;
	u32 index;
	if (!make_packet(departure->worker, headers, headers_size, payload, payload_size, &index))
		return false;
	send_buffer(departure, index);
	return true;
}

/* This becomes the outer source port, by which routers and NICs spread a tunnel's flows. */
INLINE u32 entropy_of(const struct ends *ends)
{
	return hash_ends(ends, 0, 0);
}

/* Returns false if the peer has no path. A direct one is in VPP's routes. */
INLINE bool depart_to_peer(struct departure *departure, const struct peer *peer, bool is_forwarded,
			   const struct ends *ends)
{
	departure->peer = peer;
	departure->leg = is_forwarded || peer->path == PATH_VXLAN ? BY_VXLAN
			 : peer->path == PATH_DIRECT		  ? BY_ROUTES
								  : BY_WIREGUARD;
	if (departure->leg != BY_WIREGUARD)
		departure->table =
			table_for_peer(peer, departure->leg == BY_VXLAN ? &peer->remote : &ends->destination);
	departure->vni = is_forwarded ? FORWARDING_VNI : departure->worker->settings->vni;
	departure->hash = entropy_of(ends);
	return is_forwarded || peer->path != PATH_NONE;
}

static bool may_be_wrapped_large(const struct departure *departure)
{
	struct worker *worker = departure->worker;
	const struct address *remote = &departure->peer->remote;
	const struct port *port = route_to(worker, departure->table, remote)->port;
	return port && port->takes_wrapped_segments && is_ipv4(remote) &&
	       worker->work.packet.length <= MAX_DATAGRAM - OUTER_HEADERS &&
	       worker->frame.segment_size >= LEAST_OFFLOADED_SEGMENT;
}

/* Whether the packet in hand, a large segment, will leave by a port that cuts it up, or hands it to Linux whole. */
static bool may_stay_large(const struct departure *departure)
{
	struct worker *worker = departure->worker;
	const struct verdict *verdict = &worker->work.verdict;
	if (departure->leg == BY_WIREGUARD || !has_plain_header(&worker->work.packet))
		return false;
	if (departure->leg == BY_VXLAN)
		return may_be_wrapped_large(departure);
	if (departure->leg == TO_HOST)
		return true;
	if (verdict->exit != EXIT_POD)
		return plugin.uplinks_take_segments && worker->frame.segment_size >= LEAST_OFFLOADED_SEGMENT;
	const struct port *port = route_to(worker, departure->table, &verdict->to.destination)->port;
	return port && port->takes_segments;
}

/* Sends the packet in hand, in fragments if it is above the MTU or has come in some. */
static void send_packet(struct departure *departure, u32 mtu)
{
	struct worker *worker = departure->worker;
	const struct packet *packet = &worker->work.packet;
	bool is_tunnelled = departure->leg == BY_VXLAN || departure->leg == BY_WIREGUARD;
	u32 segment_size = worker->frame.segment_size, largest = worker->pieces.largest;
	if (segment_size) {
		/* A sender that does not mind fragments is better served by smaller segments. */
		u32 headers_size = packet->transport_at + packet->transport_length;
		bool is_too_big = headers_size + segment_size > mtu;
		if (!is_too_big && may_stay_large(departure))
			return send_buffer(departure, worker->buffer_index);
		if (is_too_big && (mtu <= headers_size || !can_be_segmented(packet, segment_size = mtu - headers_size)))
			return drop_packet(worker, DROP_TOO_BIG);
		cut_into_segments(flatten(worker), packet, segment_size, send_copy, departure);
	} else {
		mtu = largest ? clib_min(mtu, largest) : mtu;
		if (is_tunnelled || packet->length > mtu || !has_plain_header(packet))
			finish_checksum(worker);
		if (packet->length <= mtu)
			return send_buffer(departure, worker->buffer_index);
		enum drop_reason reason =
			cut_into_fragments(flatten(worker), packet, &worker->pieces, mtu, send_copy, departure);
		if (reason)
			return drop_packet(worker, reason);
	}
	vlib_buffer_free_one(worker->vm, worker->buffer_index);
}

/* An error goes back the way that its packet came. */
static bool depart_backwards(struct departure *departure)
{
	const struct work *work = &departure->worker->work;
	const struct ends *ends = &work->packet.tuple.ends;
	departure->leg = work->arrival.origin == FROM_HOST ? TO_HOST : BY_ROUTES;
	if (work->arrival.origin == FROM_UPLINK)
		departure->table = table_for_outside(&ends->source);
	if (work->arrival.origin != FROM_TUNNEL)
		return true;
	const struct node *sender = work->arrival.is_forwarded ? find_nodes(&work->arrival.sender) : NULL;
	const struct peer *peer = sender ? &sender->tunnel : peer_for(&ends->source);
	return peer ? depart_to_peer(departure, peer, sender, ends) : !work->arrival.is_decrypted;
}

/* Drops the packet in hand, and tells its sender why. */
static void refuse_packet(struct worker *worker, enum drop_reason reason, u32 mtu)
{
	const struct work *work = &worker->work;
	const struct packet *packet = &work->packet;
	struct departure departure = { .worker = worker, .keeps_ttl = true };
	struct address source = error_source(work, reason, worker->settings);
	__u64 *full_at = &worker->errors_full_at[hash_address(&packet->tuple.ends.source, memory.shape->seed) %
						 ERROR_RECIPIENTS];
	if (!deserves_error(packet, work->arrival.is_to_group, reason) || !is_unicast(&source) ||
	    is_ipv4(&source) != (packet->version == 4) || !depart_backwards(&departure))
		return drop_packet(worker, reason);
	if (spend_on_error(full_at, worker->nanoseconds, RATE_EACH, BURST_EACH) &&
	    spend_on_error(&worker->all_errors_full_at, worker->nanoseconds, RATE_ALL, BURST_ALL)) {
		u8 error[MAX_ERROR6];
		if (!worker->frame.segment_size)
			finish_checksum(worker);
		send_copy(&departure, error,
			  build_error(error, &worker->frame, packet, &source,
				      error_header(packet->version == 4, reason, mtu)),
			  NULL, 0);
	} else {
		count_drop(DROP_ICMP_RATE_LIMIT);
	}
	drop_packet(worker, reason);
}
