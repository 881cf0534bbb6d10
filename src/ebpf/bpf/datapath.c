/*
 * The eBPF datapath: eight hooks and two tail calls around the flow core.
 *
 *   pod ── from_pod ──┬─> local pod
 *                     ├─> vxlan.calico ── to_tunnel ─> peer
 *                     ├─> the WireGuard device ─> peer
 *                     └─> uplink, for a peer without a tunnel or a flow that is known to be direct ── to_uplink
 *   peer ── from_wireguard ─> from_tunnel
 *   peer ── from_tunnel ─┬─> local pod
 *   wire ── from_uplink ─┘
 *   host ── host_to_pod ─> local pod
 *   a pod's further interface ── from_network ─> the switch of networks.h, as from a VLAN or a tunnel with its VNI
 *
 * Most tunnelled packets take a shortcut: the program that has them wraps them for the uplink, and from_uplink unwraps
 * them.
 */
#include "../../flow/core/question.h"
#include "fragment.h"
#include "icmp.h"
#include "networks.h"

/* The kernel lends timers and route lookups only to programs whose licence is compatible with the GPL. */
char licence[] SEC("license") = "Dual BSD/GPL";

/* The overlay's own packets cross two hooks more than others, so they are known without a full parse. */
INLINE bool is_overlay(struct __sk_buff *skb, const struct settings *config, bool arriving)
{
	void *data = (void *)(long)skb->data + ETH_HLEN, *end = (void *)(long)skb->data_end;
	const struct iphdr *ip = data;
	const struct ipv6hdr *ip6 = data;
	const __be16 *ports;
	if (skb->protocol == net16(ETH_P_IP)) {
		ports = data + sizeof(*ip);
		return (void *)(ports + 2) <= end && ip->ihl == 5 && ip->protocol == PROTOCOL_UDP &&
		       ports[1] == config->overlay_port && !(ip->frag_off & net16(MORE_FRAGMENTS | FRAGMENT_OFFSET)) &&
		       (!arriving || ip->daddr == config->node4.word[3]);
	}
	ports = data + sizeof(*ip6);
	return (void *)(ports + 2) <= end && ip6->nexthdr == PROTOCOL_UDP && ports[1] == config->overlay_port &&
	       (!arriving || same_address((const void *)&ip6->daddr, &config->node6));
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct work *work = start_work(FOR_PACKET);
	if (!work)
		return TC_ACT_SHOT;
	enum drop_reason reason = read_arrival(skb, work, FROM_POD);
	return reason ? drop(skb, work, reason) : finish(skb, handle(skb, work));
}

SEC("tc")
int from_network(struct __sk_buff *skb)
{
	return switch_port_frame(skb, 0);
}

/* Sets the tunnel key for what the kernel routes here. The other programs have set their own. */
SEC("tc")
int to_tunnel(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	if (skb->tc_index == SWITCHED || skb->tc_index == TO_BE_ENCRYPTED || has_datapath_mac(skb))
		return TO_KERNEL;
	struct work *work = start_work(FOR_PACKET);
	if (!work || !config)
		return TC_ACT_SHOT;
	enum drop_reason reason = read_arrival(skb, work, FROM_HOST);
	if (reason || work->arrival.is_to_group)
		return drop(skb, work, reason ? reason : DROP_TUNNEL_MULTICAST);
	int result = handle(skb, work);
	if (result != TO_KERNEL)
		return finish(skb, result);
	const struct peer *peer = peer_for(&work->verdict.to.destination);
	if (!peer)
		return drop(skb, work, DROP_NO_PEER);
	if (peer->path != PATH_VXLAN)
		return to_peer(skb, work, peer, false);
	return set_tunnel(skb, peer, config->vni) ? drop(skb, work, DROP_KERNEL_REFUSED) : TO_KERNEL;
}

/*
 * Without the fragment program, a piece that comes before its first passes: it makes no datagram unless that does too.
 */
INLINE int arrive(struct __sk_buff *skb, struct work *work)
{
	if (work->packet.is_fragment) {
		skb->cb[CB_ORIGIN] = work->arrival.origin;
		bpf_tail_call(skb, &tail_calls, TAIL_FRAGMENT);
	}
	return finish(skb, handle(skb, work));
}

SEC("tc")
int from_tunnel(struct __sk_buff *skb)
{
	if (skb->mark & OUR_MARK && !has_tunnel_key(skb)) {
		skb->mark &= ~OUR_MARK;
		return TO_KERNEL;
	}
	struct work *work = start_work(FOR_PACKET);
	if (!work)
		return TC_ACT_SHOT;
	/* The sender is checked, so the inner MAC has nothing to add. Peers of other makes choose it differently. */
	if (skb->pkt_type == PACKET_OTHERHOST)
		bpf_skb_change_type(skb, PACKET_HOST);
	enum drop_reason unreadable = read_arrival(skb, work, FROM_TUNNEL), reason = read_tunnel(skb, work);
	if (reason != DROP_UNKNOWN_NODE && !work->arrival.is_decrypted)
		note_device_is_idle();
	if (reason == DROP_WRONG_VNI)
		return switch_peer_frame(skb, work);
	/* A network's frame comes out of WireGuard still wrapped. Linux unwraps it, and it is here again. */
	const struct settings *config = work->arrival.is_decrypted ? get_settings() : NULL;
	if (config && !unreadable && is_wrapped_by_peer(work, config)) {
		skb->tc_index = DECRYPTED;
		return TO_KERNEL;
	}
	return reason || unreadable ? drop(skb, work, reason ? reason : unreadable) : arrive(skb, work);
}

/* All other programs expect an Ethernet header. This gives the packet one, and lets it arrive as a tunnel's would. */
SEC("tc")
int from_wireguard(struct __sk_buff *skb)
{
	const struct devices *known = get_devices();
	__be16 protocol = skb->protocol;
	if (!known || bpf_skb_change_head(skb, ETH_HLEN, 0) || set_macs(skb, known->mac, decrypted_mac) ||
	    bpf_skb_store_bytes(skb, 2 * ETH_ALEN, &protocol, sizeof(protocol), 0))
		return TC_ACT_SHOT;
	return bpf_redirect(known->tunnel_link, BPF_F_INGRESS);
}

SEC("tc")
int from_uplink(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	__u32 vlan = bridged_vlan(skb);
	if (vlan)
		return bpf_skb_vlan_pop(skb) ? TC_ACT_SHOT : switch_port_frame(skb, vlan);
	/* Other frames for another MAC or a VLAN belong to devices stacked on the uplink. */
	if (!config || skb->pkt_type == PACKET_OTHERHOST)
		return TO_KERNEL;
	bool is_overtagged = !remove_priority_tags(skb);
	if (!is_overtagged && !is_ip(skb))
		return TO_KERNEL;
	bool is_tunnelled = !is_overtagged && config->overlay_failsafe && is_overlay(skb, config, true);
	const struct node *sender = is_tunnelled ? unwrap(skb, config) : NULL;
	if (is_tunnelled && !sender)
		return TO_KERNEL;
	struct work *work = start_work(FOR_PACKET);
	if (!work)
		return TC_ACT_SHOT;
	enum drop_reason reason = read_arrival(skb, work, sender ? FROM_TUNNEL : FROM_UPLINK);
	if (reason)
		return drop(skb, work, is_overtagged ? DROP_TOO_MANY_HEADERS : reason);
	if (sender)
		work->arrival.sender = sender->tunnel.remote;
	return arrive(skb, work);
}

/* The host's own flows pass no other hook, and a masqueraded one shows its outer addresses only here. */
SEC("tc")
int to_uplink(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	__u32 note = skb->tc_index, owner = note - ROUTED_FOR;
	if (note == TO_BE_ENCRYPTED ||
	    (config && config->encrypts && is_overlay(skb, config, false) && is_due_encryption(skb)))
		return encrypt_wrapped_frame(skb);
	if (note == DECIDED || note == SWITCHED || owner < OWNERS)
		skb->tc_index = 0;
	if (note == DECIDED || !config || !is_ip(skb) || is_overlay(skb, config, false))
		return TO_KERNEL;
	struct work *work = start_work(FOR_PACKET);
	if (!work || read_arrival(skb, work, FROM_HOST) || work->arrival.is_to_group)
		return TO_KERNEL;
	if (owner < OWNERS && find_pods(&work->packet.tuple.ends.source))
		return TO_KERNEL;
	work->arrival.owner = owner < OWNERS ? owner : 0;
	work->arrival.is_routed = true;
	return finish(skb, handle(skb, work));
}

/*
 * For what Linux routes to a pod: the host's own packets, the answers to masqueraded flows, and whatever came by
 * another NIC. What the other programs send here has been through the core.
 */
SEC("tc")
int host_to_pod(struct __sk_buff *skb)
{
	if (!is_ip(skb) || has_datapath_mac(skb))
		return TO_KERNEL;
	struct work *work = start_work(FOR_PACKET);
	if (!work)
		return TC_ACT_SHOT;
	enum drop_reason reason = read_arrival(skb, work, FROM_HOST);
	work->arrival.is_routed = true;
	return reason ? drop(skb, work, reason) : finish(skb, handle(skb, work));
}

/*
 * What a hook has left in its `struct work` may be another release's, so a program that it calls reads the packet
 * again.
 */
INLINE struct work *read_again(struct __sk_buff *skb)
{
	struct work *work = start_work(FOR_PACKET);
	return work && !read_arrival(skb, work, skb->cb[CB_ORIGIN]) ? work : NULL;
}

SEC("tc")
int fragment(struct __sk_buff *skb)
{
	struct work *work = read_again(skb);
	if (!work || (work->arrival.origin == FROM_TUNNEL && read_tunnel(skb, work)))
		return TC_ACT_SHOT;
	return finish(skb, handle_fragment(skb, work));
}

/* The packet has been counted as dropped. Its buffer goes back the way it came, as the error. */
SEC("tc")
int icmp_error(struct __sk_buff *skb)
{
	const struct settings *config = get_settings();
	enum drop_reason reason = skb->cb[CB_REASON];
	__u32 mtu = skb->cb[CB_MTU];
	struct work *work = read_again(skb);
	struct ethhdr ethernet;
	if (!work || !config || !deserves_error(&work->packet, work->arrival.is_to_group, reason))
		return TC_ACT_SHOT;
	const struct address *recipient = &work->packet.tuple.ends.source;
	enum origin origin = work->arrival.origin;
	if (origin == FROM_TUNNEL)
		read_tunnel(skb, work);
	struct address source = error_source(work, reason, config);
	if (!may_send_error(recipient))
		return drop(skb, work, DROP_ICMP_RATE_LIMIT);
	if (!is_unicast(&source) || bpf_skb_load_bytes(skb, 0, &ethernet, sizeof(ethernet)) ||
	    build_error(skb, &work->packet, &source, error_header(work->packet.version == 4, reason, mtu)) ||
	    set_macs(skb, ethernet.h_source, ethernet.h_dest))
		return drop(skb, work, DROP_KERNEL_REFUSED);

	if (origin == FROM_HOST)
		return turn_back(skb);
	if (origin == FROM_POD && set_macs(skb, ethernet.h_source, datapath_mac))
		return TC_ACT_SHOT;
	if (origin != FROM_TUNNEL) {
		skb->tc_index = DECIDED;
		return bpf_redirect(skb->ifindex, 0);
	}
	const struct node *sender = work->arrival.is_forwarded ? find_nodes(&work->arrival.sender) : NULL;
	if (sender)
		return to_peer(skb, work, &sender->tunnel, true);
	const struct peer *peer = peer_for(recipient);
	/*
	 * A peer's host may use the tunnel with an address that is in no pod range. Then the kernel's routes lead back.
	 */
	return peer ? to_peer(skb, work, peer, false) : to_uplink_by_routes(skb, 0);
}

/* This is on no hook. The agent runs it on a frame that has a `struct flow` behind its Ethernet header. */
SEC("tc")
int adopt(struct __sk_buff *skb)
{
	struct work *work = start_work(FOR_AGENT);
	if (!work || bpf_skb_load_bytes(skb, ETH_HLEN, &work->draft, sizeof(work->draft)))
		return DROP_MALFORMED;
	return adopt_flow(work);
}

const struct question *const question_type SEC(".rodata.types") = 0;

/* Likewise with a `struct question`, which it answers in place. */
SEC("tc")
int explain(struct __sk_buff *skb)
{
	struct work *work = start_work(FOR_AGENT);
	struct question question;
	if (!work || bpf_skb_load_bytes(skb, ETH_HLEN, &question, sizeof(question)))
		return -1;
	answer_question(work, &question);
	return bpf_skb_store_bytes(skb, ETH_HLEN, &question, sizeof(question), 0);
}
