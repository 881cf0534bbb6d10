/* Sends a packet straight to the next hop that the host's routes have for it. */
#pragma once
#include "arrival.h"

#define FAMILY_IPV4 2
#define FAMILY_IPV6 10

INLINE bool leaves_by_uplink(struct __sk_buff *skb, struct bpf_fib_lookup *lookup)
{
	return !bpf_fib_lookup(skb, lookup, sizeof(*lookup), 0) && find_uplinks(&lookup->ifindex);
}

/* A lookup puts the next hop in place of the destination. Going by neighbour keeps that entry fresh. */
INLINE int to_next_hop(struct __sk_buff *skb, const struct bpf_fib_lookup *lookup)
{
	struct bpf_redir_neigh next = { .nh_family = lookup->family };
	__builtin_memcpy(next.ipv6_nh, lookup->ipv6_dst, sizeof(next.ipv6_nh));
	skb->tc_index = DECIDED;
	return bpf_redirect_neigh(lookup->ifindex, &next, sizeof(next), 0);
}
