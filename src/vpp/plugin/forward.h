/* Carries out the core's verdict on the packet in hand. */
#pragma once
#include "../../flow/core/bandwidth.h"
#include "../../flow/core/decide.h"
#include "answers.h"

#define NO_MTU (~0U)

/* The agent has VPP drop the cluster's pod ranges, and the host may have a more specific route. */
static bool is_unowned(const struct address *address)
{
	return is_held_by(address, HELD_BY_OTHER_PODS) &&
	       load_balance_get_bucket_i(paths_to(MAIN_TABLE, address), 0)->dpoi_type == DPO_DROP;
}

/* What the core has not translated is left to Linux unless it is for a pod, as when Linux had the NIC. */
INLINE enum exit real_exit(const struct work *work)
{
	const struct verdict *verdict = &work->verdict;
	if (verdict->flags & FLOW_TRANSLATED || verdict->exit == EXIT_FORWARD || verdict->exit == EXIT_POD)
		return verdict->exit;
	if (opener_of(&work->arrival) == BY_NETWORK)
		return verdict->exit == EXIT_VACANT && is_held_by(&verdict->to.destination, HELD_BY_OWN_PODS)
			       ? EXIT_VACANT
			       : EXIT_HOST;
	if (work->arrival.origin != FROM_HOST || verdict->exit != EXIT_HOST)
		return verdict->exit;
	/* Linux has had this answer, and has routed it on. */
	enum exit exit = exit_to(&verdict->to.destination, false);
	return exit == EXIT_HOST ? EXIT_ROUTE : exit;
}

/* What the host sends to the outside keeps Linux's choice of a gateway, unless it is given another destination. */
INLINE enum drop_reason plan_for_host(struct departure *departure)
{
	const struct work *work = &departure->worker->work;
	const struct verdict *verdict = &work->verdict;
	const struct address *destination = &verdict->to.destination;
	/* Linux was to masquerade this for a pod. */
	if (verdict->flags & FLOW_MASQUERADED && verdict->side == CLIENT)
		return DROP_NO_TRANSLATION;
	if (!work->arrival.is_to_group && !is_link_local(destination))
		departure->table = same_address(destination, &work->packet.tuple.ends.destination)
					   ? departure->worker->host_table
					   : table_for_outside(destination);
	departure->leg = departure->table == MAIN_TABLE ? BY_PUNT : BY_ROUTES;
	return KEEP;
}

/*
 * Only Linux can judge all of the host's rules, so it gets a pod's flow to the outside that they may divert. It keeps
 * one that it has masqueraded, and its firewall must see both directions. It would refuse a packet that has been given
 * one of its own addresses.
 */
INLINE bool is_left_to_linux(const struct work *work, enum exit exit)
{
	const struct verdict *verdict = &work->verdict;
	const struct address *source = &work->packet.tuple.ends.source;
	if (verdict->side == CLIENT)
		return exit == EXIT_ROUTE && work->arrival.origin == FROM_POD &&
		       same_address(&verdict->to.source, source) &&
		       (verdict->flags & FLOW_MASQUERADED || ruled_route_to(&verdict->to.destination));
	return work->arrival.origin == FROM_UPLINK && ruled_route_to(source) &&
	       (verdict->flags & (FLOW_OPENER | FLOW_TRANSLATED)) == BY_POD && !source_for(source);
}

/* Chooses the leg and its MTU, or returns why there is none. */
INLINE enum drop_reason plan_departure(struct departure *departure, u32 *mtu)
{
	const struct work *work = &departure->worker->work;
	const struct settings *settings = departure->worker->settings;
	const struct verdict *verdict = &work->verdict;
	enum exit exit = real_exit(work);
	*mtu = NO_MTU;
	if (exit == EXIT_HOST || is_left_to_linux(work, exit)) {
		departure->leg = TO_HOST;
	} else if (exit == EXIT_POD) {
		*mtu = settings->pod_mtu;
		departure->table = table_for_pod(departure->worker, &verdict->to.destination,
						 work->packet.tuple.protocol, verdict->to.destination_port);
	} else if (exit == EXIT_PEER || exit == EXIT_FORWARD) {
		const struct node *node = exit == EXIT_FORWARD ? find_nodes(&verdict->via) : NULL;
		const struct peer *peer = exit == EXIT_PEER ? peer_for(&verdict->to.destination)
					  : node	    ? &node->tunnel
							    : NULL;
		if (!peer)
			return DROP_NO_PEER;
		*mtu = verdict->flags & FLOW_TRANSLATED ? clib_min(settings->pod_mtu, peer->mtu) : peer->mtu;
		if (!depart_to_peer(departure, peer, node, &verdict->to))
			return DROP_NO_PATH;
	} else if (exit == EXIT_VACANT && is_unowned(&verdict->to.destination)) {
		return DROP_NO_PEER;
	} else if (work->arrival.origin == FROM_HOST) {
		departure->leg = BY_PUNT;
		return exit == EXIT_ROUTE ? plan_for_host(departure) : KEEP;
	} else {
		*mtu = settings->uplink_mtu;
		departure->table = exit == EXIT_ROUTE ? table_for_outside(&verdict->to.destination) : MAIN_TABLE;
	}
	return KEEP;
}

static void forward_packet(struct worker *worker)
{
	struct work *work = &worker->work;
	const struct packet *packet = &work->packet;
	struct pieces *pieces = &worker->pieces;
	struct departure departure = { .worker = worker, .keeps_ttl = work->arrival.origin == FROM_HOST };
	u32 mtu;
	enum drop_reason reason = work->verdict.reason ? work->verdict.reason : plan_departure(&departure, &mtu);
	if (reason)
		return is_refusal(reason) || reason == DROP_NO_PEER ? refuse_packet(worker, reason, 0)
								    : drop_packet(worker, reason);
	if (work->verdict.flags & FLOW_WATCHED && !has_bandwidth(work, worker->nanoseconds))
		return drop_packet(worker, DROP_BANDWIDTH_LIMIT);
	/* These come before the rewrite, so that an error quotes the packet as its sender knows it. */
	if (packet->ttl <= 1 && !departure.keeps_ttl && departure.leg != TO_HOST)
		return refuse_packet(worker, DROP_TTL_EXCEEDED, 0);
	/* An eBPF node forwards a datagram whole if it has had to put it together. */
	if (work->arrival.is_forwarded && packet->version == 6 && !pieces->largest && !worker->frame.segment_size &&
	    packet->length > mtu)
		*pieces = (struct pieces){ mtu, false, random_number(), sizeof(struct ipv6_header),
					   offsetof(struct ipv6_header, next) };
	bool may_fragment = pieces->largest ? pieces->may_fragment : packet->may_fragment && !packet->is_fragment;
	if ((pieces->largest ? pieces->largest : wire_length(&worker->frame, 0, packet)) > mtu && !may_fragment)
		return refuse_packet(worker, DROP_TOO_BIG, mtu);
	if (work->verdict.flags & FLOW_TRANSLATED)
		rewrite_packet(worker->frame.bytes, work, is_checksum_pending(worker->buffer));
	if (work->verdict.flags & FLOW_WATCHED && hold_answer(worker))
		return;
	worker->may_join |= packet->length >= WORTH_JOINING && packet->tuple.protocol == PROTOCOL_TCP &&
			    opener_of(&work->arrival) == BY_NETWORK;
	send_packet(&departure, mtu);
}
