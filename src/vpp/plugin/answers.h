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

static bool keep_for_agent(void *unused, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size)
{
	clib_spinlock_lock(&plugin.events_lock);
	bool has_room = vec_len(plugin.missed_answers) + headers_size + payload_size <= MISSED_BYTES;
	if (has_room) {
		vec_add(plugin.missed_answers, headers, headers_size);
		vec_add(plugin.missed_answers, payload, payload_size);
	}
	clib_spinlock_unlock(&plugin.events_lock);
	return has_room;
}

static void copy_answer(struct worker *worker, emit_function *emit)
{
	const struct packet *packet = &worker->work.packet;
	if (worker->frame.segment_size)
		return cut_into_segments(flatten(worker), packet, worker->frame.segment_size, emit, NULL);
	finish_checksum(worker);
	emit(NULL, flatten(worker), packet->length, NULL, 0);
}

/* Takes the packet in hand, which has been translated, if it is an answer that the agent must see first. */
static bool hold_answer(struct worker *worker)
{
	struct work *work = &worker->work;
	if (wire_length(&worker->frame, 0, &work->packet) > LONGEST_ANSWER || !is_answer_for_agent(work))
		return false;
	if (plugin.answer_lease >= work->now)
		copy_answer(worker, send_to_agent);
	/* The agent may have turned out to be gone, and DNS must go on without it. */
	if (plugin.answer_lease < work->now) {
		copy_answer(worker, keep_for_agent);
		return false;
	}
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

/* Sends an IP packet by the routes of the table that `context` points to, past the core. */
static bool route_answer(void *context, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size)
{
	vlib_main_t *vm = vlib_get_main();
	u32 index = ~0U, node = headers[0] >> 4 == 4 ? ip4_lookup_node.index : ip6_lookup_node.index;
	if (!vlib_buffer_alloc(vm, &index, 1))
		return false;
	vlib_buffer_t *buffer = vlib_get_buffer(vm, index), *last = buffer;
	buffer->flags = VLIB_BUFFER_TOTAL_LENGTH_VALID | VNET_BUFFER_F_LOCALLY_ORIGINATED | BUFFER_DECIDED;
	buffer->current_data = buffer->current_length = buffer->total_length_not_including_first_buffer = 0;
	memset(buffer->opaque, 0, sizeof(buffer->opaque));
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = *(const u32 *)context;
	if (!append_bytes(vm, buffer, &last, headers, headers_size) ||
	    !append_bytes(vm, buffer, &last, payload, payload_size)) {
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

/* The agent has had the datagram whole, so that its port can lead all its fragments to the pod's tun or its memif. */
static bool release_answer(u8 *bytes, u32 size)
{
	const struct settings *settings = memory.shape ? get_settings() : NULL;
	struct frame frame = { bytes, size, size };
	struct packet packet;
	if (!settings || parse_at(&frame, 0, bytes[0] >> 4, false, &packet) || packet.is_fragment)
		return false;
	const struct ends *ends = &packet.tuple.ends;
	struct diversion diversion = { memif_key_of(&ends->destination, packet.tuple.protocol,
						    ends->destination_port) };
	look_up_diversion(&diversion);
	if (packet.length <= settings->pod_mtu)
		return route_answer(&diversion.table, bytes, packet.length, NULL, 0);
	struct pieces pieces = { 0, true, random_number(), sizeof(struct ipv6_header),
				 offsetof(struct ipv6_header, next) };
	return !cut_into_fragments(bytes, &packet, &pieces, settings->pod_mtu, route_answer, &diversion.table);
}
