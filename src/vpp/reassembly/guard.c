/*
 * The fragment guard: a tc program on the Linux end of a VPP port. VPP sends it the fragments (RFC 791, RFC 8200)
 * that it is about to reassemble, and gets back only pieces that it can hold safely. resources.ts says why.
 *
 * It also helps IPv6's "packet too big" through cnat, as too-big.h explains. Other whole packets end here. They are
 * copies, which the agent has read by then.
 * It has no maps and calls no functions of its own, so its instructions load as they are, without libbpf.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "too-big.h"

#define MORE_FRAGMENTS 1
#define OFFSET_BITS 0xfff8
#define IPV4_PIECE_BITS 0x3fff
#define MAX_DATAGRAM 65535
/* A frame of this size fits in one of VPP's buffers, whichever driver reads it. */
#define MAX_FIRST_FRAME 1600
/* What a larger first piece keeps. Any transport header fits. */
#define KEPT 64

struct fragment_header {
	__u8 next, reserved;
	__be16 offset_and_more;
	__be32 id;
};

struct headers {
	struct ipv6hdr ip;
	struct fragment_header fragment;
};

#define DATA_AT (ETH_HLEN + sizeof(struct headers))

/* The frame's destination tells VPP where the piece came from, so it comes back as the source. */
static __always_inline int address_to_vpp(struct __sk_buff *skb)
{
	__be16 macs[ETH_ALEN];

	/* GUARD_MAC in kinds.ts. An initialiser could be placed in a data section, which would need relocating. */
	macs[0] = bpf_htons(0x02ca);
	macs[1] = bpf_htons(0x11c0);
	macs[2] = bpf_htons(0xf901);
	return bpf_skb_load_bytes(skb, 0, &macs[3], ETH_ALEN) || bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0);
}

static __always_inline int store_headers(struct __sk_buff *skb, struct headers *headers, __u32 offset, __u32 size)
{
	headers->ip.payload_len = bpf_htons(sizeof(headers->fragment) + size);
	headers->fragment.offset_and_more = bpf_htons(offset | MORE_FRAGMENTS);
	return bpf_skb_store_bytes(skb, ETH_HLEN, headers, sizeof(*headers), 0);
}

/* Sends all but the start of a first piece as a later piece, and leaves the start in `skb`. */
static __always_inline int split(struct __sk_buff *skb, struct headers *headers, __u32 size)
{
	__u8 start[KEPT];

	return bpf_skb_load_bytes(skb, DATA_AT, start, KEPT) || bpf_skb_adjust_room(skb, -KEPT, BPF_ADJ_ROOM_NET, 0) ||
	       store_headers(skb, headers, KEPT, size - KEPT) || bpf_clone_redirect(skb, skb->ifindex, 0) ||
	       bpf_skb_change_tail(skb, DATA_AT + KEPT, 0) || store_headers(skb, headers, 0, KEPT) ||
	       bpf_skb_store_bytes(skb, DATA_AT, start, KEPT, 0);
}

/* Cuts off the padding of a frame whose packet ends at `length`. Gives an error if the frame is shorter. */
static __always_inline int trim(struct __sk_buff *skb, __u32 length)
{
	return length > skb->len || (length < skb->len && bpf_skb_change_tail(skb, length, 0));
}

static __always_inline int prepare_ipv4(struct __sk_buff *skb)
{
	struct iphdr ip;

	return bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)) || !(ip.frag_off & bpf_htons(IPV4_PIECE_BITS)) ||
	       trim(skb, ETH_HLEN + bpf_ntohs(ip.tot_len));
}

static __always_inline int prepare_ipv6(struct __sk_buff *skb)
{
	struct headers headers;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &headers, sizeof(headers)))
		return -1;
	if (headers.ip.nexthdr != IPPROTO_FRAGMENT)
		return headers.ip.nexthdr != IPPROTO_ICMPV6 || convert_too_big(skb);
	__u32 length = ETH_HLEN + sizeof(headers.ip) + bpf_ntohs(headers.ip.payload_len);
	__u32 offset = bpf_ntohs(headers.fragment.offset_and_more) & OFFSET_BITS;
	__u32 more = bpf_ntohs(headers.fragment.offset_and_more) & MORE_FRAGMENTS;
	__u32 size = length - DATA_AT;
	__u8 next = headers.fragment.next;

	/* VPP would pass these on as though it had reassembled them. */
	if (length <= DATA_AT || (more && size % 8) || offset + size > MAX_DATAGRAM)
		return -1;
	if (next != IPPROTO_TCP && next != IPPROTO_UDP && next != IPPROTO_ICMPV6)
		return -1;
	/* VPP measures an IPv6 piece by its frame, and would take padding for data. */
	return trim(skb, length) || (!offset && more && length > MAX_FIRST_FRAME && split(skb, &headers, size));
}

SEC("tc")
int guard(struct __sk_buff *skb)
{
	/* This is read before the tag goes, so that a frame with a second tag has neither of the two protocols. */
	__u32 protocol = skb->protocol;
	int refused = 1;

	if (skb->gso_size || bpf_skb_vlan_pop(skb) || address_to_vpp(skb))
		return TC_ACT_SHOT;
	if (protocol == bpf_htons(ETH_P_IP))
		refused = prepare_ipv4(skb);
	else if (protocol == bpf_htons(ETH_P_IPV6))
		refused = prepare_ipv6(skb);
	return refused ? TC_ACT_SHOT : bpf_redirect(skb->ifindex, 0);
}
