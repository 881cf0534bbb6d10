/* The ways by which a packet leaves a program, and what a router does to it first. */
#pragma once
#include "shortcut.h"

INLINE int decrement_ttl(struct __sk_buff *skb, const struct packet *packet)
{
	if ((void *)(long)skb->data + ETH_HLEN + sizeof(struct ipv4_header) > (void *)(long)skb->data_end)
		bpf_skb_pull_data(skb, ETH_HLEN + sizeof(struct ipv4_header));
	struct ipv4_header *ip = (void *)(long)skb->data + ETH_HLEN;
	if ((void *)(ip + 1) > (void *)(long)skb->data_end)
		return -1;
	if (packet->version == 4) {
		/* RFC 1624. The two changes cancel in the sum that the NIC may have computed over the frame. */
		__u32 check = ip->checksum + net16(0x0100);
		ip->checksum = check + (check >= 0xffff);
		ip->ttl--;
		return 0;
	}
	/*
	 * IPv6 has no checksum to cancel it, so the kernel must correct the NIC's sum. An even offset keeps that right.
	 */
	__u8 next_and_limit[2] = { ((struct ipv6_header *)ip)->next, packet->ttl - 1 };
	return bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6_header, next), next_and_limit, 2,
				   BPF_F_RECOMPUTE_CSUM);
}

/*
 * Gives GO_ON, with the TTL taken down, if the packet may go on to a link of this MTU.
 *
 * All pieces of a datagram must take one way: with connection tracking on, the kernel holds those that it is given
 * until it has them all. IPv4 pieces differ in their size and options, so neither sends one to the kernel. A pod takes
 * a piece above its MTU, and the tunnel fragments its outer packet.
 */
STEP int route(struct __sk_buff *skb, struct work *work, __u32 mtu)
{
	if (!work)
		return TC_ACT_SHOT;
	const struct packet *packet = &work->packet;
	bool ipv4_piece = packet->version == 4 && packet->is_fragment;
	if (packet->has_options && !ipv4_piece)
		return TO_KERNEL;
	if (packet->ttl <= 1)
		return refuse(skb, work, DROP_TTL_EXCEEDED, 0);
	if (wire_length(skb, ETH_HLEN, packet) > mtu) {
		if (!packet->may_fragment)
			return refuse(skb, work, DROP_TOO_BIG, mtu);
		if (!ipv4_piece)
			return TO_KERNEL;
	}
	return decrement_ttl(skb, packet) ? drop(skb, work, DROP_KERNEL_REFUSED) : GO_ON;
}

INLINE int set_tunnel_key(struct __sk_buff *skb, const struct peer *peer, __u32 vni)
{
	struct bpf_tunnel_key key = { .tunnel_id = vni, .tunnel_ttl = OUTER_TTL };
	__u64 flags = BPF_F_TUNINFO_IPV6;
	if (is_ipv4(&peer->remote)) {
		key.remote_ipv4 = net32(peer->remote.word[3]);
		key.local_ipv4 = net32(peer->local.word[3]);
		flags = 0;
	} else {
		__builtin_memcpy(key.remote_ipv6, &peer->remote, sizeof(key.remote_ipv6));
		__builtin_memcpy(key.local_ipv6, &peer->local, sizeof(key.local_ipv6));
	}
	/* Before Linux 6.0 a key has no local address, and the route's is used. */
	return bpf_skb_set_tunnel_key(skb, &key, sizeof(key), flags) &&
	       bpf_skb_set_tunnel_key(skb, &key, SHORT_TUNNEL_KEY, flags);
}

OWN_FRAME int set_tunnel(struct __sk_buff *skb, const struct peer *peer, __u32 vni)
{
	return set_macs(skb, peer->mac, datapath_mac) || set_tunnel_key(skb, peer, vni);
}

/* Leaves by an uplink, to the next hop that the host's routes have there. */
INLINE int to_uplink_by_routes(struct __sk_buff *skb, __u32 link)
{
	const struct devices *known = get_devices();
	skb->tc_index = DECIDED;
	return known ? bpf_redirect_neigh(link ? link : known->main_uplink, NULL, 0, 0) : TC_ACT_SHOT;
}

OWN_FRAME int send_direct(struct __sk_buff *skb, const struct peer *peer)
{
	struct bpf_redir_neigh next = { .nh_family = FAMILY_IPV6 };
	if (is_zero(&peer->remote))
		return to_uplink_by_routes(skb, peer->link);
	if (is_ipv4(&peer->remote)) {
		next.nh_family = FAMILY_IPV4;
		next.ipv4_nh = peer->remote.word[3];
	} else {
		__builtin_memcpy(next.ipv6_nh, &peer->remote, sizeof(next.ipv6_nh));
	}
	skb->tc_index = DECIDED;
	return bpf_redirect_neigh(peer->link, &next, sizeof(next), 0);
}

STEP int to_peer(struct __sk_buff *skb, struct work *work, const struct peer *peer, __u32 is_forwarded)
{
	const struct settings *config = get_settings();
	const struct devices *known = get_devices();
	if (!work || !peer || !config || !known)
		return TC_ACT_SHOT;
	if (is_forwarded || peer->path == PATH_VXLAN) {
		__u32 vni = is_forwarded ? FORWARDING_VNI : config->vni;
		int result = wrap(skb, &work->packet, peer, vni, config);
		if (result != TO_KERNEL)
			return result;
		return set_tunnel(skb, peer, vni) ? drop(skb, work, DROP_KERNEL_REFUSED)
						  : bpf_redirect(known->tunnel_link, 0);
	}
	if (peer->path == PATH_DIRECT)
		return send_direct(skb, peer);
	/* The kernel takes the Ethernet header off for the WireGuard device. */
	return peer->link ? bpf_redirect(peer->link, 0) : drop(skb, work, DROP_NO_PATH);
}

INLINE void describe_ends(struct bpf_fib_lookup *lookup, const struct ends *ends)
{
	lookup->sport = ends->source_port;
	lookup->dport = ends->destination_port;
	if (is_ipv4(&ends->destination)) {
		lookup->family = FAMILY_IPV4;
		lookup->ipv4_src = ends->source.word[3];
		lookup->ipv4_dst = ends->destination.word[3];
	} else {
		lookup->family = FAMILY_IPV6;
		__builtin_memcpy(lookup->ipv6_src, &ends->source, sizeof(lookup->ipv6_src));
		__builtin_memcpy(lookup->ipv6_dst, &ends->destination, sizeof(lookup->ipv6_dst));
	}
}

/* Where the kernel's route for this packet leaves by an uplink, goes straight there. */
STEP int to_wire(struct __sk_buff *skb, struct work *work)
{
	if (!work)
		return TC_ACT_SHOT;
	struct bpf_fib_lookup lookup = {
		.l4_protocol = work->packet.tuple.protocol,
		.tot_len = wire_length(skb, ETH_HLEN, &work->packet),
		.ifindex = skb->ifindex,
	};
	describe_ends(&lookup, &work->verdict.to);
	if (!leaves_by_uplink(skb, &lookup))
		return TO_KERNEL;
	int result = route(skb, work, ~0U);
	return result == GO_ON ? to_next_hop(skb, &lookup) : result;
}

/* Sending by a given uplink would pass over the route that refuses a pod range which no node has. */
STEP int has_route(struct __sk_buff *skb, struct work *work)
{
	struct bpf_fib_lookup lookup = { .ifindex = skb->ifindex };
	if (!work)
		return false;
	describe_ends(&lookup, &work->verdict.to);
	int result = bpf_fib_lookup(skb, &lookup, sizeof(lookup), 0);
	return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

/* For a packet to the host: it comes in on the tunnel's device. */
INLINE int turn_back(struct __sk_buff *skb)
{
	const struct devices *known = get_devices();
	skb->mark |= OUR_MARK;
	return !known || set_macs(skb, known->mac, datapath_mac) ? TC_ACT_SHOT
								 : bpf_redirect(known->tunnel_link, BPF_F_INGRESS);
}
