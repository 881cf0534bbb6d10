/* Gives a packet other addresses and ports, and keeps its checksums right (RFC 1624, RFC 5508). */
#pragma once

#include "translation.h"

#define ICMP_CHECKSUM 2

/* Replaces both addresses of the IP header at `at`. Returns what that adds to a checksum over them, or an error. */
INLINE __s64 replace_addresses(struct __sk_buff *skb, __u32 at, bool v4, const struct address *source, const struct address *destination)
{
	struct address before[2], after[2] = { *source, *destination };

	if (!v4) {
		at += __builtin_offsetof(struct ipv6hdr, saddr);
		/* Nothing in this header cancels the change in the sum that the NIC may have computed. */
		if (bpf_skb_load_bytes(skb, at, before, sizeof(before)) || bpf_skb_store_bytes(skb, at, after, sizeof(after), BPF_F_RECOMPUTE_CSUM))
			return -1;
		return (__u32)bpf_csum_diff((void *)before, sizeof(before), (void *)after, sizeof(after), 0);
	}
	__be32 pair[2] = { source->word[3], destination->word[3] };
	__u32 addresses_at = at + __builtin_offsetof(struct iphdr, saddr);

	if (bpf_skb_load_bytes(skb, addresses_at, before, sizeof(pair)) || bpf_skb_store_bytes(skb, addresses_at, pair, sizeof(pair), 0))
		return -1;
	__u32 change = bpf_csum_diff((void *)before, sizeof(pair), pair, sizeof(pair), 0);

	return bpf_l3_csum_replace(skb, at + __builtin_offsetof(struct iphdr, check), 0, change, 0) ? -1 : (__s64)change;
}

INLINE int replace_ports(struct __sk_buff *skb, __u32 at, __u32 checksum_at, __u64 flags, __be16 source, __be16 destination)
{
	__be32 before, after = source | (__u32)destination << 16;

	return bpf_skb_load_bytes(skb, at, &before, sizeof(before)) || bpf_skb_store_bytes(skb, at, &after, sizeof(after), 0) ||
	       bpf_l4_csum_replace(skb, checksum_at, before, after, flags | sizeof(after));
}

/* The error goes the way of `to`, and quotes a packet that went the other way. That one's own checksum is left: no receiver reads it. */
__noinline int rewrite_error(struct __sk_buff *skb, const struct packet *error, const struct flow *to, __u32 quoted_transport_at, int from_far_end)
{
	if (!error || !to)
		return -1;
	bool v4 = error->version == 4;
	__u32 checksum_at = error->transport_at + ICMP_CHECKSUM;
	__s64 inner = replace_addresses(skb, error->transport_at + 8, v4, &to->destination, &to->source);
	__s64 outer = replace_addresses(skb, ETH_HLEN, v4, from_far_end ? &to->source : &error->flow.source, &to->destination);

	if (inner < 0 || outer < 0 || replace_ports(skb, quoted_transport_at, checksum_at, 0, to->destination_port, to->source_port))
		return -1;
	/* IPv4's quoted header still sums to zero, and its ICMP has no pseudo-header. */
	return !v4 && (bpf_l4_csum_replace(skb, checksum_at, 0, inner, BPF_F_PSEUDO_HDR) ||
		       bpf_l4_csum_replace(skb, checksum_at, 0, outer, BPF_F_PSEUDO_HDR));
}

__noinline int rewrite(struct __sk_buff *skb, const struct packet *packet, const struct flow *to)
{
	if (!packet || !to)
		return -1;
	__s64 change = replace_addresses(skb, ETH_HLEN, packet->version == 4, &to->source, &to->destination);
	bool tcp = to->protocol == IPPROTO_TCP;
	__u32 checksum_at = packet->transport_at + (tcp ? 16 : 6);
	/* UDP's zero means that there is no checksum. */
	__u64 flags = tcp ? 0 : BPF_F_MARK_MANGLED_0;

	if (change < 0 || packet->fragment_offset)
		return change < 0;
	return bpf_l4_csum_replace(skb, checksum_at, 0, change, flags | BPF_F_PSEUDO_HDR) ||
	       replace_ports(skb, packet->transport_at, checksum_at, flags, to->source_port, to->destination_port);
}
