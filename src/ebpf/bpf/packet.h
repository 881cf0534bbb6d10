/* Reads a packet's headers (RFC 791, RFC 8200). It copies them out, so they need not be in the linear area. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "drop.h"

#define IP_DF 0x4000
#define IP_MF 0x2000
#define IP_OFFSET 0x1fff
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10
#define MAX_EXTENSION_HEADERS 8
#define MAX_PRIORITY_TAGS 4
#define VLAN_ID 0x0fff

struct packet {
	struct flow flow;
	enum origin origin;
	/* Of the whole IP packet. */
	__u32 length;
	/* From the start of the frame. */
	__u32 transport_at;
	__u8 version, ttl, tcp_flags, transport_length, icmp_type;
	bool may_fragment;
	/* It has IPv4 options or hop-by-hop options, which a router must act on. The kernel does. */
	bool has_options;

	bool is_fragment, more_fragments;
	/* The protocol of the fragmented part, and where IPv6 names the fragment header. */
	__u8 fragment_protocol;
	__u32 fragment_named_at;
	__u32 fragment_id, fragment_offset, fragment_data_at;
};

/* Where the stack has no room for one. */
enum spare { FOR_TAIL_CALL, FOR_QUOTE };
MAP(spare_packets, PERCPU_ARRAY, __u32, struct packet, 2, 0);

INLINE struct packet *spare_packet(__u32 purpose)
{
	return bpf_map_lookup_elem(&spare_packets, &purpose);
}

INLINE int drop(struct __sk_buff *skb, const struct packet *packet, enum drop_reason reason)
{
	count_drop(&packet->flow, packet->origin, skb->ifindex, skb->len, reason);
	return TC_ACT_SHOT;
}

INLINE bool is_ip(const struct __sk_buff *skb)
{
	return !skb->vlan_present && (skb->protocol == bpf_htons(ETH_P_IP) || skb->protocol == bpf_htons(ETH_P_IPV6));
}

/*
 * A VLAN tag with id 0 carries only a priority. Linux takes off any number of them after the hook has run, and then
 * treats the frame as untagged. This takes them off beforehand. Gives false if one remains.
 */
INLINE bool remove_priority_tags(struct __sk_buff *skb)
{
	for (int count = 0; skb->vlan_present && !(skb->vlan_tci & VLAN_ID); count++)
		if (count == MAX_PRIORITY_TAGS || bpf_skb_vlan_pop(skb))
			return false;
	return true;
}

INLINE bool is_icmp(const struct packet *packet)
{
	return packet->flow.protocol == (packet->version == 4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);
}

INLINE bool is_icmp_error(const struct packet *packet)
{
	__u8 type = packet->icmp_type;

	if (!is_icmp(packet) || packet->fragment_offset)
		return false;
	return packet->version == 4 ? type == 3 || type == 4 || type == 5 || type == 11 || type == 12 : type < 128;
}

INLINE bool is_echo(const struct packet *packet, bool reply)
{
	return is_icmp(packet) && packet->icmp_type == (packet->version == 4 ? (reply ? 0 : 8) : (reply ? 129 : 128));
}

INLINE __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

INLINE __u16 header_checksum(const struct iphdr *ip)
{
	__u32 words[5];

	__builtin_memcpy(words, ip, sizeof(words));
	return fold((__u64)words[0] + words[1] + words[2] + words[3] + words[4]);
}

INLINE enum drop_reason parse_ipv4(struct __sk_buff *skb, __u32 at, struct packet *packet)
{
	struct iphdr ip __attribute__((aligned(4)));

	if (bpf_skb_load_bytes(skb, at, &ip, sizeof(ip)))
		return DROP_TRUNCATED;
	__u16 fragment = bpf_ntohs(ip.frag_off);

	packet->flow.source = from_ipv4(ip.saddr);
	packet->flow.destination = from_ipv4(ip.daddr);
	packet->flow.protocol = packet->fragment_protocol = ip.protocol;
	packet->length = bpf_ntohs(ip.tot_len);
	packet->ttl = ip.ttl;
	packet->transport_at = packet->fragment_data_at = at + ip.ihl * 4;
	packet->has_options = ip.ihl > 5;
	packet->may_fragment = !(fragment & IP_DF);
	packet->is_fragment = fragment & (IP_MF | IP_OFFSET);
	packet->more_fragments = fragment & IP_MF;
	packet->fragment_offset = (fragment & IP_OFFSET) * 8;
	packet->fragment_id = ip.id;
	if (ip.version != 4 || ip.ihl < 5)
		return DROP_MALFORMED;
	__u64 sum = (__u16)~header_checksum(&ip);

	for (int position = 5; position < 15 && position < ip.ihl; position++) {
		__u32 word;

		if (bpf_skb_load_bytes(skb, at + position * 4, &word, sizeof(word)))
			return DROP_TRUNCATED;
		sum += word;
	}
	return fold(sum) ? DROP_BAD_CHECKSUM : KEEP;
}

INLINE enum drop_reason parse_ipv6(struct __sk_buff *skb, __u32 at, struct packet *packet)
{
	struct ipv6hdr ip;
	struct {
		__u8 next, length;
		__be16 offset;
		__u32 id;
	} extension;

	if (bpf_skb_load_bytes(skb, at, &ip, sizeof(ip)))
		return DROP_TRUNCATED;
	__builtin_memcpy(&packet->flow.source, &ip.saddr, sizeof(ip.saddr));
	__builtin_memcpy(&packet->flow.destination, &ip.daddr, sizeof(ip.daddr));
	packet->length = ip.payload_len ? sizeof(ip) + bpf_ntohs(ip.payload_len) : skb->gso_size ? 0 : sizeof(ip);
	packet->ttl = ip.hop_limit;
	packet->has_options = ip.nexthdr == IPPROTO_HOPOPTS;
	/* A mapped address would pass for an IPv4 one in the maps. It has no place on the wire. */
	if (ip.version != 6 || is_ipv4(&packet->flow.source) || is_ipv4(&packet->flow.destination))
		return DROP_MALFORMED;

	__u32 named_at = at + __builtin_offsetof(struct ipv6hdr, nexthdr);
	__u8 next = ip.nexthdr;

	at += sizeof(ip);
	for (int count = 0; count <= MAX_EXTENSION_HEADERS; count++) {
		packet->flow.protocol = next;
		packet->transport_at = at;
		if (packet->fragment_offset || (next != IPPROTO_HOPOPTS && next != IPPROTO_ROUTING &&
						next != IPPROTO_DSTOPTS && next != IPPROTO_FRAGMENT))
			return KEEP;
		if (bpf_skb_load_bytes(skb, at, &extension, sizeof(extension)))
			return packet->is_fragment ? DROP_FRAGMENT_TOO_SHORT : DROP_TRUNCATED;
		if (next == IPPROTO_FRAGMENT) {
			if (packet->is_fragment)
				return DROP_MALFORMED;
			packet->fragment_offset = bpf_ntohs(extension.offset) & ~7;
			packet->more_fragments = bpf_ntohs(extension.offset) & 1;
			packet->is_fragment = packet->fragment_offset || packet->more_fragments;
			packet->fragment_id = extension.id;
			packet->fragment_protocol = extension.next;
			packet->fragment_named_at = named_at;
			packet->fragment_data_at = at + sizeof(extension);
			extension.length = 0;
		}
		named_at = at;
		at += (extension.length + 1) * 8;
		next = extension.next;
	}
	return DROP_TOO_MANY_HEADERS;
}

/* `room` is what the packet has from its transport header on. An ICMP error may quote only 8 bytes of it. */
INLINE enum drop_reason parse_transport(struct __sk_buff *skb, struct packet *packet, __u32 room, bool quoted)
{
	enum drop_reason too_short = packet->is_fragment ? DROP_FRAGMENT_TOO_SHORT : DROP_TRUNCATED;
	__u8 protocol = packet->flow.protocol;
	union {
		__u8 bytes[14];
		__be16 words[7];
	} header;

	if (protocol == IPPROTO_TCP && !quoted) {
		if (room < 20 || bpf_skb_load_bytes(skb, packet->transport_at, &header, 14))
			return too_short;
		packet->transport_length = (header.bytes[12] >> 4) * 4;
		packet->tcp_flags = header.bytes[13];
	} else if (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP || is_icmp(packet)) {
		if (room < 8 || bpf_skb_load_bytes(skb, packet->transport_at, &header, 8))
			return too_short;
		packet->transport_length = 8;
	} else {
		return KEEP;
	}
	if (!is_icmp(packet)) {
		packet->flow.source_port = header.words[0];
		packet->flow.destination_port = header.words[1];
		return KEEP;
	}
	packet->icmp_type = header.bytes[0];
	if (is_echo(packet, false) || is_echo(packet, true))
		packet->flow.source_port = packet->flow.destination_port = header.words[2];
	return KEEP;
}

/*
 * Fills a zeroed `packet` that has its version set, from the IP header at `at`. Anywhere but straight after the
 * Ethernet header, that is a packet quoted in an ICMP error. Not inlined, and global, so that the verifier
 * follows its many branches once rather than once for each path through its callers.
 */
__noinline int parse_at(struct __sk_buff *skb, __u32 at, struct packet *packet)
{
	if (!packet)
		return DROP_MALFORMED;
	enum drop_reason reason = packet->version == 4 ? parse_ipv4(skb, at, packet) : parse_ipv6(skb, at, packet);
	bool quoted = at != ETH_HLEN;

	if (reason)
		return reason;
	/* An offloaded packet above 64 kB has no length in its header. */
	if (!packet->length && skb->gso_size)
		packet->length = skb->len - at;
	if (!quoted && at + packet->length > skb->len)
		return DROP_TRUNCATED;
	if (packet->transport_at > at + packet->length)
		return packet->is_fragment ? DROP_FRAGMENT_TOO_SHORT : DROP_MALFORMED;
	return packet->fragment_offset ? KEEP : parse_transport(skb, packet, at + packet->length - packet->transport_at, quoted);
}

INLINE enum drop_reason parse(struct __sk_buff *skb, enum origin origin, struct packet *packet)
{
	*packet = (struct packet){ .origin = origin, .version = skb->protocol == bpf_htons(ETH_P_IP) ? 4 : 6 };
	return parse_at(skb, ETH_HLEN, packet);
}

/* The packet that an ICMP error quotes, if the error's recipient sent it. */
INLINE struct packet *quote_of(struct __sk_buff *skb, const struct packet *error)
{
	struct packet *quoted = spare_packet(FOR_QUOTE);

	if (!quoted)
		return NULL;
	*quoted = (struct packet){ .version = error->version };
	return !parse_at(skb, error->transport_at + 8, quoted) && same_address(&quoted->flow.source, &error->flow.destination) ? quoted : NULL;
}

/* The size of the largest packet that this one becomes on the wire. */
INLINE __u32 wire_length(const struct __sk_buff *skb, const struct packet *packet)
{
	__u32 segment = packet->transport_at - ETH_HLEN + packet->transport_length + skb->gso_size;

	return skb->gso_size && segment < packet->length ? segment : packet->length;
}
