/*
 * The eBPF datapath: four hooks and two tail calls.
 *
 *   pod ── from_pod ──┬─> local pod
 *                     ├─> vxlan.calico ── to_tunnel ─> peer
 *                     └─> uplink, once the flow is known to be direct ── to_uplink
 *   peer ── from_tunnel ─┐
 *   wire ── from_uplink ─┴─ policy ─> local pod
 *
 * Whatever is not known here goes to the kernel, whose routes lead to the same places.
 */
#include "fragment.h"
#include "icmp.h"

/* The kernel lends timers and socket lookups only to programs whose licence is compatible with the GPL. */
char licence[] SEC("license") = "Dual BSD/GPL";

#define PACKET_OTHERHOST 3
#define OUTER_TTL 64

INLINE bool is_overlay(const struct packet *packet, const struct address *node, const struct settings *config)
{
	return packet->flow.protocol == IPPROTO_UDP && packet->flow.destination_port == config->port &&
	       bpf_map_lookup_elem(&nodes, node);
}

/* Where the kernel's route for this packet leaves by an uplink, goes straight there. */
INLINE int to_wire(struct __sk_buff *skb, const struct packet *packet)
{
	struct bpf_fib_lookup lookup = {
		.family = packet->version == 4 ? 2 : 10,
		.l4_protocol = packet->flow.protocol,
		.sport = packet->flow.source_port,
		.dport = packet->flow.destination_port,
		.tot_len = wire_length(skb, packet),
		.ifindex = skb->ifindex,
	};

	if (packet->version == 4) {
		lookup.ipv4_src = packet->flow.source.word[3];
		lookup.ipv4_dst = packet->flow.destination.word[3];
	} else {
		__builtin_memcpy(lookup.ipv6_src, &packet->flow.source, sizeof(lookup.ipv6_src));
		__builtin_memcpy(lookup.ipv6_dst, &packet->flow.destination, sizeof(lookup.ipv6_dst));
	}
	if (bpf_fib_lookup(skb, &lookup, sizeof(lookup), 0) || !bpf_map_lookup_elem(&uplinks, &lookup.ifindex))
		return TO_KERNEL;

	/* The lookup has put the next hop in place of the destination. Going by neighbour keeps that entry fresh. */
	struct bpf_redir_neigh next = { .nh_family = lookup.family };
	int result = route(skb, packet, ~0U);

	__builtin_memcpy(next.ipv6_nh, lookup.ipv6_dst, sizeof(next.ipv6_nh));
	return result == FORWARD ? bpf_redirect_neigh(lookup.ifindex, &next, sizeof(next), 0) : result;
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet = { .origin = FROM_POD };
	enum drop_reason reason = is_ip(skb) ? parse(skb, FROM_POD, &packet) : DROP_NOT_IP;

	if (reason || !config)
		return drop(skb, &packet, reason);
	const struct pod *pod = bpf_map_lookup_elem(&pods, &packet.flow.source);

	if (!pod || pod->link != skb->ifindex)
		return drop(skb, &packet, DROP_SPOOFED_SOURCE);
	pod = pod_for(skb, &packet);
	if (pod)
		return to_pod(skb, &packet, pod, config->pod_mtu);

	const struct peer *peer = peer_for(&packet.flow.destination);

	if (peer) {
		int result = route(skb, &packet, peer->mtu);

		if (result != FORWARD)
			return result;
		return set_macs(skb, peer->mac, config->mac) ? drop(skb, &packet, DROP_KERNEL_REFUSED) : bpf_redirect(config->tunnel_link, 0);
	}
	/* Masqueraded as this node, it would pass for tunnel traffic, with any source inside. */
	if (is_overlay(&packet, &packet.flow.destination, config))
		return drop(skb, &packet, DROP_POD_TO_OVERLAY_PORT);
	/* All pieces of a datagram take one way, and only the first could be known as direct. */
	return track_outgoing(&packet) && !packet.is_fragment ? to_wire(skb, &packet) : TO_KERNEL;
}

/* Sets the tunnel key, for packets from `from_pod` and from the kernel's routes alike. */
SEC("tc")
int to_tunnel(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet = { .origin = FROM_HOST };
	enum drop_reason reason = is_ip(skb) ? parse(skb, FROM_HOST, &packet) : DROP_NOT_IP;

	if (reason || !config)
		return drop(skb, &packet, reason);
	const struct peer *peer = peer_for(&packet.flow.destination);

	if (!peer)
		return drop(skb, &packet, is_unicast(&packet.flow.destination) ? DROP_NO_PEER : DROP_TUNNEL_MULTICAST);
	track_outgoing(&packet);

	struct bpf_tunnel_key key = { .tunnel_id = config->vni, .tunnel_ttl = OUTER_TTL };
	__u64 flags = BPF_F_TUNINFO_IPV6;

	if (is_ipv4(&peer->remote)) {
		key.remote_ipv4 = bpf_ntohl(peer->remote.word[3]);
		key.local_ipv4 = bpf_ntohl(peer->local.word[3]);
		flags = 0;
	} else {
		__builtin_memcpy(key.remote_ipv6, &peer->remote, sizeof(key.remote_ipv6));
		__builtin_memcpy(key.local_ipv6, &peer->local, sizeof(key.local_ipv6));
	}
	/* Before Linux 6.0 a key has no local address, and the route's is used. */
	if (bpf_skb_set_tunnel_key(skb, &key, sizeof(key), flags) &&
	    bpf_skb_set_tunnel_key(skb, &key, __builtin_offsetof(struct bpf_tunnel_key, local_ipv4), flags))
		return drop(skb, &packet, DROP_KERNEL_REFUSED);
	return TO_KERNEL;
}

INLINE int arrive(struct __sk_buff *skb, const struct packet *packet, const struct settings *config)
{
	const struct pod *pod = pod_for(skb, packet);

	if (packet->is_fragment) {
		skb->cb[CB_ORIGIN] = packet->origin;
		bpf_tail_call(skb, &tail_calls, TAIL_FRAGMENT);
	}
	/* Without the fragment program, later pieces pass: they make no datagram unless their first was allowed. */
	enum verdict verdict = packet->fragment_offset ? ALLOW : judge(skb, packet, pod && packet->origin == FROM_UPLINK);

	return carry_out(skb, packet, verdict, pod, config->pod_mtu);
}

INLINE enum drop_reason check_sender(struct __sk_buff *skb, const struct settings *config)
{
	const __u32 size = __builtin_offsetof(struct bpf_tunnel_key, local_ipv4);
	struct bpf_tunnel_key key = {};
	struct address sender;

	if (!bpf_skb_get_tunnel_key(skb, &key, size, 0))
		sender = from_ipv4(bpf_htonl(key.remote_ipv4));
	else if (!bpf_skb_get_tunnel_key(skb, &key, size, BPF_F_TUNINFO_IPV6))
		__builtin_memcpy(&sender, key.remote_ipv6, sizeof(sender));
	else
		return DROP_UNKNOWN_NODE;
	if (!bpf_map_lookup_elem(&nodes, &sender))
		return DROP_UNKNOWN_NODE;
	return key.tunnel_id == config->vni ? KEEP : DROP_WRONG_VNI;
}

SEC("tc")
int from_tunnel(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet = { .origin = FROM_TUNNEL };
	enum drop_reason reason = is_ip(skb) ? parse(skb, FROM_TUNNEL, &packet) : DROP_NOT_IP;

	if (!config)
		return TC_ACT_SHOT;
	reason = check_sender(skb, config) ?: reason;
	if (reason)
		return drop(skb, &packet, reason);
	/* The sender is known, so the inner MAC has nothing to add. Peers of other makes choose it differently. */
	if (skb->pkt_type == PACKET_OTHERHOST)
		bpf_skb_change_type(skb, PACKET_HOST);
	return arrive(skb, &packet, config);
}

SEC("tc")
int from_uplink(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet;

	/* Frames for another MAC or a VLAN belong to devices stacked on the uplink. */
	if (!config || !is_ip(skb) || skb->pkt_type == PACKET_OTHERHOST)
		return TO_KERNEL;
	enum drop_reason reason = parse(skb, FROM_UPLINK, &packet);

	if (reason)
		return drop(skb, &packet, reason);
	if (config->overlay_failsafe && !packet.is_fragment && is_overlay(&packet, &packet.flow.source, config))
		return TO_KERNEL;
	return arrive(skb, &packet, config);
}

/* Only watches. The host's own flows pass no other hook, and a translated one shows its outer addresses only here. */
SEC("tc")
int to_uplink(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet;

	if (config && is_ip(skb) && !parse(skb, FROM_HOST, &packet) && !is_overlay(&packet, &packet.flow.destination, config))
		track_outgoing(&packet);
	return TO_KERNEL;
}

SEC("tc")
int fragment(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	struct packet packet;
	enum drop_reason reason = parse(skb, skb->cb[CB_ORIGIN], &packet);

	return reason || !config ? drop(skb, &packet, reason) : handle_fragment(skb, &packet, config);
}

/* The packet has been counted as dropped. Its buffer goes back the way it came, as the error. */
SEC("tc")
int icmp_error(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	const struct address everyone = {};
	enum drop_reason reason = skb->cb[CB_REASON];
	__u32 mtu = skb->cb[CB_MTU];
	struct packet packet;
	struct ethhdr ethernet;

	if (!config || parse(skb, skb->cb[CB_ORIGIN], &packet) || !deserves_error(skb, &packet, reason))
		return TC_ACT_SHOT;
	struct address source = error_source(skb, &packet, reason, config);

	if (!within_rate(&packet.flow.source, RATE_EACH, BURST_EACH) || !within_rate(&everyone, RATE_ALL, BURST_ALL))
		return drop(skb, &packet, DROP_ICMP_RATE_LIMIT);
	if (!is_unicast(&source) || bpf_skb_load_bytes(skb, 0, &ethernet, sizeof(ethernet)) ||
	    build_error(skb, &packet, &source, error_header(&packet, reason, mtu)) ||
	    set_macs(skb, ethernet.h_source, ethernet.h_dest))
		return drop(skb, &packet, DROP_KERNEL_REFUSED);
	/* A peer's host may use the tunnel with an address that is in no pod range. Then the kernel's routes lead back. */
	if (packet.origin == FROM_TUNNEL && !peer_for(&packet.flow.source))
		return bpf_redirect_neigh(config->main_uplink, NULL, 0, 0);
	return bpf_redirect(skb->ifindex, 0);
}
