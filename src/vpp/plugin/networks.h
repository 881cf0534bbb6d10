/* Sends the frames of further networks where the core's switch says. None of them ever meets VPP's routes unwrapped. */
#pragma once
#include "../../flow/core/switch.h"
#include "send.h"

#define VLAN_TAG 4
#define VLAN_ID 0x0fff
#define BOTH_MACS 12
#define MAX_COPIED_BUFFERS 4096
#define LARGEST_WRAPPING (sizeof(struct ipv6_header) + UDP_HEADER + VXLAN_HEADER)

static void drop_frame(struct worker *worker, u32 index, enum drop_reason reason)
{
	vlib_get_buffer(worker->vm, index)->error = plugin.first_counter + reason;
	output(worker, index, NEXT_DROP);
}

INLINE void add_tag(vlib_buffer_t *buffer, u16 vlan)
{
	u8 *frame = vlib_buffer_push_uninit(buffer, VLAN_TAG);
	memmove(frame, frame + VLAN_TAG, BOTH_MACS);
	put32(frame + BOTH_MACS, net32((u32)TYPE_VLAN << 16 | vlan));
	vnet_buffer(buffer)->l2_hdr_offset = buffer->current_data;
}

/* A row may outlive its interface, whose index then goes to another. */
INLINE bool is_pods_port(u32 link)
{
	return vnet_get_sw_interface_or_null(vnet_get_main(), link) && !port_of(link)->way;
}

/* VPP's drivers take whatever length they are given, and some have no room for it. */
INLINE u32 longest_frame_for(u32 link)
{
	return ETHERNET_HEADER + VLAN_TAG + vnet_sw_interface_get_mtu(vnet_get_main(), link, VNET_MTU_L3);
}

INLINE void frame_to_port(struct worker *worker, u32 index, vlib_buffer_t *buffer, const struct port_id *port)
{
	if (UNLIKELY(port->vlan ? !vnet_get_sw_interface_or_null(vnet_get_main(), port->link)
				: !is_pods_port(port->link)))
		return drop_frame(worker, index, DROP_NO_PATH);
	if (UNLIKELY(vlib_buffer_length_in_chain(worker->vm, buffer) > longest_frame_for(port->link) &&
		     !(buffer->flags & VNET_BUFFER_F_GSO)))
		return drop_frame(worker, index, DROP_TOO_BIG);
	if (port->vlan)
		add_tag(buffer, port->vlan);
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = port->link;
	output(worker, index, NEXT_OUTPUT);
}

/* A buffer has too little room in front for the headers of both VXLAN and WireGuard, so this puts another before it. */
static bool add_headroom(vlib_main_t *vm, u32 *index)
{
	u32 first;
	if (!vlib_buffer_alloc(vm, &first, 1))
		return false;
	vlib_buffer_t *head = vlib_get_buffer(vm, first), *rest = vlib_get_buffer(vm, *index);
	memcpy(head->opaque, rest->opaque, sizeof(head->opaque));
	head->flags = VLIB_BUFFER_NEXT_PRESENT | VLIB_BUFFER_TOTAL_LENGTH_VALID;
	head->current_data = LARGEST_WRAPPING;
	head->current_length = 0;
	head->next_buffer = *index;
	head->total_length_not_including_first_buffer = vlib_buffer_length_in_chain(vm, rest);
	*index = first;
	return true;
}

static void frame_to_peer(struct worker *worker, u32 index, const struct address *node, u32 vni)
{
	const struct peer *peer = find_network_peers(node);
	vlib_buffer_t *buffer = vlib_get_buffer(worker->vm, index);
	const u8 *frame = vlib_buffer_get_current(buffer);
	u32 length = vlib_buffer_length_in_chain(worker->vm, buffer);
	u32 hash = stir(get64(frame) ^ stir(get32(frame + sizeof(u64))));
	if (!peer || length > ETHERNET_HEADER + peer->mtu)
		return drop_frame(worker, index, peer ? DROP_TOO_BIG : DROP_NO_PATH);
	bool is_encrypted = peer->path == PATH_WIREGUARD;
	if (is_encrypted && !add_headroom(worker->vm, &index))
		return drop_frame(worker, index, DROP_NO_BUFFER);
	buffer = vlib_get_buffer(worker->vm, index);
	u32 size = wrap_frame(vlib_buffer_get_current(buffer), length, peer, vni, hash, ECN_NONE);
	vlib_buffer_push_uninit(buffer, size);
	if (!is_ipv4(node))
		fill_checksum(worker->vm, buffer, PROTOCOL_UDP, sizeof(struct ipv6_header), size + length);
	struct departure departure = { worker, is_encrypted ? BY_WIREGUARD : BY_ROUTES, peer,
				       .table = table_for_node(node), .keeps_ttl = true };
	send_buffer(&departure, index);
}

/* Nothing is sent until the node returns, so without a limit a flood could take the buffers that the uplink needs. */
static bool copy_frame(struct worker *worker, vlib_buffer_t *buffer, u32 *index)
{
	vlib_main_t *vm = worker->vm;
	worker->copied_buffers += 2 + vlib_buffer_length_in_chain(vm, buffer) / vlib_buffer_get_default_data_size(vm);
	vlib_buffer_t *copy = worker->copied_buffers <= MAX_COPIED_BUFFERS ? vlib_buffer_copy(vm, buffer) : NULL;
	if (copy)
		*index = vlib_get_buffer_index(vm, copy);
	else
		count_drop(DROP_NO_BUFFER);
	return copy;
}

static void flood_frame(struct worker *worker, u32 index, const struct switching *switching)
{
	vlib_main_t *vm = worker->vm;
	vlib_buffer_t *buffer = vlib_get_buffer(vm, index);
	const struct port_id *port;
	const struct address *node;
	u32 copy;
	for (u32 place = 0; place < switching->network.places; place++)
		if ((port = flooded_port(switching, place)) && copy_frame(worker, buffer, &copy))
			frame_to_port(worker, copy, vlib_get_buffer(vm, copy), port);
	for (u32 place = 0; (node = flooded_peer(switching, place)); place++)
		if (copy_frame(worker, buffer, &copy))
			frame_to_peer(worker, copy, node, switching->number);
	vlib_buffer_free_one(vm, index);
}

INLINE void dispatch_frame(struct worker *worker, u32 index, vlib_buffer_t *buffer, const struct switching *switching)
{
	if (LIKELY(switching->to.port.link))
		frame_to_port(worker, index, buffer, &switching->to.port);
	else if (is_flooded(switching))
		flood_frame(worker, index, switching);
	else
		frame_to_peer(worker, index, &switching->to.node, switching->number);
}

struct cut_frame {
	struct worker *worker;
	const struct switching *switching;
};

static bool dispatch_segment(void *context, const u8 *headers, u32 headers_size, const u8 *payload, u32 payload_size)
{
	const struct cut_frame *cut = context;
	u32 index;
	if (!make_packet(cut->worker, headers, headers_size, payload, payload_size, &index))
		return false;
	vlib_buffer_t *buffer = vlib_get_buffer(cut->worker->vm, index);
	vlib_buffer_advance(buffer, -ETHERNET_HEADER);
	dispatch_frame(cut->worker, index, buffer, cut->switching);
	return true;
}

INLINE bool takes_unfinished(const struct port_id *port)
{
	const vnet_hw_interface_t *hardware =
		port->link && !port->vlan ? vnet_get_sup_hw_interface_api_visible_or_null(vnet_get_main(), port->link)
					  : NULL;
	return hardware && hardware->caps & VNET_HW_IF_CAP_TCP_GSO;
}

/* This is for a frame whose sender has left its checksum or its segmentation to the NIC. */
static void send_unfinished_frame(struct worker *worker, const struct switching *switching)
{
	u16 type = net16(get16(worker->frame.bytes + BOTH_MACS));
	if (type != TYPE_IPV4 && type != TYPE_IPV6) {
		if (worker->frame.segment_size)
			return drop_packet(worker, DROP_NOT_IP);
		/* The checksum was that of the tunnel which the frame has left. */
		clear_offloads(worker->buffer);
		return dispatch_frame(worker, worker->buffer_index, worker->buffer, switching);
	}
	vlib_buffer_advance(worker->buffer, ETHERNET_HEADER);
	take_in_hand(worker, worker->buffer_index);
	enum drop_reason reason = read_in_hand(worker, type == TYPE_IPV4 ? 4 : 6);
	if (reason || (reason = restate_offloads(worker)))
		return drop_packet(worker, reason);
	if (!takes_unfinished(&switching->to.port) || !has_plain_header(&worker->work.packet)) {
		struct cut_frame cut = { worker, switching };
		if (worker->frame.segment_size) {
			cut_into_segments(flatten(worker), &worker->work.packet, worker->frame.segment_size,
					  dispatch_segment, &cut);
			return vlib_buffer_free_one(worker->vm, worker->buffer_index);
		}
		finish_checksum(worker);
	}
	vlib_buffer_advance(worker->buffer, -ETHERNET_HEADER);
	dispatch_frame(worker, worker->buffer_index, worker->buffer, switching);
}

/* Sends the frame in hand, which starts with its Ethernet header. */
INLINE void send_frame(struct worker *worker, const struct switching *switching)
{
	vlib_buffer_t *buffer = worker->buffer;
	if (UNLIKELY(buffer->flags & VNET_BUFFER_F_GSO || is_checksum_pending(buffer)))
		return send_unfinished_frame(worker, switching);
	clear_offloads(buffer);
	dispatch_frame(worker, worker->buffer_index, buffer, switching);
}

/* Takes the tag off a frame from an uplink if a network is bridged to its VLAN, and returns that. Otherwise zero. */
INLINE u32 take_bridged_vlan(vlib_buffer_t *buffer, u32 link)
{
	u8 *frame = vlib_buffer_get_current(buffer);
	struct port_id port = { link, net16(get16(frame + ETHERNET_HEADER)) & VLAN_ID };
	if (LIKELY(get16(frame + BOTH_MACS) != net16(TYPE_VLAN)) ||
	    buffer->current_length < ETHERNET_HEADER + VLAN_TAG || !find_network_ports(&port))
		return 0;
	memmove(frame + VLAN_TAG, frame, BOTH_MACS);
	vlib_buffer_advance(buffer, VLAN_TAG);
	return port.vlan;
}

#define IPV4_SOURCE_AT (ETHERNET_HEADER + offsetof(struct ipv4_header, source))
#define IPV6_SOURCE_AT (ETHERNET_HEADER + offsetof(struct ipv6_header, source))
#define HOP_LIMIT_AT (ETHERNET_HEADER + offsetof(struct ipv6_header, hop_limit))

/* Notes the frame in hand if the core's switch reads no more of it than its Ethernet header and its IP source. */
INLINE void note_switched_frame(struct worker *worker, const struct switching *switching)
{
	const struct port_id *to = &switching->to.port;
	const u8 *frame = worker->frame.bytes;
	u16 type = net16(get16(frame + BOTH_MACS));
	if (!to->link || to->vlan || switching->from.port.vlan || (type != TYPE_IPV4 && type != TYPE_IPV6) ||
	    !is_pods_port(to->link))
		return;
	struct switched *last = &worker->switched;
	*last = (struct switched){ switching->from.port.link, to->link, longest_frame_for(to->link) };
	memcpy(last->ethernet, frame, ETHERNET_HEADER);
	if (find_network_ports(&switching->from.port)->is_router)
		return;
	last->source_size = type == TYPE_IPV4 ? sizeof(__be32) : sizeof(struct address);
	memcpy(last->source, frame + (type == TYPE_IPV4 ? IPV4_SOURCE_AT : IPV6_SOURCE_AT), last->source_size);
}

INLINE bool has_last_source(const struct switched *last, const u8 *frame, u32 size)
{
	if (last->source_size == sizeof(__be32))
		return size >= IPV4_SOURCE_AT + sizeof(__be32) && get32(frame + IPV4_SOURCE_AT) == get32(last->source);
	return !last->source_size ||
	       (size >= ETHERNET_HEADER + sizeof(struct ipv6_header) && frame[HOP_LIMIT_AT] != DISCOVERY_HOP_LIMIT &&
		!memcmp(frame + IPV6_SOURCE_AT, last->source, sizeof(last->source)));
}

/* Frames come in trains. This sends one the way of the last and returns true, or else leaves it as it is. */
INLINE bool follow_last_frame(struct worker *worker, u32 index, vlib_buffer_t *buffer)
{
	const struct switched *last = &worker->switched;
	const u8 *frame = vlib_buffer_get_current(buffer);
	u32 size = buffer->current_length;
	if (vnet_buffer(buffer)->sw_if_index[VLIB_RX] != last->from ||
	    buffer->flags & (NEVER_PLAIN | VNET_BUFFER_F_OFFLOAD) || size < ETHERNET_HEADER ||
	    size > last->max_length || memcmp(frame, last->ethernet, ETHERNET_HEADER) ||
	    !has_last_source(last, frame, size))
		return false;
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = last->to;
	output(worker, index, NEXT_OUTPUT);
	return true;
}

/* Takes any frame of a pod's further interface, or of an uplink that has a network on it. */
INLINE void receive_frame(struct worker *worker, u32 index, vlib_buffer_t *buffer)
{
	u32 link = vnet_buffer(buffer)->sw_if_index[VLIB_RX];
	bool is_uplink = port_of(link)->origin == FROM_UPLINK;
	u32 vlan = is_uplink ? take_bridged_vlan(buffer, link) : 0;
	if (is_uplink && !vlan) {
		u16 next;
		vnet_feature_next_u16(&next, buffer);
		return output(worker, index, next);
	}
	take_in_hand(worker, index);
	struct switching switching = { .from = { { link, vlan }, .time = worker->work.now } };
	enum drop_reason reason = worker->settings ? switch_from_port(&worker->frame, &switching, false) : DROP_NO_PATH;
	worker->work.arrival.origin = is_uplink ? FROM_UPLINK : FROM_POD;
	if (LIKELY(!reason)) {
		note_switched_frame(worker, &switching);
		return send_frame(worker, &switching);
	}
	worker->work.packet.tuple = (struct tuple){};
	drop_packet(worker, reason);
}
