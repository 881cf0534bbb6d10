/*
 * Wraps and unwraps the overlay's packets (RFC 7348), which spares them the VXLAN device, the host's IP stack and
 * connection tracking. Anything unusual is left to the device, and so is a large packet that it could still merge with
 * others. The underlay must be IPv4.
 */
#pragma once

#include <linux/ip.h>
#include <linux/ipv6.h>

#include "next-hop.h"

#define SMALL_FRAME 1024
#define LONGEST_PACKET 0xffff
#define VXLAN_HAS_VNI 0x08000000
#define LOOPBACK_LINK 1
#define TCP_WORDS_AT 12
/* This is BPF_F_ADJ_ROOM_DECAP_L3_IPV6, which older headers lack. */
#define DECAPSULATE_IPV6 (1ULL << 8)
/* This is BPF_F_ADJ_ROOM_DECAP_L4_UDP, without which a merged packet would still count as a tunnel's. */
#define DECAPSULATE_UDP (1ULL << 10)
#define ECN_BITS 3
#define ECN_CAPABLE 2
#define ECN_CONGESTED 3

/* This stands between the outer Ethernet header and the inner IP header. */
struct wrapping {
	struct iphdr ip;
	__be16 source_port, destination_port, udp_length;
	__u16 udp_checksum;
	__be32 flags, vni;
	__u8 destination_mac[ETH_ALEN], source_mac[ETH_ALEN];
	__be16 protocol;
	/* This is not on the wire. It lets the checksum read whole words. */
	__u16 zero;
};

#define WRAPPING_LENGTH offsetof(struct wrapping, zero)

struct tunnel_packet {
	struct wrapping wrapping;
	union {
		struct iphdr ip;
		struct ipv6hdr ip6;
	};
	struct address destination;
	/* The checksum's sum over the inner packet. */
	__u64 sum;
	__u32 length, ecn, ttl;
	/*
	 * This is set while the device may still hold an earlier packet, which the shortcut must not overtake. The
	 * device hands on all that it holds before this processor reads the uplink again.
	 */
	__u32 device_is_busy;
};

/* The range from which the VXLAN device takes its source ports. Without any `ports`, the shortcut is off. */
struct shortcut {
	__u16 first_port, ports;
};

MAP(shortcut, ARRAY, __u32, struct shortcut, 1, 0);
MAP(tunnel_packets, PERCPU_ARRAY, __u32, struct tunnel_packet, 1, 0);

/* The time on the monotonic clock until which the agent vouches that the host has no IPsec policy and no firewall. */
MAP(shortcut_lease, ARRAY, __u32, __u64, 1, 0);

/* Gives NULL while the shortcut is off. */
INLINE const struct shortcut *get_shortcut(void)
{
	__u32 zero = 0;
	const struct shortcut *found = bpf_map_lookup_elem(&shortcut, &zero);
	const __u64 *lease = bpf_map_lookup_elem(&shortcut_lease, &zero);

	return found && found->ports && lease && bpf_ktime_get_coarse_ns() < *lease ? found : NULL;
}

INLINE struct tunnel_packet *get_tunnel_packet(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&tunnel_packets, &zero);
}

INLINE void note_device_is_idle(void)
{
	struct tunnel_packet *tunnelled = get_tunnel_packet();

	if (tunnelled)
		tunnelled->device_is_busy = false;
}

INLINE bool is_small(const struct __sk_buff *skb)
{
	return skb->len <= SMALL_FRAME && !skb->gso_size;
}

INLINE bool is_tcp(const struct tunnel_packet *tunnelled)
{
	return (tunnelled->wrapping.protocol == net16(ETH_P_IP) ? tunnelled->ip.protocol : tunnelled->ip6.nexthdr) ==
	       PROTOCOL_TCP;
}

/*
 * Reads the inner packet, which starts at `at`, and gives false unless it is plain TCP or UDP with a checksum. That
 * checksum cancels the payload, so the sum over the whole packet follows from its IP header. This holds even where the
 * NIC has yet to fill the checksum in.
 */
OWN_FRAME bool read_inner(struct __sk_buff *skb, __u32 at, struct tunnel_packet *tunnelled)
{
	__u32 header, protocol;
	__u16 udp[4];

	tunnelled->length = skb->len - at;
	if (tunnelled->wrapping.protocol == net16(ETH_P_IP)) {
		const struct iphdr *ip = &tunnelled->ip;

		header = sizeof(*ip);
		if (bpf_skb_load_bytes(skb, at, &tunnelled->ip, header) || ip->version != 4 || ip->ihl != 5 ||
		    header_checksum(ip) || ip->frag_off & net16(MORE_FRAGMENTS | FRAGMENT_OFFSET) ||
		    net16(ip->tot_len) != tunnelled->length)
			return false;
		protocol = ip->protocol;
		tunnelled->destination = from_ipv4(ip->daddr);
		tunnelled->ecn = ip->tos & ECN_BITS;
		tunnelled->ttl = ip->ttl;
		tunnelled->sum =
			fold((__u64)ip->saddr + ip->daddr + net16(protocol) + net16(tunnelled->length - header));
	} else {
		const struct ipv6hdr *ip6 = &tunnelled->ip6;

		header = sizeof(*ip6);
		if (tunnelled->wrapping.protocol != net16(ETH_P_IPV6) ||
		    bpf_skb_load_bytes(skb, at, &tunnelled->ip6, header) || ip6->version != 6 ||
		    net16(ip6->payload_len) + header != tunnelled->length)
			return false;
		protocol = ip6->nexthdr;
		__builtin_memcpy(&tunnelled->destination, &ip6->daddr, sizeof(tunnelled->destination));
		tunnelled->ecn = ip6->flow_lbl[0] >> 4 & ECN_BITS;
		tunnelled->ttl = ip6->hop_limit;
		/* The addresses and the length are in the pseudo-header too, and cancel. */
		tunnelled->sum =
			(__u64) * (const __u32 *)ip6 + net16(protocol << 8 | ip6->hop_limit) + (__u16)~net16(protocol);
	}
	if (protocol != PROTOCOL_UDP)
		return protocol == PROTOCOL_TCP;
	return !bpf_skb_load_bytes(skb, at + header, udp, sizeof(udp)) && net16(udp[2]) + header == tunnelled->length &&
	       udp[3];
}

/* Gives 0 if the outer UDP header has the checksum that fits the inner packet. With 0 there, it gives that checksum. */
INLINE __u16 outer_checksum(const struct tunnel_packet *tunnelled)
{
	const struct wrapping *wrapping = &tunnelled->wrapping;
	const __u32 *words = (const void *)&wrapping->ip.saddr;
	__u64 sum = tunnelled->sum + net16(PROTOCOL_UDP) + wrapping->udp_length;

	for (int i = 0; i < (sizeof(*wrapping) - offsetof(struct iphdr, saddr)) / sizeof(*words); i++)
		sum += words[i];
	return fold(sum);
}

OWN_FRAME void fill_wrapping(struct tunnel_packet *tunnelled, const struct peer *peer, __u32 vni,
			     const struct settings *config, __u16 source_port)
{
	struct wrapping *wrapping = &tunnelled->wrapping;

	wrapping->ip = (struct iphdr){
		.version = 4,
		.ihl = 5,
		.tos = tunnelled->ecn == ECN_CONGESTED ? ECN_CAPABLE : tunnelled->ecn,
		.tot_len = net16(WRAPPING_LENGTH + tunnelled->length),
		.id = bpf_get_prandom_u32(),
		.ttl = OUTER_TTL,
		.protocol = PROTOCOL_UDP,
		.saddr = peer->local.word[3],
		.daddr = peer->remote.word[3],
	};
	wrapping->ip.check = header_checksum(&wrapping->ip);
	wrapping->source_port = net16(source_port);
	wrapping->destination_port = config->overlay_port;
	wrapping->udp_length = net16(WRAPPING_LENGTH - sizeof(struct iphdr) + tunnelled->length);
	wrapping->udp_checksum = 0;
	wrapping->flags = net32(VXLAN_HAS_VNI);
	wrapping->vni = net32(vni << 8);
	__builtin_memcpy(wrapping->destination_mac, peer->mac, ETH_ALEN);
	__builtin_memcpy(wrapping->source_mac, datapath_mac, ETH_ALEN);
	/*
	 * A program cannot ask for outer checksums on the segments of a large packet. So no TCP packet gets one: a
	 * receiver that merges segments would take those with and without for two flows, and could reorder them.
	 */
	if (!is_tcp(tunnelled))
		wrapping->udp_checksum = outer_checksum(tunnelled) ?: 0xffff;
}

/* `longest` is the length of the inner packet, or of its segments. */
OWN_FRAME int send_wrapped(struct __sk_buff *skb, const struct wrapping *wrapping, __u32 longest)
{
	const __u64 layers = BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
			     BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN) | BPF_F_ADJ_ROOM_FIXED_GSO;
	/* To the host's routing rules, what comes in by the loopback is what the host sends. */
	struct bpf_fib_lookup lookup = {
		.family = FAMILY_IPV4,
		.l4_protocol = PROTOCOL_UDP,
		.sport = wrapping->source_port,
		.dport = wrapping->destination_port,
		.tot_len = WRAPPING_LENGTH + longest,
		.ifindex = LOOPBACK_LINK,
		.ipv4_src = wrapping->ip.saddr,
		.ipv4_dst = wrapping->ip.daddr,
	};

	if (!leaves_by_uplink(skb, &lookup) || bpf_skb_adjust_room(skb, WRAPPING_LENGTH, BPF_ADJ_ROOM_MAC, layers))
		return TO_KERNEL;
	if (bpf_skb_store_bytes(skb, ETH_HLEN, wrapping, WRAPPING_LENGTH, BPF_F_RECOMPUTE_CSUM))
		return TC_ACT_SHOT;
	return to_next_hop(skb, &lookup);
}

/*
 * The network must see a flow as one, whichever of its packets go through the device. The device mixes a packet's hash,
 * and scales it to the range of ports. Kernels differ in whether that range includes its last port. So the packet is
 * given the lowest hash that leads to the port, which does so in both kinds.
 */
INLINE __u16 choose_source_port(struct __sk_buff *skb, const struct shortcut *range)
{
	__u64 offset = (__u64)bpf_get_hash_recalc(skb) * range->ports >> 32;
	__u32 mixed = (offset << 32) / range->ports + 1;

	bpf_set_hash(skb, mixed ^ mixed << 16);
	return range->first_port + offset;
}

/* Sends a packet to the peer, wrapped, or else gives TO_KERNEL and leaves it to the device. */
INLINE int wrap(struct __sk_buff *skb, const struct packet *packet, const struct peer *peer, __u32 vni,
		const struct settings *config)
{
	const struct shortcut *range = get_shortcut();
	struct tunnel_packet *tunnelled = get_tunnel_packet();

	if (!range || !tunnelled)
		return TO_KERNEL;
	__u16 source_port = choose_source_port(skb, range);

	tunnelled->wrapping.protocol = skb->protocol;
	if (skb->mark || !is_ipv4(&peer->remote) || !read_inner(skb, ETH_HLEN, tunnelled) ||
	    (is_tcp(tunnelled) ? tunnelled->length > LONGEST_PACKET - WRAPPING_LENGTH : !is_small(skb)))
		return TO_KERNEL;
	fill_wrapping(tunnelled, peer, vni, config, source_port);
	return send_wrapped(skb, &tunnelled->wrapping,
			    skb->gso_size ? wire_length(skb, ETH_HLEN, packet) : tunnelled->length);
}

/* Linux has checked the checksums of a packet that it has merged, or else is the sender that left them undone. */
INLINE bool has_fitting_segments(struct __sk_buff *skb, const struct tunnel_packet *tunnelled, __u32 mtu)
{
	__u32 header = tunnelled->wrapping.protocol == net16(ETH_P_IP) ? sizeof(tunnelled->ip) : sizeof(tunnelled->ip6);
	__u8 tcp_words;

	return is_tcp(tunnelled) &&
	       !bpf_skb_load_bytes(skb, ETH_HLEN + WRAPPING_LENGTH + header + TCP_WORDS_AT, &tcp_words, 1) &&
	       header + (tcp_words >> 4) * 4 + skb->gso_size <= mtu;
}

/* Whether the device would take the packet as it is, and hand it to a program that sends it to a pod. */
OWN_FRAME bool is_plain_and_for_pod(struct __sk_buff *skb, struct tunnel_packet *tunnelled,
				    const struct settings *config)
{
	const struct wrapping *wrapping = &tunnelled->wrapping;
	const __u32 length = skb->len - ETH_HLEN;

	return !bpf_skb_load_bytes(skb, ETH_HLEN, &tunnelled->wrapping, WRAPPING_LENGTH) && wrapping->ip.version == 4 &&
	       !header_checksum(&wrapping->ip) && net16(wrapping->ip.tot_len) == length &&
	       (wrapping->ip.tos & ECN_BITS) != ECN_CONGESTED &&
	       net16(wrapping->udp_length) + sizeof(struct iphdr) == length &&
	       wrapping->flags == net32(VXLAN_HAS_VNI) && wrapping->vni == net32(config->vni << 8) &&
	       !(wrapping->destination_mac[0] & 1) && read_inner(skb, ETH_HLEN + WRAPPING_LENGTH, tunnelled) &&
	       tunnelled->ttl > 1 && find_pods(&tunnelled->destination) &&
	       (skb->gso_size ? has_fitting_segments(skb, tunnelled, config->pod_mtu)
			      : tunnelled->length <= config->pod_mtu &&
					(!wrapping->udp_checksum || !outer_checksum(tunnelled)));
}

/* This is for one of the overlay's packets on the uplink. If it gives the sender, only the inner frame is left. */
OWN_FRAME const struct node *unwrap(struct __sk_buff *skb, const struct settings *config)
{
	struct tunnel_packet *tunnelled = get_tunnel_packet();

	if (!tunnelled || !get_shortcut() || skb->protocol != net16(ETH_P_IP))
		return NULL;
	bool may_overtake = tunnelled->device_is_busy;

	tunnelled->device_is_busy = true;
	if (may_overtake || skb->pkt_type || skb->mark || !(is_small(skb) || skb->gso_size) ||
	    !is_plain_and_for_pod(skb, tunnelled, config))
		return NULL;
	tunnelled->destination = from_ipv4(tunnelled->wrapping.ip.saddr);
	struct node *sender = find_nodes(&tunnelled->destination);
	/* Linux before 6.3 refuses this flag, and so leaves IPv6 to the device. */
	__u64 flags = tunnelled->wrapping.protocol == net16(ETH_P_IPV6) ? DECAPSULATE_IPV6 : 0;
	if (skb->gso_size)
		flags |= DECAPSULATE_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;

	if (!sender || !is_ipv4(&sender->tunnel.remote) ||
	    bpf_skb_adjust_room(skb, -(int)WRAPPING_LENGTH, BPF_ADJ_ROOM_MAC, flags))
		return NULL;
	bpf_skb_store_bytes(skb, 0, tunnelled->wrapping.destination_mac, ETH_HLEN, 0);
	note_sender(skb, sender);
	tunnelled->device_is_busy = false;
	return sender;
}
