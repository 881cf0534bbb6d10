/*
 * The way of any packet that node.h does not finish by itself: out of its fragments and its tunnel, and through the
 * core.
 */
#pragma once
#include "discovery.h"
#include "forward.h"
#include "networks.h"
#include "trace.h"

/* Returns true if the packet in hand is now the whole datagram. Otherwise it has been taken care of. */
static bool collect_piece(struct worker *worker)
{
	u32 length = 0, whole;
	enum drop_reason reason = check_source(&worker->work, false);
	if (!reason) {
		u8 *ip = flatten(worker);
		clib_spinlock_lock(&plugin.reassembly_lock);
		reason = reassemble(ip, &worker->work, &length, &worker->pieces);
		clib_spinlock_unlock(&plugin.reassembly_lock);
	}
	if (reason) {
		drop_packet(worker, reason);
		return false;
	}
	bool is_whole = length && make_packet(worker, worker->flat, length, NULL, 0, &whole);
	vlib_buffer_free_one(worker->vm, worker->buffer_index);
	if (is_whole)
		take_in_hand(worker, whole);
	return is_whole;
}

/* Returns false if the packet has been taken care of. The pieces of a multicast go to the host as they are. */
INLINE bool read_datagram(struct worker *worker, u8 version)
{
	const struct work *work = &worker->work;
	worker->pieces.largest = 0;
	enum drop_reason reason = read_in_hand(worker, version);
	if (!reason && work->packet.is_fragment && !work->arrival.is_to_group) {
		if (!collect_piece(worker))
			return false;
		if (!(reason = read_in_hand(worker, version)) && work->packet.is_fragment)
			reason = DROP_MALFORMED;
	}
	if (reason)
		drop_packet(worker, reason);
	return !reason;
}

/* Without the failsafe for the overlay, the config's policy judges a tunnel's outer packets too. */
INLINE enum drop_reason judge_outer_packet(struct worker *worker)
{
	return worker->settings->overlay_failsafe ? KEEP : decide(&worker->work);
}

INLINE bool has_right_checksum(struct worker *worker)
{
	const struct packet *packet = &worker->work.packet;
	if (!get16(worker->frame.bytes + packet->transport_at + UDP_CHECKSUM_AT))
		return packet->version == 4;
	return is_checksum_pending(worker->buffer) ||
	       !transport_checksum(worker->vm, worker->buffer, PROTOCOL_UDP, packet->transport_at, packet->length);
}

/* Leaves the inner packet in hand, with its arrival. A checksum that is pending is then that packet's. */
static enum drop_reason unwrap_packet(struct worker *worker, struct wrapping *wrapping)
{
	struct work *work = &worker->work;
	const struct ends *outer = &work->packet.tuple.ends;
	struct node *node = find_nodes(&outer->source);
	enum drop_reason reason = judge_outer_packet(worker);
	if (reason || (reason = read_wrapping(&worker->frame, &work->packet, wrapping)))
		return reason;
	if (!has_right_checksum(worker))
		return DROP_BAD_CHECKSUM;
	work->arrival = (struct arrival){ .origin = FROM_TUNNEL, .sender = outer->source };
	if ((reason = accept_sender(&work->arrival, node, wrapping->vni, worker->settings)))
		return reason;
	if (!same_address(&outer->destination, &node->tunnel.local))
		return DROP_POD_TO_OVERLAY_PORT;
	if (!wrapping->inner_version || wrapping->is_to_group)
		return wrapping->inner_version ? DROP_TUNNEL_MULTICAST : DROP_NOT_IP;
	if (node->forwards != wrapping->is_from_datapath)
		node->forwards = wrapping->is_from_datapath;
	vlib_buffer_advance(worker->buffer, wrapping->size);
	worker->buffer->flags &= ~CHECKED_BY_NIC;
	take_in_hand(worker, worker->buffer_index);
	return KEEP;
}

INLINE bool is_to_port_of_host(const struct work *work, __be16 port)
{
	const struct tuple *tuple = &work->packet.tuple;
	return tuple->protocol == PROTOCOL_UDP && tuple->ends.destination_port == port &&
	       is_held_by(&tuple->ends.destination, HELD_BY_HOST);
}

static void send_to_own_stack(struct worker *worker)
{
	struct departure departure = { .worker = worker, .leg = BY_ROUTES };
	enum drop_reason reason = restate_offloads(worker);
	if (reason || worker->frame.segment_size)
		return drop_packet(worker, DROP_MALFORMED);
	send_buffer(&departure, worker->buffer_index);
}

/* Takes what is for VPP itself, or for a tunnel. Returns true if a packet is left in hand. */
INLINE bool sort_from_wire(struct worker *worker, bool is_punted)
{
	const struct settings *settings = worker->settings;
	const struct work *work = &worker->work;
	enum drop_reason reason;
	if (!is_punted && is_discovery_for_vpp(&work->packet)) {
		send_to_own_stack(worker);
		return false;
	}
	if (settings->encrypts && is_to_port_of_host(work, settings->wireguard_port)) {
		if ((reason = judge_outer_packet(worker)))
			drop_packet(worker, reason);
		else
			send_to_own_stack(worker);
		return false;
	}
	/* A node without peers leaves the port to Linux. */
	if (!tables[TABLE_nodes].rows.count || !is_to_port_of_host(work, settings->overlay_port))
		return true;
	struct wrapping wrapping;
	if (!(reason = unwrap_packet(worker, &wrapping))) {
		if (!read_datagram(worker, wrapping.inner_version))
			return false;
		if (work->arrival.is_to_group)
			reason = DROP_TUNNEL_MULTICAST;
		else if (wrapping.is_congested && !mark_congested(worker->frame.bytes, work->packet.version == 4))
			reason = DROP_MALFORMED;
	}
	if (reason)
		drop_packet(worker, reason);
	return !reason;
}

/* Takes a frame of a further network out of its tunnel. Returns false if the packet in hand is something else. */
static bool take_network_frame(struct worker *worker)
{
	const struct work *work = &worker->work;
	const struct ends *outer = &work->packet.tuple.ends;
	struct wrapping wrapping;
	if (!is_to_port_of_host(work, worker->settings->overlay_port) ||
	    read_wrapping(&worker->frame, &work->packet, &wrapping) || !find_networks(&wrapping.vni))
		return false;
	const struct peer *peer = find_network_peers(&outer->source);
	struct switching switching = { wrapping.vni, .from = { .node = outer->source, .time = work->now } };
	enum drop_reason reason = !peer || !same_address(&outer->destination, &peer->local) ? DROP_UNKNOWN_NODE
				  : !has_right_checksum(worker)				    ? DROP_BAD_CHECKSUM
				  : work->arrival.is_decrypted ? KEEP
							       : judge_outer_packet(worker);
	if (!reason) {
		vlib_buffer_advance(worker->buffer, wrapping.size - ETHERNET_HEADER);
		worker->buffer->flags &= ~CHECKED_BY_NIC;
		take_in_hand(worker, worker->buffer_index);
		reason = switch_from_peer(&worker->frame, &switching, work->arrival.is_decrypted);
	}
	if (reason)
		drop_packet(worker, reason);
	else
		send_frame(worker, &switching);
	return true;
}

/* VPP has no word from Linux on who made a packet. No router forwards one from a link-local address. */
INLINE bool is_from_node(const struct address *source)
{
	return is_link_local(source) || is_held_by(source, HELD_BY_HOST);
}

/* A packet `is_punted` if VPP has kept it from the unicast path: a multicast, or one with IPv4 options. */
static __attribute__((__noinline__)) void receive_packet(struct worker *worker, u32 buffer_index, u8 version,
							 bool is_punted)
{
	struct work *work = &worker->work;
	take_in_hand(worker, buffer_index);
	const struct port *port = port_of(vnet_buffer(worker->buffer)->sw_if_index[VLIB_RX]);
	work->arrival = (struct arrival){ .origin = port->origin,
					  .link = port->link,
					  .is_decrypted = port->origin == FROM_TUNNEL };
	if (!port->way || !worker->settings) {
		work->packet.tuple = (struct tuple){};
		return drop_packet(worker, DROP_NO_PATH);
	}
	if (port->origin == FROM_HOST)
		worker->host_table = table_for_frame(worker->buffer, port, version == 4);
	bool is_from_network = port->origin == FROM_UPLINK || port->origin == FROM_TUNNEL;
	if (!read_datagram(worker, version) ||
	    (is_from_network && tables[TABLE_networks].rows.count && take_network_frame(worker)) ||
	    (port->origin == FROM_UPLINK && !sort_from_wire(worker, is_punted)))
		return;
	if (port->origin == FROM_HOST && work->arrival.is_to_group && answer_solicitation(worker))
		return;
	enum drop_reason reason = restate_offloads(worker);
	if (reason)
		return drop_packet(worker, reason);
	if (port->origin == FROM_HOST)
		work->arrival.is_from_node = is_from_node(&work->packet.tuple.ends.source);
	/* A pod's link has no neighbours. */
	if (!decide(work) && port->origin == FROM_POD && work->arrival.is_to_group)
		work->verdict.reason = DROP_NO_PATH;
	if (worker->buffer->flags & VLIB_BUFFER_IS_TRACED)
		trace_verdict(worker);
	forward_packet(worker);
}
