/* Every drop has a name. The agent reads the names from this enum, in lower case and without the prefix. */
#pragma once

#include "maps.h"

enum drop_reason {
	KEEP,
	DROP_TRUNCATED,
	DROP_MALFORMED,
	DROP_BAD_CHECKSUM,
	DROP_TOO_MANY_HEADERS,
	DROP_NOT_IP,
	DROP_SPOOFED_SOURCE,
	DROP_POD_TO_OVERLAY_PORT,
	DROP_UNKNOWN_NODE,
	DROP_WRONG_VNI,
	DROP_NO_PEER,
	DROP_TUNNEL_MULTICAST,
	DROP_TTL_EXCEEDED,
	DROP_TOO_BIG,
	DROP_POLICY_DENY,
	DROP_POLICY_REJECT,
	DROP_FRAGMENT_TOO_SHORT,
	DROP_FRAGMENT_DUPLICATE,
	DROP_FRAGMENT_OVERLAP,
	DROP_FRAGMENT_TOO_LARGE,
	DROP_FRAGMENT_TABLE_FULL,
	DROP_FRAGMENT_TIMEOUT,
	DROP_ICMP_RATE_LIMIT,
	DROP_KERNEL_REFUSED,
	DROP_NO_BACKEND,
	DROP_NO_SOURCE_PORT,
	DROP_TRANSLATION_TABLE_FULL,
	DROP_NO_TRANSLATION,
	DROP_NO_LOCAL_BACKEND,
	DROP_SOURCE_RANGE,
	DROP_NETWORK_POLICY_INGRESS,
	DROP_NETWORK_POLICY_EGRESS,
	DROP_NO_PATH,
	DROP_NOT_ENCRYPTED,
};

/* Where a packet met the datapath. */
enum origin { FROM_POD, FROM_TUNNEL, FROM_UPLINK, FROM_HOST };

struct flow {
	struct address source, destination;
	/* For an ICMP echo, both hold its id. */
	__be16 source_port, destination_port;
	__u32 protocol;
};

struct drop_event {
	struct flow flow;
	__u32 link, length;
	enum drop_reason reason;
	enum origin origin;
};

MAP(drops, PERCPU_ARRAY, __u32, __u64, 64, 0);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} drop_events SEC(".maps");

/* Keeps the event's type in the object, where the agent reads it. */
const struct drop_event *const drop_event_type SEC(".rodata.types") = 0;

/* With no monitor running the ring stays full, and an event costs one failed reservation. */
OWN_FRAME void count_drop(const struct flow *flow, enum origin origin, __u32 link, __u32 length, __u32 reason)
{
	__u64 *count = bpf_map_lookup_elem(&drops, &reason);
	struct drop_event *event = bpf_ringbuf_reserve(&drop_events, sizeof(*event), 0);
	const struct settings *config = get_settings();

	/* A packet that the shortcut has unwrapped is still on the uplink. */
	if (origin == FROM_TUNNEL && config)
		link = config->tunnel_link;
	if (count)
		__sync_fetch_and_add(count, 1);
	if (event) {
		*event = (struct drop_event){ *flow, link, length, reason, origin };
		bpf_ringbuf_submit(event, 0);
	}
}
