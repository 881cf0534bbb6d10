/* The maps, and through them all that the flow core asks of a dataplane. */
#pragma once
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_helpers.h>

#include "../../flow/core/work.h"

/* For what needs much stack: a chain of calls has 512 bytes, and Linux 6.1 counts each frame in 32s. */
#define OWN_FRAME static __attribute__((__noinline__))

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct { \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__type(key, key_type); \
		__type(value, value_type); \
		__uint(max_entries, entries); \
		__uint(map_flags, flags); \
	} name SEC(".maps")

#define SINGLE_MAP(name, key_type, value_type, capacity) MAP(name, ARRAY, key_type, value_type, capacity, 0)
#define EXACT_MAP(name, key_type, value_type, capacity) \
	MAP(name, HASH, key_type, value_type, capacity, BPF_F_NO_PREALLOC)
#define PREFIX_MAP(name, key_type, value_type, capacity) \
	MAP(name, LPM_TRIE, key_type, value_type, capacity, BPF_F_NO_PREALLOC)

/* Linux 6.1 takes no key from a global function's argument, so it is copied to the stack. */
#define DEFINE_TABLE(name, match, head, key_type, value_type, capacity) \
	match##_MAP(name, key_type, value_type, capacity); \
	INLINE value_type *find_##name(const key_type *key) \
	{ \
		key_type copy = *key; \
		return bpf_map_lookup_elem(&name, &copy); \
	}
EACH_TABLE(DEFINE_TABLE)

/* The agent sets the sizes of the first two. */
MAP(flows, ARRAY, __u32, struct flow, 1, 0);
MAP(flow_index, ARRAY, __u32, struct bucket, 1, 0);
MAP(flow_shape, ARRAY, __u32, struct flow_shape, 1, 0);
MAP(accounts, ARRAY, __u32, struct account, OWNERS, 0);
MAP(flow_log, ARRAY, __u32, struct log_entry, LOG_ENTRIES, 0);
MAP(affinities, LRU_HASH, struct affinity_key, struct affinity, 32768, 0);
MAP(sightings, LRU_HASH, struct station_key, struct sighting, 8192, 0);

/* A program that the agent runs may be interrupted by a packet's, so it has room of its own. */
enum worker { FOR_PACKET, FOR_AGENT };
MAP(works, PERCPU_ARRAY, __u32, struct work, 2, 0);

INLINE void *element(void *map, __u32 number)
{
	return bpf_map_lookup_elem(map, &number);
}

INLINE const struct flow_shape *get_shape(void)
{
	return element(&flow_shape, 0);
}

INLINE struct flow *flow_at(__u32 number)
{
	return element(&flows, number);
}

INLINE struct bucket *bucket_at(__u32 number)
{
	return element(&flow_index, number);
}

INLINE struct account *account_of(__u32 owner)
{
	return element(&accounts, owner);
}

INLINE struct log_entry *log_entry_at(__u32 place)
{
	return element(&flow_log, place);
}

INLINE const struct affinity *recall_affinity(const struct affinity_key *key)
{
	struct affinity_key copy = *key;
	return bpf_map_lookup_elem(&affinities, &copy);
}

INLINE void remember_affinity(const struct affinity_key *key, const struct affinity *affinity)
{
	struct affinity_key key_copy = *key;
	struct affinity copy = *affinity;
	bpf_map_update_elem(&affinities, &key_copy, &copy, BPF_ANY);
}

INLINE const struct sighting *recall_sighting(const struct station_key *key)
{
	struct station_key copy = *key;
	return bpf_map_lookup_elem(&sightings, &copy);
}

INLINE void remember_sighting(const struct station_key *key, const struct sighting *sighting)
{
	struct station_key key_copy = *key;
	struct sighting copy = *sighting;
	bpf_map_update_elem(&sightings, &key_copy, &copy, BPF_ANY);
}

INLINE __u32 random_number(void)
{
	return bpf_get_prandom_u32();
}

/*
 * BPF has no barrier for loads, and x86-64 needs none. On arm64 a packet could be misled only if its own flow were
 * evicted, and the record filled again, within the few nanoseconds by which the CPU reorders them.
 */
INLINE void order_loads(void)
{
	asm volatile("" ::: "memory");
}

INLINE void order_stores(void)
{
	asm volatile("" ::: "memory");
}

INLINE int load_bytes(struct __sk_buff *skb, __u32 at, void *to, __u32 size)
{
	return bpf_skb_load_bytes(skb, at, to, size);
}

INLINE __u32 frame_length(struct __sk_buff *skb)
{
	return skb->len;
}

/* SCTP's segments differ in size, and Linux gives this in place of one. */
#define SIZES_VARY 0xffff
#define SCTP_HEADERS_AT_MOST (ETH_HLEN + 40 + 12)

/* Where the sizes vary, their mean stands in. */
INLINE __u32 segment_size(struct __sk_buff *skb)
{
	return skb->gso_size == SIZES_VARY ? (skb->len - SCTP_HEADERS_AT_MOST) / skb->gso_segs : skb->gso_size;
}

INLINE struct work *start_work(enum worker worker)
{
	const struct flow_shape *shape = get_shape();
	struct work *work = element(&works, worker);
	if (!work || !shape)
		return NULL;
	work->now = bpf_ktime_get_coarse_ns() / SECOND;
	work->generation = *(const volatile __u32 *)&shape->generation;
	return work;
}
