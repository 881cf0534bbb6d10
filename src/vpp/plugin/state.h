/* What the plugin's files share: its ports, and what each thread has in hand. */
#pragma once
#include <vlib/vlib.h>
#include <vnet/feature/feature.h>
#include <vnet/ip/ip.h>

#include "../../flow/native/checksum.h"
#include "../../flow/native/flow-file.h"
#include "../../flow/native/reassembly.h"

/* The core has seen this packet, so it passes the punt path untouched. */
#define BUFFER_DECIDED VNET_BUFFER_F_AVAIL9

#define MAX_EVENTS 1000
/* So many packets may wait for their next nodes. One large segment can become many. */
#define MAX_OUTPUTS 1024
/* VPP reads a little past the ends of the arrays that it is handed. */
#define VECTOR_SLACK 64
#define MAX_SPARES 128
#define WORTH_JOINING 512
#define ERROR_RECIPIENTS 1024

/* All of the plugin's nodes have these next nodes. */
enum next {
	NEXT_DROP,
	NEXT_LOOKUP4,
	NEXT_LOOKUP6,
	NEXT_REWRITE4,
	NEXT_REWRITE6,
	NEXT_PUNT4,
	NEXT_PUNT6,
	NEXT_OUTPUT,
	NEXTS
};

struct port {
	/* This is zero for an interface that is no port. */
	u32 way;
	enum origin origin;
	u32 link;
	/* It takes a large TCP segment whole. */
	bool takes_segments;
	/* It does so in a tunnel too. uplink/tunnel-offload.c says how. */
	bool takes_wrapped_segments;
	/* This is zero unless it is a sub-interface. */
	u16 vlan;
	/* Its output node, as a next node of tapwright-ip6 and of tapwright-ip4. */
	u16 next[2];
};

/* Where VPP's routes lead a destination. The port is known only if there is one way, to a known neighbour. */
struct route {
	struct address destination;
	const struct port *port;
	u32 table, adjacency;
	/* A packet up to this length needs nothing but the adjacency's header. This is zero if none does. */
	u32 plain_mtu;
	const ip_adjacency_t *neighbour;
};

/* The table whose routes lead to a pod's port. */
struct diversion {
	struct memif_key key;
	u32 table;
};

/* A frame of a further network that has gone from one pod's port to another's. Any with these headers may follow it. */
struct switched {
	u32 from, to, max_length;
	/* This is zero if the port may send from any address. */
	u32 source_size;
	u8 ethernet[14], source[sizeof(struct address)];
};

/* The way of the packets that come by a tunnel with certain outer headers, or zero if they need a closer look. */
struct sender {
	u64 addresses;
	u32 vni, way;
};

struct worker {
	CLIB_CACHE_LINE_ALIGN_MARK(start);
	vlib_main_t *vm;
	vlib_node_runtime_t *node;
	const struct settings *settings;
	u64 nanoseconds;

	/* Packets come in trains, so the last answer of each lookup is kept until the frame ends. */
	struct route route;
	struct diversion diversion;
	struct switched switched;
	struct sender sender;
	struct address peer_destination;
	const struct peer *peer;

	/* The frame has had a large TCP packet from the network. */
	bool may_join;
	/* A packet of this turn of VPP's loop may be on its way through the rewrite node, and none may overtake it. */
	bool needs_rewrite_node;
	u32 turn;
	u32 copied_buffers, output_count;
	u32 outputs[MAX_OUTPUTS + VECTOR_SLACK];
	u16 nexts[MAX_OUTPUTS + VECTOR_SLACK];

	/* The packet in hand. */
	u32 buffer_index;
	vlib_buffer_t *buffer;
	struct frame frame;
	struct pieces pieces;
	/* The table of the gateway that Linux has chosen for it, if the host has sent it. */
	u32 host_table;
	struct work work;

	/* Empty buffers, for the next frames of plain taps. */
	u32 spares[MAX_SPARES], spare_count;

	/* The token buckets of ICMP errors: by a hash of the recipient, and for all. */
	__u64 errors_full_at[ERROR_RECIPIENTS], all_errors_full_at;
	/* A packet is copied here to be cut up or put together. */
	u8 flat[MAX_WHOLE];
};

static struct {
	/* By the index of the interface, and by that of the thread. */
	struct port *ports;
	struct worker *workers;

	clib_spinlock_t reassembly_lock, events_lock;
	struct drop_event events[MAX_EVENTS];
	u32 dropped;

	/* The counter of a drop is this plus its reason. */
	u32 first_counter, counting_node;
	/* The connection on which the agent takes DNS answers, and the second until which it does. */
	int answer_socket;
	u32 answer_lease;
	/* The answers that no agent has seen, one after another. This is under the lock of the events. */
	u8 *missed_answers;
	bool has_adopted, uplinks_take_segments;
	u16 first_message_id;
} plugin;

INLINE const struct port *port_of(u32 sw_if_index)
{
	static const struct port none;
	return sw_if_index < vec_len(plugin.ports) ? &plugin.ports[sw_if_index] : &none;
}

/* VPP's own clock starts at zero in each process, and the flows' times must outlive it. */
INLINE u64 monotonic_nanoseconds(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

INLINE void flush_outputs(struct worker *worker)
{
	vlib_buffer_enqueue_to_next(worker->vm, worker->node, worker->outputs, worker->nexts, worker->output_count);
	worker->output_count = 0;
}

/* Packets leave in the order of these calls. */
INLINE void output(struct worker *worker, u32 buffer_index, u16 next)
{
	if (UNLIKELY(worker->output_count == MAX_OUTPUTS))
		flush_outputs(worker);
	worker->outputs[worker->output_count] = buffer_index;
	worker->nexts[worker->output_count++] = next;
}
