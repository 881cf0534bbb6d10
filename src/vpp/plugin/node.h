/* The graph nodes. */
#pragma once
#include "join.h"
#include "passage.h"
#include "receive.h"

INLINE struct worker *start_frame(vlib_main_t *vm, vlib_node_runtime_t *node)
{
	struct worker *worker = &plugin.workers[vm->thread_index];
	worker->vm = vm;
	worker->node = node;
	worker->settings = memory.shape ? get_settings() : NULL;
	worker->nanoseconds = monotonic_nanoseconds();
	worker->work.now = worker->nanoseconds / SECOND;
	worker->work.generation = memory.shape ? memory.shape->generation : 0;
	worker->route = (struct route){};
	worker->diversion = (struct diversion){};
	worker->switched = (struct switched){};
	worker->sender = (struct sender){};
	worker->peer_destination = (struct address){};
	worker->peer = NULL;
	worker->may_join = false;
	worker->needs_rewrite_node &= worker->turn == vm->main_loop_count;
	worker->turn = vm->main_loop_count;
	worker->copied_buffers = 0;
	return worker;
}

INLINE uword run_unicast(vlib_main_t *vm, vlib_node_runtime_t *node, vlib_frame_t *frame, bool v4)
{
	struct worker *worker = start_frame(vm, node);
	const struct settings *settings = worker->settings;
	u32 *indexes = vlib_frame_vector_args(frame), count = frame->n_vectors;
	vlib_buffer_t *buffers[VLIB_FRAME_SIZE];
	struct candidate candidates[VLIB_FRAME_SIZE];
	struct passage passage = {};
	if (!settings)
		return vlib_error_drop_buffers(vm, node, indexes, 1, count, NEXT_DROP, plugin.counting_node,
					       DROP_NO_PATH);
	const struct batch batch = { *memory.shape,	   memory.index,	   memory.flows,
				     memory.log,	   worker->work.now,	   settings->pod_mtu,
				     settings->uplink_mtu, settings->overlay_port, settings->wireguard_port };
	vlib_get_buffers(vm, indexes, buffers, count);
	find_candidates(worker, buffers, candidates, count, v4, &batch);
	for (u32 i = 0; i < count; i++) {
		prefetch_ahead(buffers, i, count);
		if (LIKELY(send_if_plain(worker, &passage, indexes[i], buffers[i], &candidates[i], v4, &batch)))
			continue;
		passage.flow = NULL;
		worker->needs_rewrite_node = true;
		receive_packet(worker, indexes[i], v4 ? 4 : 6, false);
	}
	if (worker->may_join)
		join_outputs(worker);
	flush_outputs(worker);
	return count;
}

/* No packet of a port reaches the host without the core's verdict. */
INLINE uword run_punted(vlib_main_t *vm, vlib_node_runtime_t *node, vlib_frame_t *frame, u8 version)
{
	struct worker *worker = start_frame(vm, node);
	u32 *indexes = vlib_frame_vector_args(frame);
	for (u32 i = 0; i < frame->n_vectors; i++) {
		vlib_buffer_t *buffer = vlib_get_buffer(vm, indexes[i]);
		u16 next;
		if (buffer->flags & BUFFER_DECIDED || !port_of(vnet_buffer(buffer)->sw_if_index[VLIB_RX])->way) {
			vnet_feature_next_u16(&next, buffer);
			output(worker, indexes[i], next);
		} else {
			receive_packet(worker, indexes[i], version, true);
		}
	}
	flush_outputs(worker);
	return frame->n_vectors;
}

/* VPP sends WireGuard's packets by the main table. Returns true if a rule has another way for this one, to look up. */
INLINE bool reroute_if_encrypted(vlib_buffer_t *buffer, __be16 port, bool v4)
{
	u32 link_header = vnet_buffer(buffer)->ip.save_rewrite_length;
	const u8 *ip = (u8 *)vlib_buffer_get_current(buffer) + link_header;
	if (buffer->flags & VNET_BUFFER_F_IS_DVR ||
	    buffer->current_length < link_header + plain_header_size(v4) + UDP_HEADER ||
	    protocol_of(ip, v4) != PROTOCOL_UDP || (v4 && !is_whole_ipv4(ip)))
		return false;
	struct ends ends = ends_of(ip, v4);
	u32 table = ends.source_port == port && is_held_by(&ends.source, HELD_BY_HOST)
			    ? table_for_node(&ends.destination)
			    : MAIN_TABLE;
	if (LIKELY(table == MAIN_TABLE))
		return false;
	const dpo_id_t *way = load_balance_get_bucket_i(paths_to(table, &ends.destination), 0);
	if (way->dpoi_type == DPO_ADJACENCY && way->dpoi_index == vnet_buffer(buffer)->ip.adj_index[VLIB_TX])
		return false;
	vlib_buffer_advance(buffer, link_header);
	vnet_buffer(buffer)->sw_if_index[VLIB_TX] = table;
	return true;
}

/*
 * VPP drops a bridged frame unless the link's output arc has a feature. Such a frame keeps the Ethernet header that it
 * came with. So the host's needs a tag for a sub-interface. A sub-interface's goes to a filter, which expects IP after
 * 14 bytes. That tag is only stepped over, since VPP answers a solicitation with the header that it had.
 */
INLINE uword run_sent(vlib_main_t *vm, vlib_node_runtime_t *node, vlib_frame_t *frame, bool v4)
{
	const struct settings *settings = memory.shape ? get_settings() : NULL;
	u32 *indexes = vlib_frame_vector_args(frame);
	u16 nexts[VLIB_FRAME_SIZE];
	for (u32 i = 0; i < frame->n_vectors; i++) {
		vlib_buffer_t *buffer = vlib_get_buffer(vm, indexes[i]);
		if (settings && settings->encrypts && reroute_if_encrypted(buffer, settings->wireguard_port, v4)) {
			nexts[i] = v4 ? NEXT_LOOKUP4 : NEXT_LOOKUP6;
			continue;
		}
		const u32 *links = vnet_buffer(buffer)->sw_if_index;
		u16 vlan = port_of(links[VLIB_TX])->vlan;
		bool is_tagged = get16((u8 *)vlib_buffer_get_current(buffer) + BOTH_MACS) == net16(TYPE_VLAN);
		if (UNLIKELY(vlan && !is_tagged)) {
			add_tag(buffer, vlan);
		} else if (UNLIKELY(is_tagged && !vlan && port_of(links[VLIB_RX])->vlan)) {
			vlib_buffer_advance(buffer, VLAN_TAG);
			vnet_buffer(buffer)->ip.save_rewrite_length = ETHERNET_HEADER;
		}
		vnet_feature_next_u16(&nexts[i], buffer);
	}
	vlib_buffer_enqueue_to_next(vm, node, indexes, nexts, frame->n_vectors);
	return frame->n_vectors;
}

INLINE uword run_frames(vlib_main_t *vm, vlib_node_runtime_t *node, vlib_frame_t *frame)
{
	struct worker *worker = start_frame(vm, node);
	u32 *indexes = vlib_frame_vector_args(frame), count = frame->n_vectors;
	vlib_buffer_t *buffers[VLIB_FRAME_SIZE];
	vlib_get_buffers(vm, indexes, buffers, count);
	for (u32 i = 0; i < count; i++) {
		prefetch_ahead(buffers, i, count);
		if (!follow_last_frame(worker, indexes[i], buffers[i]))
			receive_frame(worker, indexes[i], buffers[i]);
	}
	flush_outputs(worker);
	return count;
}

#define DEFINE_NODE(symbol, title, arc, call, ...) \
	static uword run_##symbol(vlib_main_t *vm, vlib_node_runtime_t *node, vlib_frame_t *frame) \
	{ \
		return call; \
	} \
	VLIB_REGISTER_NODE(symbol, static) = { \
		.function = run_##symbol, \
		.name = title, \
		.vector_size = sizeof(u32), \
		.format_trace = format_verdict_trace, \
		.n_next_nodes = NEXTS, \
		.next_nodes = { "error-drop", "ip4-lookup", "ip6-lookup", "ip4-rewrite", "ip6-rewrite", "ip4-punt", \
				"ip6-punt", "interface-output" }, \
	}; \
	VNET_FEATURE_INIT(symbol, \
			  static) = { .arc_name = arc, .node_name = title, .runs_before = VNET_FEATURES(__VA_ARGS__) }

DEFINE_NODE(unicast4, "tapwright-ip4", "ip4-unicast", run_unicast(vm, node, frame, true), "ip4-lookup");
DEFINE_NODE(unicast6, "tapwright-ip6", "ip6-unicast", run_unicast(vm, node, frame, false), "ip6-lookup");
DEFINE_NODE(punted4, "tapwright-punt4", "ip4-punt", run_punted(vm, node, frame, 4), "ip4-punt-acl",
	    "ip4-punt-redirect");
DEFINE_NODE(punted6, "tapwright-punt6", "ip6-punt", run_punted(vm, node, frame, 6), "ip6-punt-acl",
	    "ip6-punt-redirect");
DEFINE_NODE(sent4, "tapwright-output4", "ip4-output", run_sent(vm, node, frame, true), "ip4-outacl",
	    "interface-output");
DEFINE_NODE(sent6, "tapwright-output6", "ip6-output", run_sent(vm, node, frame, false), "ip6-outacl",
	    "interface-output");
DEFINE_NODE(switched, "tapwright-switch", "device-input", run_frames(vm, node, frame), "ethernet-input");

/* The ports of VPP's newer drivers, such as iavf, start this arc in place of device-input. */
VNET_FEATURE_INIT(switched_port, static) = { .arc_name = "port-rx-eth",
					     .node_name = "tapwright-switch",
					     .runs_before = VNET_FEATURES("ethernet-input") };
VNET_FEATURE_INIT(counted_port, static) = { .arc_name = "port-rx-eth",
					    .node_name = "stats-collect-rx",
					    .runs_before = VNET_FEATURES("bond-input", "tapwright-switch") };
