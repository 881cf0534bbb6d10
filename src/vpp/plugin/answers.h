/* Hands DNS answers to the agent, and sends them on when it gives them back. */
#pragma once
#include <sys/socket.h>
#include <sys/un.h>

#include "../../flow/core/answers.h"
#include "send.h"

#define ANSWER_LEASE_SECONDS 2

/* Linux takes a small write to a Unix stream whole or not at all, and a packet states its own length. */
static bool send_to_agent(void *unused, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size)
{
	struct iovec parts[] = { { (void *)headers, headers_size }, { (void *)payload, payload_size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };
	if (sendmsg(plugin.answer_socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0)
		return true;
	if (errno == EAGAIN)
		count_drop(DROP_NO_BUFFER);
	else
		plugin.answer_lease = 0;
	return false;
}

/* Takes the packet in hand, which has been translated, if it is an answer that the agent must see. */
static bool hold_answer(struct worker *worker, bool is_for_memif)
{
	struct work *work = &worker->work;
	u32 mtu = clib_min(worker->settings->pod_mtu, worker->pieces.largest ?: ~0U);
	/* Only a packet that shows its port finds the memif again. */
	if (is_for_memif && wire_length(&worker->frame, 0, &work->packet) > mtu)
		return false;
	if (plugin.answer_lease < work->now || !is_held_answer(work))
		return false;
	if (worker->frame.segment_size) {
		if (wire_length(&worker->frame, 0, &work->packet) > worker->settings->pod_mtu)
			return false;
		cut_into_segments(flatten(worker), &work->packet, worker->frame.segment_size, send_to_agent, NULL);
	} else {
		finish_checksum(worker);
		if (work->packet.length <= mtu)
			send_to_agent(NULL, flatten(worker), work->packet.length, NULL, 0);
		else if (cut_into_fragments(flatten(worker), &work->packet, &worker->pieces, mtu, send_to_agent, NULL))
			return false;
	}
	/* The agent has gone, and DNS must go on without it. */
	if (!plugin.answer_lease)
		return false;
	vlib_buffer_free_one(worker->vm, worker->buffer_index);
	return true;
}

static bool connect_to_agent(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	if (plugin.answer_socket >= 0)
		close(plugin.answer_socket);
	plugin.answer_lease = 0;
	plugin.answer_socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	return !connect(plugin.answer_socket, (const void *)&address, sizeof(address));
}

static u32 table_for_answer(const u8 *bytes, u32 size)
{
	struct frame frame = { (u8 *)bytes, size, size };
	struct packet packet;
	if (parse_at(&frame, 0, bytes[0] >> 4, false, &packet) || packet.is_fragment)
		return MAIN_TABLE;
	const struct ends *ends = &packet.tuple.ends;
	struct diversion diversion = { memif_key_of(&ends->destination, packet.tuple.protocol,
						    ends->destination_port) };
	look_up_diversion(&diversion);
	return diversion.table;
}

/* Sends an IP packet by VPP's routes, past the core. */
static bool release_answer(vlib_main_t *vm, const u8 *packet, u32 size)
{
	u32 index = ~0U, node = packet[0] >> 4 == 4 ? ip4_lookup_node.index : ip6_lookup_node.index;
	if (!vlib_buffer_alloc(vm, &index, 1))
		return false;
	vlib_buffer_t *buffer = vlib_get_buffer(vm, index), *last = buffer;
	buffer->flags = VLIB_BUFFER_TOTAL_LENGTH_VALID | VNET_BUFFER_F_LOCALLY_ORIGINATED | BUFFER_DECIDED;
	buffer->current_data = buffer->current_length = buffer->total_length_not_including_first_buffer = 0;
	memset(buffer->opaque, 0, sizeof(buffer->opaque));
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = table_for_answer(packet, size);
	if (!append_bytes(vm, buffer, &last, packet, size)) {
		vlib_buffer_free_one(vm, index);
		return false;
	}
	vlib_frame_t *frame = vlib_get_frame_to_node(vm, node);
	*(u32 *)vlib_frame_vector_args(frame) = index;
	frame->n_vectors = 1;
	vlib_put_frame_to_node(vm, node, frame);
	/* VPP does not look for such a frame before it goes to sleep, for up to 10 ms. */
	vm->file_poll_skip_loops = clib_max(vm->file_poll_skip_loops, 1);
	return true;
}
