/* Serves tapwright.api. VPP stops its workers for each message that changes anything, so readers need no lock. */
#pragma once
#include <vlibapi/api.h>
#include <vlibmemory/api.h>
#include <vnet/format_fns.h>

#include "../../flow/core/question.h"
#include "answers.h"
#include "tap.h"

#include "tapwright.api_enum.h"
#include "tapwright.api_types.h"

#define REPLY_MSG_ID_BASE plugin.first_message_id
#include <vlibapi/api_helper_macros.h>

/* A string of fixed size need not end in a zero. */
#define TERMINATED(field) ((field)[sizeof(field) - 1] = 0, (const char *)(field))

static void vl_api_tapwright_info_t_handler(vl_api_tapwright_info_t *mp)
{
	vl_api_tapwright_info_reply_t *rmp;
	int rv = 0;
	REPLY_MACRO2_ZERO(VL_API_TAPWRIGHT_INFO_REPLY, ({
				  rmp->table_layout = htonl(TABLE_LAYOUT);
				  rmp->records = htonl(memory.shape ? memory.shape->records : 0);
				  rmp->fd = htonl(flow_file.fd);
				  rmp->outcome = flow_file.outcome;
				  rmp->file_errno = htonl(flow_file.error);
				  rmp->has_adopted = plugin.has_adopted;
			  }));
}

static void vl_api_tapwright_flows_open_t_handler(vl_api_tapwright_flows_open_t *mp)
{
	vl_api_tapwright_flows_open_reply_t *rmp;
	struct flow_header header = {
		.shape = { .seed = mp->seed, .records = ntohl(mp->records), .buckets = ntohl(mp->buckets) }
	};
	strncpy(header.node, TERMINATED(mp->node), NAME_SIZE);
	strncpy(header.boot, TERMINATED(mp->boot), NAME_SIZE);
	if (memory.shape)
		expire_datagrams(monotonic_nanoseconds() / SECOND + 1, 0);
	close_flows();
	int error = open_flows(TERMINATED(mp->path), header);
	int rv = !error ? 0 : error == EINVAL ? VNET_API_ERROR_INVALID_VALUE : VNET_API_ERROR_SYSCALL_ERROR_1;
	plugin.has_adopted = flow_file.outcome == FLOWS_KEPT;
	REPLY_MACRO(VL_API_TAPWRIGHT_FLOWS_OPEN_REPLY);
}

static void vl_api_tapwright_flows_adopt_t_handler(vl_api_tapwright_flows_adopt_t *mp)
{
	vl_api_tapwright_flows_adopt_reply_t *rmp;
	u32 size = ntohl(mp->size);
	int rv = memory.shape && size % sizeof(struct flow) == 0 ? 0 : VNET_API_ERROR_INVALID_VALUE;
	for (u32 at = 0; !rv && at < size; at += sizeof(struct flow)) {
		struct work work = { .now = monotonic_nanoseconds() / SECOND, .generation = memory.shape->generation };
		memcpy(&work.draft, mp->flows + at, sizeof(work.draft));
		adopt_flow(&work);
	}
	plugin.has_adopted |= !rv;
	REPLY_MACRO(VL_API_TAPWRIGHT_FLOWS_ADOPT_REPLY);
}

static void vl_api_tapwright_table_change_t_handler(vl_api_tapwright_table_change_t *mp)
{
	vl_api_tapwright_table_change_reply_t *rmp;
	struct table *table = table_named(TERMINATED(mp->table));
	u32 row_size = ntohl(mp->row_size), done = 0;
	int error = 0, rv = 0;
	if (!table)
		rv = VNET_API_ERROR_NO_SUCH_TABLE;
	else if (row_size != table->rows.key_size + (mp->is_add ? table->rows.value_size : 0))
		rv = VNET_API_ERROR_INVALID_VALUE;
	for (; !rv && done < ntohl(mp->size) / row_size; done++) {
		const u8 *row = mp->rows + (size_t)done * row_size;
		if ((error = mp->is_add ? write_row(table, row, row + table->rows.key_size) : delete_row(table, row)))
			break;
	}
	if (memory.shape)
		memory.shape->generation++;
	REPLY_MACRO2(VL_API_TAPWRIGHT_TABLE_CHANGE_REPLY, ({
			     rmp->done = htonl(done);
			     rmp->row_errno = htonl(error);
		     }));
}

static void vl_api_tapwright_table_read_t_handler(vl_api_tapwright_table_read_t *mp)
{
	static const struct table none;
	vl_api_tapwright_table_read_reply_t *rmp;
	const struct table *found = table_named(TERMINATED(mp->table)), *table = found ? found : &none;
	const struct rows *rows = &table->rows;
	u32 cursor = ntohl(mp->cursor), most = clib_min(ntohl(mp->max_size), 1 << 20);
	u8 *bytes = NULL;
	int rv = found ? 0 : VNET_API_ERROR_NO_SUCH_TABLE;
	for (; cursor < rows->bucket_count && vec_len(bytes) < most; cursor++)
		for (const struct row *row = rows->buckets[cursor]; row; row = row->next)
			vec_add(bytes, (const u8 *)row->words, rows->key_size + rows->value_size);
	REPLY_MACRO3_ZERO(VL_API_TAPWRIGHT_TABLE_READ_REPLY, vec_len(bytes), ({
				  rmp->cursor = htonl(cursor < rows->bucket_count ? cursor : 0);
				  rmp->changes = htonl(table->changes);
				  rmp->count = htonl(rows->count);
				  rmp->capacity = htonl(table->capacity);
				  rmp->key_size = htonl(rows->key_size);
				  rmp->value_size = htonl(rows->value_size);
				  rmp->size = htonl(vec_len(bytes));
				  clib_memcpy(rmp->rows, bytes, vec_len(bytes));
			  }));
	vec_free(bytes);
}

static bool has_feature(const char *arc, const char *node, u32 sw_if_index)
{
	return vnet_feature_is_enabled(arc, node, sw_if_index) > 0;
}

/* VPP counts how often a feature has been turned on. */
static void set_feature(const char *arc, const char *node, u32 sw_if_index, bool is_on)
{
	if (has_feature(arc, node, sw_if_index) != is_on)
		vnet_feature_enable_disable(arc, node, sw_if_index, is_on, NULL, 0);
}

/* VPP's iavf driver offers this, and crashes at its first large segment: it never allocates its `ph_bufs`. */
static bool can_cut_segments(u32 sw_if_index)
{
	const vnet_hw_interface_t *hardware = vnet_get_sup_hw_interface(vnet_get_main(), sw_if_index);
	const char *driver = vnet_get_device_class(vnet_get_main(), hardware->dev_class_index)->name;
	return hardware->caps & VNET_HW_IF_CAP_TCP_GSO && strcmp(driver, "iavf") != 0;
}

static u16 vlan_of(u32 sw_if_index)
{
	const vnet_sw_interface_t *interface = vnet_get_sw_interface(vnet_get_main(), sw_if_index);
	return interface->type == VNET_SW_INTERFACE_TYPE_SUB ? interface->sub.eth.outer_vlan_id : 0;
}

/* Makes an interface's output node a next node of one of ours, and returns its place among those. */
static u16 add_output_to(const char *node, u32 sw_if_index)
{
	vlib_main_t *vm = vlib_get_main();
	return vlib_node_add_next(vm, vlib_get_node_by_name(vm, (u8 *)node)->index,
				  vnet_get_sup_hw_interface(vnet_get_main(), sw_if_index)->output_node_index);
}

static bool do_uplinks_take_segments(void)
{
	for (u32 index = 0; index < vec_len(plugin.ports); index++)
		if (plugin.ports[index].origin == FROM_UPLINK && !plugin.ports[index].takes_segments)
			return false;
	return true;
}

static void vl_api_tapwright_port_set_t_handler(vl_api_tapwright_port_set_t *mp)
{
	vl_api_tapwright_port_set_reply_t *rmp;
	u32 sw_if_index = ntohl(mp->sw_if_index), link = ntohl(mp->link);
	int rv = !vnet_sw_if_index_is_api_valid(sw_if_index) ? VNET_API_ERROR_INVALID_SW_IF_INDEX
		 : mp->origin > FROM_HOST		     ? VNET_API_ERROR_INVALID_VALUE
							     : 0;
	if (!rv) {
		struct arrival arrival = { .origin = mp->origin,
					   .link = link,
					   .is_decrypted = mp->origin == FROM_TUNNEL };
		vec_validate(plugin.ports, sw_if_index);
		bool takes_segments = can_cut_segments(sw_if_index);
		plugin.ports[sw_if_index] = (struct port){};
		if (mp->is_add)
			plugin.ports[sw_if_index] = (struct port){ way_of(&arrival), mp->origin, link, takes_segments,
								   .vlan = vlan_of(sw_if_index) };
		if (mp->is_add) {
			plugin.ports[sw_if_index].next[false] = add_output_to("tapwright-ip6", sw_if_index);
			plugin.ports[sw_if_index].next[true] = add_output_to("tapwright-ip4", sw_if_index);
		}
		plugin.uplinks_take_segments = do_uplinks_take_segments();
		/* An interface that is no longer a port keeps the nodes, which then drop its packets. */
		set_feature("ip4-unicast", "tapwright-ip4", sw_if_index, true);
		set_feature("ip6-unicast", "tapwright-ip6", sw_if_index, true);
		set_feature("ip4-punt", "tapwright-punt4", 0, true);
		set_feature("ip6-punt", "tapwright-punt6", 0, true);
	}
	REPLY_MACRO(VL_API_TAPWRIGHT_PORT_SET_REPLY);
}

static void vl_api_tapwright_port_dump_t_handler(vl_api_tapwright_port_dump_t *mp)
{
	vl_api_registration_t *rp = vl_api_client_index_to_registration(mp->client_index);
	u32 wanted = ntohl(mp->sw_if_index), context = mp->context;
	bool punts = has_feature("ip4-punt", "tapwright-punt4", 0) && has_feature("ip6-punt", "tapwright-punt6", 0);
	for (u32 index = 0; rp && punts && index < vec_len(plugin.ports); index++) {
		const struct port *port = &plugin.ports[index];
		vl_api_tapwright_port_details_t *rmp;
		if (!port->way || (wanted != ~0U && wanted != index) ||
		    !has_feature("ip4-unicast", "tapwright-ip4", index) ||
		    !has_feature("ip6-unicast", "tapwright-ip6", index))
			continue;
		REPLY_MACRO_DETAILS4(VL_API_TAPWRIGHT_PORT_DETAILS, rp, context, ({
					     rmp->sw_if_index = htonl(index);
					     rmp->origin = port->origin;
					     rmp->link = htonl(port->link);
					     rmp->has_tunnel_offload = port->takes_wrapped_segments;
				     }));
	}
}

static void vl_api_tapwright_tunnel_offload_set_t_handler(vl_api_tapwright_tunnel_offload_set_t *mp)
{
	vl_api_tapwright_tunnel_offload_set_reply_t *rmp;
	u32 sw_if_index = ntohl(mp->sw_if_index);
	int rv = port_of(sw_if_index)->origin == FROM_UPLINK ? 0 : VNET_API_ERROR_INVALID_SW_IF_INDEX;
	if (!rv)
		plugin.ports[sw_if_index].takes_wrapped_segments = mp->is_on;
	REPLY_MACRO(VL_API_TAPWRIGHT_TUNNEL_OFFLOAD_SET_REPLY);
}

static void vl_api_tapwright_tap_create_t_handler(vl_api_tapwright_tap_create_t *mp)
{
	vl_api_tapwright_tap_create_reply_t *rmp;
	int fd = open_tap(TERMINATED(mp->host_namespace), TERMINATED(mp->host_if_name)), rv = 0;
	u32 sw_if_index = fd < 0 ? ~0U : add_tap(fd, mp->mac_address);
	REPLY_MACRO2(VL_API_TAPWRIGHT_TAP_CREATE_REPLY, ({
			     rmp->sw_if_index = htonl(sw_if_index);
			     rmp->tap_errno = htonl(fd < 0 ? -fd : 0);
		     }));
}

static void vl_api_tapwright_tap_delete_t_handler(vl_api_tapwright_tap_delete_t *mp)
{
	vl_api_tapwright_tap_delete_reply_t *rmp;
	int rv = delete_tap(ntohl(mp->sw_if_index)) ? 0 : VNET_API_ERROR_INVALID_SW_IF_INDEX;
	REPLY_MACRO(VL_API_TAPWRIGHT_TAP_DELETE_REPLY);
}

static void vl_api_tapwright_drops_take_t_handler(vl_api_tapwright_drops_take_t *mp)
{
	static struct drop_event events[MAX_EVENTS];
	vl_api_tapwright_drops_take_reply_t *rmp;
	int rv = 0;
	clib_spinlock_lock(&plugin.events_lock);
	u32 dropped = plugin.dropped, size = clib_min(dropped, MAX_EVENTS) * sizeof(*events);
	memcpy(events, plugin.events, size);
	plugin.dropped = 0;
	clib_spinlock_unlock(&plugin.events_lock);
	REPLY_MACRO3(VL_API_TAPWRIGHT_DROPS_TAKE_REPLY, size, ({
			     rmp->dropped = htonl(dropped);
			     rmp->size = htonl(size);
			     memcpy(rmp->drops, events, size);
		     }));
}

static void vl_api_tapwright_explain_t_handler(vl_api_tapwright_explain_t *mp)
{
	vl_api_tapwright_explain_reply_t *rmp;
	struct question question = {};
	int rv = memory.shape && ntohl(mp->size) == sizeof(question) ? 0 : VNET_API_ERROR_INVALID_VALUE;
	if (!rv) {
		struct work work = { .now = monotonic_nanoseconds() / SECOND };
		memcpy(&question, mp->question, sizeof(question));
		answer_question(&work, &question);
	}
	REPLY_MACRO3(VL_API_TAPWRIGHT_EXPLAIN_REPLY, sizeof(question), ({
			     rmp->size = htonl(sizeof(question));
			     memcpy(rmp->answer, &question, sizeof(question));
		     }));
}

static void vl_api_tapwright_answers_hold_t_handler(vl_api_tapwright_answers_hold_t *mp)
{
	vl_api_tapwright_answers_hold_reply_t *rmp;
	int rv = connect_to_agent(TERMINATED(mp->path)) ? 0 : VNET_API_ERROR_SYSCALL_ERROR_1;
	REPLY_MACRO(VL_API_TAPWRIGHT_ANSWERS_HOLD_REPLY);
}

static void vl_api_tapwright_answer_release_t_handler(vl_api_tapwright_answer_release_t *mp)
{
	vl_api_tapwright_answer_release_reply_t *rmp;
	u32 size = ntohl(mp->size);
	int rv = !size || (size >= sizeof(struct ipv4_header) && release_answer(mp->packet, size))
			 ? 0
			 : VNET_API_ERROR_INVALID_VALUE;
	plugin.answer_lease = monotonic_nanoseconds() / SECOND + ANSWER_LEASE_SECONDS;
	REPLY_MACRO(VL_API_TAPWRIGHT_ANSWER_RELEASE_REPLY);
}

static void vl_api_tapwright_missed_answers_take_t_handler(vl_api_tapwright_missed_answers_take_t *mp)
{
	vl_api_tapwright_missed_answers_take_reply_t *rmp;
	int rv = 0;
	clib_spinlock_lock(&plugin.events_lock);
	u8 *packets = plugin.missed_answers;
	plugin.missed_answers = NULL;
	clib_spinlock_unlock(&plugin.events_lock);
	REPLY_MACRO3(VL_API_TAPWRIGHT_MISSED_ANSWERS_TAKE_REPLY, vec_len(packets), ({
			     rmp->size = htonl(vec_len(packets));
			     clib_memcpy(rmp->packets, packets, vec_len(packets));
		     }));
	vec_free(packets);
}

#include "tapwright.api.c"

static void serve_messages(void)
{
	static const u16 readers[] = { VL_API_TAPWRIGHT_INFO,
				       VL_API_TAPWRIGHT_TABLE_READ,
				       VL_API_TAPWRIGHT_PORT_DUMP,
				       VL_API_TAPWRIGHT_DROPS_TAKE,
				       VL_API_TAPWRIGHT_EXPLAIN,
				       VL_API_TAPWRIGHT_ANSWER_RELEASE,
				       VL_API_TAPWRIGHT_MISSED_ANSWERS_TAKE };
	plugin.first_message_id = setup_message_id_table();
	for (size_t i = 0; i < ARRAY_LEN(readers); i++)
		vl_api_set_msg_thread_safe(vlibapi_get_main(), plugin.first_message_id + readers[i], 1);
}
