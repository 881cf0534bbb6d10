/* Turns a refused packet into the ICMP error that answers it (RFC 792, RFC 1812 4.3.2, RFC 4443). */
#pragma once

#include "forward.h"

/* An error fills at most the datagram size that every host accepts. */
#define MAX_ERROR4 576
#define MAX_ERROR6 1280
#define PACKET_HOST 0

/* Errors a second, and in a burst: to one sender, and to all. */
#define RATE_EACH 100
#define BURST_EACH 50
#define RATE_ALL 1000
#define BURST_ALL 200

struct icmp_header {
	__u8 type, code;
	__u16 checksum;
	__be32 mtu;
};

struct quote {
	/* Zero-padded to whole words, for the checksum. The size is for `below`. */
	__u8 bytes[2048];
};

MAP(quotes, PERCPU_ARRAY, __u32, struct quote, 1, 0);
/* When each recipient's allowance will be whole again. The zero address stands for all together. */
MAP(icmp_allowances, LRU_HASH, struct address, __u64, 4096, 0);

INLINE bool within_rate(const struct address *recipient, __u64 rate, __u64 burst)
{
	__u64 now = bpf_ktime_get_ns(), cost = SECOND / rate;
	__u64 *whole_at = bpf_map_lookup_elem(&icmp_allowances, recipient);

	if (!whole_at) {
		now += cost;
		return !bpf_map_update_elem(&icmp_allowances, recipient, &now, BPF_ANY);
	}
	if (*whole_at > now + (burst - 1) * cost)
		return false;
	*whole_at = (*whole_at > now ? *whole_at : now) + cost;
	return true;
}

/* Whether an address names one host. */
INLINE bool is_unicast(const struct address *address)
{
	__u8 first = bpf_ntohl(address->word[is_ipv4(address) ? 3 : 0]) >> 24;

	if (is_ipv4(address))
		return first && first != 127 && first < 224;
	return first != 0xff && (address->word[0] | address->word[1] | address->word[2] | address->word[3]);
}

INLINE bool deserves_error(const struct __sk_buff *skb, const struct packet *packet, enum drop_reason reason)
{
	bool to_group = skb->pkt_type != PACKET_HOST || !is_unicast(&packet->flow.destination);

	return !is_icmp_error(packet) && !packet->fragment_offset && is_unicast(&packet->flow.source) &&
	       (!to_group || (packet->version == 6 && reason == DROP_TOO_BIG));
}

/* A refusal comes from the address that the sender used. A router's error, from its address on that side. */
INLINE struct address error_source(struct __sk_buff *skb, const struct packet *packet, enum drop_reason reason, const struct settings *config)
{
	__u32 link = skb->ifindex;
	const struct uplink *uplink = bpf_map_lookup_elem(&uplinks, &link);
	bool v4 = packet->version == 4;

	if (reason == DROP_POLICY_REJECT || reason == DROP_NO_BACKEND)
		return packet->flow.destination;
	if (packet->origin == FROM_TUNNEL)
		return v4 ? config->tunnel4 : config->tunnel6;
	if (uplink)
		return v4 ? uplink->source4 : uplink->source6;
	return v4 ? config->node4 : config->node6;
}

INLINE struct icmp_header error_header(const struct packet *packet, enum drop_reason reason, __u32 mtu)
{
	bool v4 = packet->version == 4;

	if (reason == DROP_TTL_EXCEEDED)
		return (struct icmp_header){ .type = v4 ? 11 : 3 };
	if (reason == DROP_TOO_BIG)
		return (struct icmp_header){ .type = v4 ? 3 : 2, .code = v4 ? 4 : 0, .mtu = bpf_htonl(mtu) };
	return (struct icmp_header){ .type = v4 ? 3 : 1, .code = v4 ? 3 : 4 };
}

/* The helper sums at most 512 bytes a call. */
INLINE __u32 sum_quote(struct quote *quote)
{
	__u32 sum = bpf_csum_diff(NULL, 0, (void *)quote->bytes, 512, 0);

	sum = bpf_csum_diff(NULL, 0, (void *)(quote->bytes + 512), 512, sum);
	return bpf_csum_diff(NULL, 0, (void *)(quote->bytes + 1024), MAX_ERROR6 - 1024, sum);
}

/* The helper changes an unfinished checksum only for a field of the pseudo-header, and this is none. */
INLINE bool is_unfinished(struct __sk_buff *skb, __u32 at)
{
	__u16 before, after;

	return !bpf_skb_load_bytes(skb, at, &before, 2) && !bpf_l4_csum_replace(skb, at, 0, 0x0101, 2) &&
	       !bpf_skb_load_bytes(skb, at, &after, 2) && before == after;
}

/*
 * A local sender leaves its TCP or UDP checksum for the NIC, and no helper takes that request off the buffer. So a
 * NIC may yet overwrite the field in our quote, with the complement of the sum from the transport header on. This
 * stores the one value that it would replace with itself: half the complement of the sum of the rest.
 */
INLINE void finish_checksum(struct __sk_buff *skb, const struct packet *packet, struct quote *quote)
{
	__u8 protocol = packet->flow.protocol;
	__u64 transport = packet->transport_at - ETH_HLEN, field = transport + (protocol == IPPROTO_TCP ? 16 : 6);

	if ((protocol != IPPROTO_TCP && protocol != IPPROTO_UDP) || !is_unfinished(skb, ETH_HLEN + field))
		return;
	if (field >= 512)
		return;
	field = below(field, 512);
	quote->bytes[field] = quote->bytes[field + 1] = 0;
	__u16 twice = fold((__u64)sum_quote(quote) + fold((__u32)bpf_csum_diff(NULL, 0, (void *)quote->bytes, below(transport, 512), 0)));
	__u16 value = twice >> 1 | twice << 15;

	__builtin_memcpy(quote->bytes + field, &value, sizeof(value));
}

INLINE int build_error(struct __sk_buff *skb, const struct packet *packet, const struct address *source, struct icmp_header icmp)
{
	__u32 zero = 0, header = packet->version == 4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
	__u64 most = (packet->version == 4 ? MAX_ERROR4 : MAX_ERROR6) - header - sizeof(icmp);
	__u64 quoted = packet->length < most ? packet->length : most;
	struct quote *quote = bpf_map_lookup_elem(&quotes, &zero);

	quoted = below(quoted - 1, sizeof(quote->bytes)) + 1;
	if (!quote)
		return -1;
	for (int i = 0; i < MAX_ERROR6 / 8; i++)
		((volatile __u64 *)quote->bytes)[i] = 0;
	if (bpf_skb_load_bytes(skb, ETH_HLEN, quote->bytes, quoted))
		return -1;
	finish_checksum(skb, packet, quote);
	__u64 sum = (__u64)sum_quote(quote) + icmp.type + (icmp.code << 8) + icmp.mtu;

	/* Room made after the IP header moves the old transport header, and the NIC's note of it, to its place in the quote. */
	if (bpf_skb_change_tail(skb, ETH_HLEN + quoted, 0) || bpf_skb_adjust_room(skb, header + sizeof(icmp), BPF_ADJ_ROOM_NET, 0))
		return -1;

	if (packet->version == 4) {
		struct iphdr ip __attribute__((aligned(4))) = {
			.version = 4, .ihl = 5, .tos = 0xc0, .tot_len = bpf_htons(header + sizeof(icmp) + quoted),
			.id = bpf_get_prandom_u32(), .ttl = 64, .protocol = IPPROTO_ICMP,
			.saddr = source->word[3], .daddr = packet->flow.source.word[3],
		};

		ip.check = header_checksum(&ip);
		if (bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0))
			return -1;
	} else {
		struct ipv6hdr ip = { .version = 6, .payload_len = bpf_htons(sizeof(icmp) + quoted), .nexthdr = IPPROTO_ICMPV6, .hop_limit = 64 };

		__builtin_memcpy(&ip.saddr, source, sizeof(ip.saddr));
		__builtin_memcpy(&ip.daddr, &packet->flow.source, sizeof(ip.daddr));
		sum += (__u64)(__u32)bpf_csum_diff(NULL, 0, (void *)&ip.saddr, 2 * sizeof(ip.saddr), 0) + ip.payload_len + bpf_htons(IPPROTO_ICMPV6);
		if (bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0))
			return -1;
	}
	icmp.checksum = fold(sum);
	return bpf_skb_store_bytes(skb, ETH_HLEN + header, &icmp, sizeof(icmp), 0) ||
	       bpf_skb_store_bytes(skb, ETH_HLEN + header + sizeof(icmp), quote->bytes, quoted, 0);
}
