/* VPP's chains of buffers, and the work that a sender has left to the NIC. */
#pragma once
#include "../../flow/native/build.h"
#include "drop.h"

#define CHECKED_BY_NIC (VNET_BUFFER_F_L4_CHECKSUM_COMPUTED | VNET_BUFFER_F_L4_CHECKSUM_CORRECT)
#define OFFSETS_VALID (VNET_BUFFER_F_L3_HDR_OFFSET_VALID | VNET_BUFFER_F_L4_HDR_OFFSET_VALID)
#define NEVER_PLAIN (VNET_BUFFER_F_GSO | VLIB_BUFFER_IS_TRACED | VLIB_BUFFER_NEXT_PRESENT)
#define OFFLOAD_FLAGS \
	(VNET_BUFFER_F_OFFLOAD | VNET_BUFFER_F_GSO | VNET_BUFFER_F_IS_IP4 | VNET_BUFFER_F_IS_IP6 | OFFSETS_VALID)

INLINE void take_in_hand(struct worker *worker, u32 buffer_index)
{
	vlib_buffer_t *buffer = vlib_get_buffer(worker->vm, buffer_index);
	worker->buffer_index = buffer_index;
	worker->buffer = buffer;
	worker->frame = (struct frame){ vlib_buffer_get_current(buffer), buffer->current_length,
					vlib_buffer_length_in_chain(worker->vm, buffer),
					buffer->flags & VNET_BUFFER_F_GSO ? vnet_buffer2(buffer)->gso_size : 0 };
}

INLINE bool is_checksum_pending(const vlib_buffer_t *buffer)
{
	const u32 transport = VNET_BUFFER_OFFLOAD_F_TCP_CKSUM | VNET_BUFFER_OFFLOAD_F_UDP_CKSUM;
	return buffer->flags & VNET_BUFFER_F_OFFLOAD && vnet_buffer(buffer)->oflags & transport;
}

INLINE void clear_offloads(vlib_buffer_t *buffer)
{
	buffer->flags &= ~OFFLOAD_FLAGS;
	vnet_buffer(buffer)->oflags = 0;
}

/* Leaves the checksum of TCP or UDP to the port. The offsets count from the buffer's `data`. */
INLINE void leave_checksum(vlib_buffer_t *buffer, i16 ip_at, i16 transport_at, bool v4, u8 protocol)
{
	buffer->flags |= OFFSETS_VALID | VNET_BUFFER_F_OFFLOAD | (v4 ? VNET_BUFFER_F_IS_IP4 : VNET_BUFFER_F_IS_IP6);
	vnet_buffer(buffer)->l3_hdr_offset = ip_at;
	vnet_buffer(buffer)->l4_hdr_offset = transport_at;
	vnet_buffer(buffer)->oflags =
		protocol == PROTOCOL_TCP ? VNET_BUFFER_OFFLOAD_F_TCP_CKSUM : VNET_BUFFER_OFFLOAD_F_UDP_CKSUM;
}

/* Takes off whatever follows the IP packet, such as a short frame's padding. */
static void trim_packet(struct worker *worker)
{
	u32 left = worker->work.packet.length;
	vlib_buffer_t *first = worker->buffer, *last = first;
	for (; left > last->current_length; last = vlib_get_buffer(worker->vm, last->next_buffer))
		left -= last->current_length;
	last->current_length = left;
	if (last->flags & VLIB_BUFFER_NEXT_PRESENT)
		vlib_buffer_free_one(worker->vm, last->next_buffer);
	last->flags &= ~VLIB_BUFFER_NEXT_PRESENT;
	first->total_length_not_including_first_buffer = worker->work.packet.length - first->current_length;
	take_in_hand(worker, worker->buffer_index);
}

INLINE enum drop_reason read_in_hand(struct worker *worker, u8 version)
{
	struct work *work = &worker->work;
	enum drop_reason reason = read_packet(&worker->frame, 0, version, work);
	if (reason)
		return reason;
	if (work->packet.length > MAX_WHOLE)
		return DROP_MALFORMED;
	if (!has_whole_headers(&worker->frame, &work->packet))
		return work->packet.transport_at + work->packet.transport_length > work->packet.length
			       ? DROP_MALFORMED
			       : DROP_TOO_MANY_HEADERS;
	if (worker->frame.length > work->packet.length)
		trim_packet(worker);
	work->arrival.is_to_group = !is_unicast(&work->packet.tuple.ends.destination);
	return KEEP;
}

/* Returns the sum of a chain's bytes from `at` on, which lies in its first buffer. */
static u64 sum_of_chain(vlib_main_t *vm, vlib_buffer_t *buffer, u32 at)
{
	u64 sum = 0;
	for (bool is_odd = false;; at = 0, buffer = vlib_get_buffer(vm, buffer->next_buffer)) {
		u32 size = buffer->current_length - at;
		u16 part = ~fold(sum_of((u8 *)vlib_buffer_get_current(buffer) + at, size));
		sum += is_odd ? net16(part) : part;
		is_odd ^= size & 1;
		if (!(buffer->flags & VLIB_BUFFER_NEXT_PRESENT))
			return sum;
	}
}

/* Returns the checksum of a whole TCP or UDP packet. That is zero if its checksum field is right. */
static u16 transport_checksum(vlib_main_t *vm, vlib_buffer_t *buffer, u8 protocol, u32 transport_at, u32 length)
{
	const u8 *ip = vlib_buffer_get_current(buffer);
	return fold(pseudo_header_sum(ip, ip[0] >> 4 == 4, protocol, length - transport_at) +
		    sum_of_chain(vm, buffer, transport_at));
}

static void fill_checksum(vlib_main_t *vm, vlib_buffer_t *buffer, u8 protocol, u32 transport_at, u32 length)
{
	u8 *field = (u8 *)vlib_buffer_get_current(buffer) + transport_at +
		    (protocol == PROTOCOL_TCP ? TCP_CHECKSUM_AT : UDP_CHECKSUM_AT);
	put16(field, 0);
	u16 checksum = transport_checksum(vm, buffer, protocol, transport_at, length);
	put16(field, checksum || protocol == PROTOCOL_TCP ? checksum : 0xffff);
}

/* This is for a packet in hand that needs no segmentation. */
static void finish_checksum(struct worker *worker)
{
	const struct packet *packet = &worker->work.packet;
	if (is_checksum_pending(worker->buffer))
		fill_checksum(worker->vm, worker->buffer, packet->tuple.protocol, packet->transport_at, packet->length);
	clear_offloads(worker->buffer);
}

INLINE bool has_plain_header(const struct packet *packet)
{
	return packet->transport_at == plain_header_size(packet->version == 4);
}

/*
 * Restates what is left to be done to the packet in hand, from its parsed headers. The drivers go wrong on IPv6's
 * extension headers and on tunnels, and VPP's later nodes believe them.
 */
static enum drop_reason restate_offloads(struct worker *worker)
{
	const struct packet *packet = &worker->work.packet;
	vlib_buffer_t *buffer = worker->buffer;
	bool v4 = packet->version == 4, is_tcp = packet->tuple.protocol == PROTOCOL_TCP,
	     is_large = buffer->flags & VNET_BUFFER_F_GSO;
	bool is_pending = (is_large || is_checksum_pending(buffer)) && !packet->is_fragment &&
			  (is_tcp || packet->tuple.protocol == PROTOCOL_UDP);
	clear_offloads(buffer);
	if (is_large && !can_be_segmented(packet, worker->frame.segment_size))
		return DROP_MALFORMED;
	if (is_large && packet->length - packet->transport_at - packet->transport_length > worker->frame.segment_size) {
		buffer->flags |= VNET_BUFFER_F_GSO;
		vnet_buffer2(buffer)->gso_l4_hdr_sz = packet->transport_length;
	} else {
		worker->frame.segment_size = 0;
	}
	if (is_pending)
		leave_checksum(buffer, buffer->current_data, buffer->current_data + packet->transport_at, v4,
			       packet->tuple.protocol);
	return KEEP;
}

static bool append_bytes(vlib_main_t *vm, vlib_buffer_t *first, vlib_buffer_t **last, const u8 *bytes, u32 size)
{
	while (size) {
		u32 part = clib_min(size, vlib_buffer_space_left_at_end(vm, *last)), next;
		memcpy(vlib_buffer_put_uninit(*last, part), bytes, part);
		if (*last != first)
			first->total_length_not_including_first_buffer += part;
		bytes += part;
		size -= part;
		if (size && !vlib_buffer_alloc(vm, &next, 1))
			return false;
		if (size)
			*last = vlib_buffer_chain_buffer(vm, *last, next);
	}
	return true;
}

/*
 * Makes a packet that has come the way of the one in hand. It has that one's Ethernet header, since some are bridged.
 */
static bool make_packet(struct worker *worker, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size,
			u32 *index)
{
	vlib_main_t *vm = worker->vm;
	const vlib_buffer_t *model = worker->buffer;
	if (!vlib_buffer_alloc(vm, index, 1)) {
		count_drop(DROP_NO_BUFFER);
		return false;
	}
	vlib_buffer_t *buffer = vlib_get_buffer(vm, *index), *last = buffer;
	buffer->flags = VLIB_BUFFER_TOTAL_LENGTH_VALID |
			(model->flags & (VLIB_BUFFER_IS_TRACED | VNET_BUFFER_F_L2_HDR_OFFSET_VALID));
	buffer->trace_handle = model->trace_handle;
	buffer->current_data = ETHERNET_HEADER;
	buffer->current_length = 0;
	buffer->total_length_not_including_first_buffer = 0;
	memset(buffer->opaque, 0, sizeof(buffer->opaque));
	vnet_buffer(buffer)->sw_if_index[VLIB_RX] = vnet_buffer(model)->sw_if_index[VLIB_RX];
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = ~0;
	vnet_buffer(buffer)->l3_hdr_offset = ETHERNET_HEADER;
	memcpy(buffer->data, worker->frame.bytes - ETHERNET_HEADER, ETHERNET_HEADER);
	if (append_bytes(vm, buffer, &last, headers, headers_size) &&
	    append_bytes(vm, buffer, &last, payload, payload_size))
		return true;
	vlib_buffer_free_one(vm, *index);
	count_drop(DROP_NO_BUFFER);
	return false;
}

/* The packet in hand has been trimmed, and is no longer than MAX_WHOLE. */
INLINE u8 *flatten(struct worker *worker)
{
	vlib_buffer_contents(worker->vm, worker->buffer_index, worker->flat);
	return worker->flat;
}
