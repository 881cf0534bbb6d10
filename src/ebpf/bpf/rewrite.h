/* Gives a packet the ends of its verdict, and keeps its checksums right (RFC 1624, RFC 5508). */
#pragma once
#include "../../flow/core/sctp.h"
#include "maps.h"

#define ICMP_CHECKSUM 2

/* Replaces both addresses of the IP header at `at`. Returns what that adds to a checksum over them, or an error. */
INLINE __s64 replace_addresses(struct __sk_buff *skb, __u32 at, bool v4, const struct address *source,
			       const struct address *destination)
{
	struct address before[2], after[2] = { *source, *destination };
	if (!v4) {
		at += offsetof(struct ipv6_header, source);
		/* Nothing in this header cancels the change in the sum that the NIC may have computed. */
		if (bpf_skb_load_bytes(skb, at, before, sizeof(before)) ||
		    bpf_skb_store_bytes(skb, at, after, sizeof(after), BPF_F_RECOMPUTE_CSUM))
			return -1;
		return (__u32)bpf_csum_diff((void *)before, sizeof(before), (void *)after, sizeof(after), 0);
	}
	__be32 both[2] = { source->word[3], destination->word[3] };
	__u32 addresses_at = at + offsetof(struct ipv4_header, source);
	if (bpf_skb_load_bytes(skb, addresses_at, before, sizeof(both)) ||
	    bpf_skb_store_bytes(skb, addresses_at, both, sizeof(both), 0))
		return -1;
	__u32 change = bpf_csum_diff((void *)before, sizeof(both), both, sizeof(both), 0);
	return bpf_l3_csum_replace(skb, at + offsetof(struct ipv4_header, checksum), 0, change, 0) ? -1 : (__s64)change;
}

INLINE int replace_ports(struct __sk_buff *skb, __u32 at, __u32 checksum_at, __u64 flags, __be16 source,
			 __be16 destination)
{
	__be32 before, after = source | (__u32)destination << 16;
	return bpf_skb_load_bytes(skb, at, &before, sizeof(before)) ||
	       bpf_skb_store_bytes(skb, at, &after, sizeof(after), 0) ||
	       bpf_l4_csum_replace(skb, checksum_at, before, after, flags | sizeof(after));
}

#define MAX_CHUNKS_IN_FIRST_PIECE 4

/*
 * The CRC depends on the length of the whole SCTP packet, which a first fragment does not state. A sender fragments
 * only for the sake of a chunk that exceeds the path's MTU, and bundles nothing behind it (RFC 9260, section 6.10). So
 * the packet ends with the chunk that runs past this piece. What a router may have cut up is reassembled beforehand.
 */
INLINE __u32 sctp_length(struct __sk_buff *skb, const struct packet *packet)
{
	__u32 in_hand = ETH_HLEN + packet->length - packet->transport_at, length = SCTP_HEADER;
	if (!packet->is_fragment)
		return in_hand;
	for (int count = 0; count < MAX_CHUNKS_IN_FIRST_PIECE; count++) {
		__be16 chunk[2];
		if (bpf_skb_load_bytes(skb, packet->transport_at + length, chunk, sizeof(chunk)))
			break;
		length += (net16(chunk[1]) + 3) & ~3;
	}
	return length;
}

/* Linux leaves 0 in a checksum that the NIC is to compute, and the computation relies on that. */
INLINE int replace_sctp_ports(struct __sk_buff *skb, const struct packet *packet, const struct ends *to)
{
	__u32 header[3], ports = to->source_port | (__u32)to->destination_port << 16;
	if (bpf_skb_load_bytes(skb, packet->transport_at, header, sizeof(header)))
		return -1;
	if (header[2])
		header[2] ^= sctp_checksum_change(header[0] ^ ports, sctp_length(skb, packet));
	header[0] = ports;
	return bpf_skb_store_bytes(skb, packet->transport_at, header, sizeof(header), BPF_F_RECOMPUTE_CSUM);
}

/* The quoted packet's own checksum is left as it is: no receiver reads it. */
STEP int rewrite_error(struct __sk_buff *skb, struct work *work)
{
	if (!work)
		return -1;
	const struct ends *to = &work->verdict.to;
	bool v4 = work->packet.version == 4;
	__u32 checksum_at = work->packet.transport_at + ICMP_CHECKSUM;
	__s64 inner =
		replace_addresses(skb, work->packet.transport_at + ICMP_HEADER, v4, &to->destination, &to->source);
	__s64 outer = replace_addresses(skb, ETH_HLEN, v4, &work->verdict.reporter, &to->destination);
	if (inner < 0 || outer < 0 ||
	    (has_ports(work->quoted.tuple.protocol) &&
	     replace_ports(skb, work->quoted.transport_at, checksum_at, 0, to->destination_port, to->source_port)))
		return -1;
	/* IPv4's quoted header still sums to zero, and its ICMP has no pseudo-header. */
	return !v4 && (bpf_l4_csum_replace(skb, checksum_at, 0, inner, BPF_F_PSEUDO_HDR) ||
		       bpf_l4_csum_replace(skb, checksum_at, 0, outer, BPF_F_PSEUDO_HDR));
}

/* Linux masquerades for this dataplane, so only protocols that have ports are translated here. */
STEP int rewrite(struct __sk_buff *skb, struct work *work)
{
	if (!work)
		return -1;
	const struct packet *packet = &work->packet;
	const struct ends *to = &work->verdict.to;
	__s64 change = replace_addresses(skb, ETH_HLEN, packet->version == 4, &to->source, &to->destination);
	if (change < 0 || packet->fragment_offset || !has_ports(packet->tuple.protocol))
		return change < 0;
	if (packet->tuple.protocol == PROTOCOL_SCTP)
		return replace_sctp_ports(skb, packet, to);
	bool tcp = packet->tuple.protocol == PROTOCOL_TCP;
	__u32 checksum_at = packet->transport_at + (tcp ? 16 : 6);
	/* UDP's zero means that there is no checksum. */
	__u64 flags = tcp ? 0 : BPF_F_MARK_MANGLED_0;
	return bpf_l4_csum_replace(skb, checksum_at, 0, change, flags | BPF_F_PSEUDO_HDR) ||
	       replace_ports(skb, packet->transport_at, checksum_at, flags, to->source_port, to->destination_port);
}
