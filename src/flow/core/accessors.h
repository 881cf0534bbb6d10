/*
 * All that the core asks of a dataplane. ebpf/bpf/maps.h implements this with maps, and ../native/accessors.h with
 * plain memory. Whatever returns a pointer may return NULL.
 */
#pragma once
#include "records.h"

/* A frame holds a packet. BPF passes its own context to a global function only under the kernel's name for it. */
#ifdef __bpf__
struct __sk_buff;
#define FRAME struct __sk_buff
#else
struct frame;
#define FRAME const struct frame
#endif

/* Returns nonzero if the frame has no such bytes. */
INLINE int load_bytes(FRAME *frame, __u32 at, void *to, __u32 size);
INLINE __u32 frame_length(FRAME *frame);
/* This is zero unless the frame is yet to be cut into segments of so many bytes of payload. */
INLINE __u32 segment_size(FRAME *frame);

#define DECLARE_FIND(name, match, head, key_type, value_type, capacity) \
	INLINE value_type *find_##name(const key_type *key);
EACH_TABLE(DECLARE_FIND)

INLINE const struct flow_shape *get_shape(void);
INLINE struct flow *flow_at(__u32 number);
INLINE struct bucket *bucket_at(__u32 number);
INLINE struct account *account_of(__u32 owner);
INLINE struct log_entry *log_entry_at(__u32 place);

/* The dataplane may forget an affinity to make room for another. */
INLINE const struct affinity *recall_affinity(const struct affinity_key *key);
INLINE void remember_affinity(const struct affinity_key *key, const struct affinity *affinity);

/* Likewise it may forget where it has seen a MAC. */
INLINE const struct sighting *recall_sighting(const struct station_key *key);
INLINE void remember_sighting(const struct station_key *key, const struct sighting *sighting);

INLINE __u32 random_number(void);
/* The loads before this come before those after it. */
INLINE void order_loads(void);
INLINE void order_stores(void);

INLINE const struct settings *get_settings(void)
{
	__u32 zero = 0;
	return find_settings(&zero);
}

#define DEFINE_MATCH(function, table, value_type) \
	INLINE const value_type *function(const struct address *address) \
	{ \
		struct prefix key = { 128, *address }; \
		return find_##table(&key); \
	}
DEFINE_MATCH(source_for, sources, struct source)
DEFINE_MATCH(peer_for, peers, struct peer)
DEFINE_MATCH(exception_for, unmasqueraded, __u32)
DEFINE_MATCH(masquerade_source_for, masquerade_sources, struct address)
/* uplink/mirror/policy-routes.ts says what these rows mean. */
DEFINE_MATCH(ruled_route_for, ruled_routes, __u32)
