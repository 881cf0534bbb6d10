/*
 * cnat translates the ICMPv6 errors of RFC 4443, except for "packet too big". So VPP sends the guard a copy of each
 * such message, and the guard disguises it as a "parameter problem", which has the same layout. Once cnat has seen
 * that, VPP sends it here again, and it gets its type back.
 *
 * The original goes on untranslated, so the host needs none of this. A copy that cnat has not changed is dropped.
 */
#pragma once

#define TOO_BIG 2
#define PARAMETER_PROBLEM 4
/* No parameter problem has this code. src/service/vpp-too-big.ts has it too. */
#define DISGUISED 255
#define ERROR_AT (ETH_HLEN + sizeof(struct ipv6hdr))
#define QUOTED_WORDS 10

struct icmp_error {
	__u8 type, code;
	__be16 checksum;
	/* These are the upper bits of the MTU, which only a jumbogram has. A disguised message keeps a digest here. */
	__u16 digest;
	__be16 mtu;
};

/* Digests the addresses and the start of the transport header of the packet that the error quotes. */
static __always_inline int digest_quote(struct __sk_buff *skb, __u16 *digest)
{
	__u32 words[QUOTED_WORDS], hash = 0;
	__u32 at = ERROR_AT + sizeof(struct icmp_error) + __builtin_offsetof(struct ipv6hdr, saddr);

	if (bpf_skb_load_bytes(skb, at, words, sizeof(words)))
		return -1;
#pragma unroll
	for (int i = 0; i < QUOTED_WORDS; i++) {
		hash = (hash ^ words[i]) * 0x9e3779b1;
		hash ^= hash >> 15;
	}
	*digest = hash;
	return 0;
}

/* The frame's source tells VPP where it goes on. One that has its type back comes from the port's own MAC. */
static __always_inline int mark_restored(struct __sk_buff *skb)
{
	__u8 mac[ETH_ALEN];

	return bpf_skb_load_bytes(skb, 0, mac, ETH_ALEN) || bpf_skb_store_bytes(skb, ETH_ALEN, mac, ETH_ALEN, 0);
}

/* Puts the disguise on or takes it off. Gives an error for a packet that is to be dropped. */
static __always_inline int convert_too_big(struct __sk_buff *skb)
{
	struct icmp_error old __attribute__((aligned(4))), new __attribute__((aligned(4)));
	__u16 digest;

	if (bpf_skb_load_bytes(skb, ERROR_AT, &old, sizeof(old)) || digest_quote(skb, &digest))
		return -1;
	new = old;
	if (old.type == TOO_BIG && !old.digest) {
		new.type = PARAMETER_PROBLEM;
		new.code = DISGUISED;
		new.digest = digest;
	} else if (old.type == PARAMETER_PROBLEM && old.code == DISGUISED && old.digest != digest) {
		new.type = TOO_BIG;
		new.code = 0;
		new.digest = 0;
		if (mark_restored(skb))
			return -1;
	} else {
		return -1;
	}
	__s64 change = bpf_csum_diff((__be32 *)&old, sizeof(old), (__be32 *)&new, sizeof(new), 0);
	return bpf_skb_store_bytes(skb, ERROR_AT, &new, sizeof(new), 0) ||
	       bpf_l4_csum_replace(skb, ERROR_AT + __builtin_offsetof(struct icmp_error, checksum), 0, change, 0);
}
