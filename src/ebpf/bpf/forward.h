/* What a router does to a packet, and the hand-over to the programs that do the rare work. */
#pragma once

#include "policy.h"

/* What a tail call leaves in skb->cb. */
enum { CB_ORIGIN, CB_REASON, CB_MTU };

/* Not a verdict: the caller goes on. */
#define FORWARD -2

/* Drops the packet, and tells its sender why. */
INLINE int refuse(struct __sk_buff *skb, const struct packet *packet, enum drop_reason reason, __u32 mtu)
{
	drop(skb, packet, reason);
	skb->cb[CB_ORIGIN] = packet->origin;
	skb->cb[CB_REASON] = reason;
	skb->cb[CB_MTU] = mtu;
	bpf_tail_call(skb, &tail_calls, TAIL_ICMP);
	return TC_ACT_SHOT;
}

INLINE int decrement_ttl(struct __sk_buff *skb, const struct packet *packet)
{
	if ((void *)(long)skb->data + ETH_HLEN + sizeof(struct iphdr) > (void *)(long)skb->data_end)
		bpf_skb_pull_data(skb, ETH_HLEN + sizeof(struct iphdr));
	struct iphdr *ip = (void *)(long)skb->data + ETH_HLEN;

	if ((void *)(ip + 1) > (void *)(long)skb->data_end)
		return -1;
	if (packet->version == 4) {
		/* RFC 1624. The two changes cancel in the sum that the NIC may have computed over the frame. */
		__u32 check = ip->check + bpf_htons(0x0100);

		ip->check = check + (check >= 0xffff);
		ip->ttl--;
		return 0;
	}
	/* IPv6 has no checksum to cancel it, so the kernel must correct the NIC's sum. An even offset keeps that right. */
	__u8 next_and_limit[2] = { ((struct ipv6hdr *)ip)->nexthdr, packet->ttl - 1 };

	return bpf_skb_store_bytes(skb, ETH_HLEN + 6, next_and_limit, 2, BPF_F_RECOMPUTE_CSUM);
}

/* Gives FORWARD, with the TTL taken down, if the packet may go on to a link of this MTU. */
INLINE int route(struct __sk_buff *skb, const struct packet *packet, __u32 mtu)
{
	if (packet->has_options)
		return TO_KERNEL;
	if (packet->ttl <= 1)
		return refuse(skb, packet, DROP_TTL_EXCEEDED, 0);
	if (wire_length(skb, packet) > mtu)
		return packet->may_fragment ? TO_KERNEL : refuse(skb, packet, DROP_TOO_BIG, mtu);
	return decrement_ttl(skb, packet) ? drop(skb, packet, DROP_KERNEL_REFUSED) : FORWARD;
}

INLINE int to_pod(struct __sk_buff *skb, const struct packet *packet, const struct pod *pod, __u32 mtu)
{
	int result = route(skb, packet, mtu);

	return result == FORWARD ? bpf_redirect_peer(pod->link, 0) : result;
}

/* The pod that an arriving packet is for, if any. Linux routes no frame that was sent to a group. */
INLINE const struct pod *pod_for(const struct __sk_buff *skb, const struct packet *packet)
{
	return skb->pkt_type ? NULL : bpf_map_lookup_elem(&pods, &packet->flow.destination);
}

INLINE int carry_out(struct __sk_buff *skb, const struct packet *packet, enum verdict verdict, const struct pod *pod, __u32 mtu)
{
	if (verdict == REJECT)
		return refuse(skb, packet, DROP_POLICY_REJECT, 0);
	if (verdict != ALLOW)
		return drop(skb, packet, DROP_POLICY_DENY);
	return pod ? to_pod(skb, packet, pod, mtu) : TO_KERNEL;
}

INLINE int set_macs(struct __sk_buff *skb, const __u8 *destination, const __u8 *source)
{
	__u8 macs[2 * ETH_ALEN];

	__builtin_memcpy(macs, destination, ETH_ALEN);
	__builtin_memcpy(macs + ETH_ALEN, source, ETH_ALEN);
	return bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0);
}
