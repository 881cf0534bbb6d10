/*
 * Carries out the core's verdict. Whatever is not sent on from here goes to the kernel, whose routes lead to the same
 * places.
 */
#pragma once
#include "../../flow/core/bandwidth.h"
#include "../../flow/core/decide.h"
#include "../../flow/core/errors.h"
#include "answers.h"
#include "rewrite.h"
#include "send.h"

/* For a pod's packet. Netfilter masquerades those that have our mark. */
INLINE int route_by_kernel(struct __sk_buff *skb, const struct work *work)
{
	const struct pod *pod = work->verdict.exit == EXIT_HOST ? NULL : find_pods(&work->packet.tuple.ends.source);
	skb->tc_index = pod ? ROUTED_FOR + owner_of_pod(pod) : 0;
	if (work->verdict.flags & FLOW_MASQUERADED && work->verdict.side == CLIENT)
		skb->mark |= OUR_MARK;
	return TO_KERNEL;
}

INLINE const struct peer *peer_of(const struct verdict *verdict)
{
	if (verdict->exit != EXIT_FORWARD)
		return verdict->exit == EXIT_PEER ? peer_for(&verdict->to.destination) : NULL;
	const struct node *node = find_nodes(&verdict->via);
	return node ? &node->tunnel : NULL;
}

/*
 * Whether a pod's packet is to pass the kernel by, as the other direction does. Conntrack would otherwise call it
 * invalid. All pieces of a datagram take one way, and a later one may find its first forgotten.
 */
INLINE bool goes_straight_out(const struct work *work)
{
	return work->verdict.exit == EXIT_ROUTE && work->verdict.flags & FLOW_DIRECT && !work->packet.is_fragment;
}

STEP int forward_unchanged(struct __sk_buff *skb, struct work *work, __u32 pod_mtu)
{
	if (!work)
		return TC_ACT_SHOT;
	const struct verdict *verdict = &work->verdict;
	bool is_from_pod = work->arrival.origin == FROM_POD;
	const struct pod *pod = verdict->exit == EXIT_POD ? find_pods(&verdict->to.destination) : NULL;
	const struct peer *peer = is_from_pod ? peer_of(verdict) : NULL;
	int result = TO_KERNEL;
	if (pod) {
		if ((result = route(skb, work, pod_mtu)) == GO_ON)
			return bpf_redirect_peer(pod->link, 0);
	} else if (peer) {
		/* Linux would send a packet with IP options to a peer's host in the clear. */
		if (peer->path == PATH_WIREGUARD_TO_HOST)
			work->packet.has_options = false;
		if ((result = route(skb, work, peer->mtu)) == GO_ON)
			return to_peer(skb, work, peer, false);
	} else if (is_from_pod && goes_straight_out(work)) {
		result = to_wire(skb, work);
	}
	return result == TO_KERNEL && is_from_pod ? route_by_kernel(skb, work) : result;
}

/* A pod's request that leaves the cluster is routed by the kernel, which may have to masquerade it. */
INLINE bool is_left_to_kernel(const struct work *work)
{
	const struct verdict *verdict = &work->verdict;
	bool leaves_cluster = verdict->exit == EXIT_ROUTE || verdict->exit == EXIT_VACANT;
	return leaves_cluster && work->arrival.origin == FROM_POD && verdict->side == CLIENT;
}

STEP int send_translated(struct __sk_buff *skb, struct work *work)
{
	if (!work)
		return TC_ACT_SHOT;
	const struct verdict *verdict = &work->verdict;
	bool is_from_host = work->arrival.origin == FROM_HOST;
	if (verdict->exit == EXIT_PEER || verdict->exit == EXIT_FORWARD) {
		const struct peer *peer = peer_of(verdict);
		return peer ? to_peer(skb, work, peer, verdict->exit == EXIT_FORWARD) : drop(skb, work, DROP_NO_PEER);
	}
	if (verdict->exit == EXIT_POD) {
		const struct pod *pod = find_pods(&verdict->to.destination);
		if (!pod)
			return drop(skb, work, DROP_NO_TRANSLATION);
		if (!is_from_host)
			return bpf_redirect_peer(pod->link, 0);
		if (pod->link == skb->ifindex)
			return TO_KERNEL;
		return set_macs(skb, pod_mac, datapath_mac) ? TC_ACT_SHOT : bpf_redirect(pod->link, 0);
	}
	/* A service's address as the source passes the reverse path filter only on the tunnel's device. */
	if (verdict->exit == EXIT_HOST)
		return is_from_host || (verdict->side == SERVER && verdict->flags & FLOW_TO_BACKEND) ? turn_back(skb)
												     : TO_KERNEL;
	if (is_left_to_kernel(work)) {
		bool is_direct = goes_straight_out(work) && !(verdict->flags & FLOW_MASQUERADED);
		int result = is_direct ? to_wire(skb, work) : TO_KERNEL;
		return result == TO_KERNEL ? route_by_kernel(skb, work) : result;
	}
	if (work->arrival.is_routed && !(verdict->flags & FLOW_TO_BACKEND))
		return TO_KERNEL;
	if (verdict->exit == EXIT_VACANT && !has_route(skb, work))
		return drop(skb, work, DROP_NO_PEER);
	return to_uplink_by_routes(skb, verdict->side == SERVER ? verdict->link : 0);
}

INLINE bool is_translated(const struct verdict *verdict)
{
	return verdict->flags & FLOW_TRANSLATED || verdict->exit == EXIT_FORWARD;
}

/* A datagram that `is_reassembled`, here or by the node that forwards it, has been held against the MTU piece by piece.
 */
STEP int forward(struct __sk_buff *skb, struct work *work, __u32 is_reassembled)
{
	const struct settings *config = get_settings();
	if (!work || !config)
		return TC_ACT_SHOT;
	const struct verdict *verdict = &work->verdict;
	__u32 pod_mtu = is_reassembled || work->arrival.is_forwarded ? ~0U : config->pod_mtu;
	if (verdict->reason)
		return is_refusal(verdict->reason) ? refuse(skb, work, verdict->reason, 0)
						   : drop(skb, work, verdict->reason);
	if (verdict->flags & FLOW_WATCHED) {
		if (!has_bandwidth(work, bpf_ktime_get_coarse_ns()))
			return drop(skb, work, DROP_BANDWIDTH_LIMIT);
		int result = hold_answer(skb, work, pod_mtu);
		if (result != GO_ON)
			return result;
	}
	if (!is_translated(verdict))
		return work->arrival.origin == FROM_HOST ? TO_KERNEL : forward_unchanged(skb, work, pod_mtu);
	/* This comes before the rewrite, so that an error quotes the packet as its sender knows it. */
	if (work->arrival.origin != FROM_HOST && verdict->exit != EXIT_HOST && !is_left_to_kernel(work)) {
		bool must_fit = verdict->exit != EXIT_ROUTE && !work->packet.may_fragment;
		work->packet.has_options = false;
		int result = route(skb, work, must_fit ? pod_mtu : ~0U);
		if (result != GO_ON)
			return result;
	}
	if (verdict->flags & FLOW_TRANSLATED &&
	    (is_icmp_error(&work->packet) ? rewrite_error(skb, work) : rewrite(skb, work)))
		return drop(skb, work, DROP_KERNEL_REFUSED);
	return send_translated(skb, work);
}
