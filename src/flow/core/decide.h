/*
 * The flow core: what becomes of a packet. A dataplane fills in a `struct work`, calls `read_packet` and `decide`, and
 * carries out the verdict.
 *
 * A flow's first packet is decided by open.h. Later ones follow the record, as long as they come the way that was
 * checked and no table has changed. Otherwise the flow is reviewed, which leaves it as it is unless the change concerns
 * it.
 */
#pragma once
#include "open.h"

/* The flow is gone, so the packet is the first of a new one. */
#define START_OVER (-1)

/* Whether the host has lost the address that the flow was given, or Linux would no longer give it one. */
INLINE bool has_lost_masquerade(const struct flow *flow)
{
	const struct settings *settings = get_settings();
	const struct ends *answers = &flow->ends[SERVER];
	if (!same_address(&answers->destination, &flow->ends[CLIENT].source))
		return !is_held_by(&answers->destination, HELD_BY_HOST);
	return !settings || !settings->masquerades ||
	       (!settings->linux_masquerades_anywhere && masquerade_source(&answers->source));
}

/* Whether `work->draft` has lost what it stood on. It is brought up to date meanwhile. */
STEP int is_outdated(struct work *work, __u32 is_reopened, __u32 is_awaited)
{
	if (!work)
		return true;
	struct flow *flow = &work->draft;
	__u32 pods = flow->pods, epochs = flow->epochs;
	note_pods(work);
	if (flow->pods != pods || (is_reopened && flow->state > ESTABLISHED))
		return true;
	/* A connection keeps its backend to its end. Datagrams follow their frontend, but for an awaited answer. */
	bool must_follow = (flow->protocol == PROTOCOL_UDP && !is_awaited) || is_reopened;
	bool is_forwarded_here = flow->exit[SERVER] == EXIT_FORWARD;
	if (must_follow && !is_forwarded_here && !follows_frontend(work))
		return true;
	if (flow->flags & FLOW_MASQUERADED && has_lost_masquerade(flow))
		return true;
	if (flow->exit[CLIENT] != EXIT_FORWARD)
		flow->exit[CLIENT] = exit_of_requests(flow);
	if (!is_forwarded_here)
		flow->exit[SERVER] = exit_of_answers(work);
	/*
	 * A flow that has been answered outlasts a change of policy, unless a peer's address has passed to another pod.
	 */
	if (flow->state == OPENING)
		return !may_open(work, CLIENT, TIER_NODE);
	return flow->epochs != epochs && source_for(&flow->ends[CLIENT].source) &&
	       source_for(&flow->ends[SERVER].source) && !may_open(work, CLIENT, TIER_EGRESS) &&
	       !(flow->flags & FLOW_PICKED_UP && may_open(work, SERVER, TIER_EGRESS));
}

/* Checks the packet's source and, if need be, the flow at `place`. `work->ticket` has that flow's ticket. */
STEP int review(struct work *work, __u32 place, __u32 opens)
{
	struct flow *flow = flow_at(place >> 1);
	if (!work || !flow)
		return START_OVER;
	__u32 ticket = work->ticket;
	work->draft = *flow;
	if (!is_unchanged(flow, ticket))
		return START_OVER;
	enum drop_reason reason = check_source(work, work->draft.flags & FLOW_TRANSLATED);
	if (reason || (work->draft.generation == work->generation && !opens))
		return reason;
	bool is_awaited = (place & 1) == SERVER && awaits_answers(&work->draft, work->now);
	if (is_outdated(work, opens, is_awaited)) {
		release_flow(place >> 1, ticket);
		return START_OVER;
	}
	if (!is_unchanged(flow, ticket))
		return START_OVER;
	if (flow->generation != work->generation) {
		flow->way[CLIENT] &= ~WAY_CHECKED;
		flow->way[SERVER] &= ~WAY_CHECKED;
	}
	flow->exit[CLIENT] = work->draft.exit[CLIENT];
	flow->exit[SERVER] = work->draft.exit[SERVER];
	flow->flags = work->draft.flags;
	flow->epochs = work->draft.epochs;
	/* The frontend is still to be looked at. */
	if (!is_awaited)
		flow->generation = work->generation;
	return KEEP;
}

/* Whether a packet that came this way may follow the record with no further check. */
INLINE bool is_current(const struct flow *flow, __u64 side, __u32 way, __u32 generation)
{
	return flow->generation == generation && flow->way[side] == way;
}

INLINE int continue_flow(struct work *work, __u32 place)
{
	struct flow *flow = flow_at(place >> 1);
	__u32 way = way_of(&work->arrival), ticket = work->ticket;
	bool opens = work->packet.opens;
	if (!flow)
		return START_OVER;
	bool needs_review = opens || !is_current(flow, below(place, 2), way, work->generation);
	int reason = needs_review ? review(work, place, opens) : KEEP;
	if (reason)
		return reason;
	verdict_from(&work->verdict, flow, below(place, 2));
	if (opens && (reason = judge_packet(work)))
		return reason;
	if (!is_unchanged(flow, ticket))
		return START_OVER;
	if (needs_review) {
		flow->way[below(place, 2)] = way;
		note_direct(flow, below(place, 2), work);
	}
	follow_packet(flow, below(place, 2), &work->packet.tcp, work->now);
	count_packet(flow, log_entry_at(flow->log_place), pair(place >> 1, ticket), below(place, 2),
		     work->packet.length);
	return KEEP;
}

/* For a packet that belongs to no flow and opens none. */
STEP int decide_alone(struct work *work)
{
	const struct settings *settings = get_settings();
	enum drop_reason reason = check_source(work, false);
	if (!work || !settings || reason)
		return reason;
	struct verdict *verdict = &work->verdict;
	enum origin origin = work->arrival.origin;
	verdict->to = work->packet.tuple.ends;
	verdict->reporter = verdict->to.source;
	verdict->flags = opener_of(&work->arrival) | FLOW_WATCHED;
	if (work->arrival.is_to_group)
		verdict->exit = origin == FROM_HOST ? EXIT_ROUTE : EXIT_HOST;
	else
		verdict->exit = exit_to(&verdict->to.destination, origin == FROM_POD);
	if ((reason = judge_packet(work)))
		return reason;
	/* Nothing could masquerade it, so it would show the pod's address. */
	if (origin == FROM_POD && verdict->exit == EXIT_ROUTE && is_icmp_error(&work->packet) &&
	    is_masqueraded(&verdict->to.destination, settings))
		return DROP_NO_TRANSLATION;
	return work->arrival.is_forwarded && verdict->exit != EXIT_POD && verdict->exit != EXIT_HOST
		       ? DROP_NO_TRANSLATION
		       : KEEP;
}

/* An ICMP error about a live flow follows that flow's packets (RFC 5508). Any other is judged for itself. */
INLINE enum drop_reason decide_error(struct work *work)
{
	const struct address *reporter = &work->packet.tuple.ends.source;
	reverse_into(&work->key.ends, &work->quoted.tuple.ends);
	work->key.protocol = work->quoted.tuple.protocol;
	bool is_from_far_end = same_address(reporter, &work->key.ends.source);
	/* A pod reports only on what was sent to itself. */
	bool may_relate = work->quoted.version && (is_from_far_end || work->arrival.origin != FROM_POD);
	int place = may_relate ? find_flow(work) : NOWHERE;
	__u32 ticket = work->ticket;
	int reason = place < 0 ? START_OVER : review(work, place, false);
	const struct flow *flow = reason ? NULL : flow_at(place >> 1);
	if (!flow)
		return reason > 0 ? reason : decide_alone(work);
	struct verdict *verdict = &work->verdict;
	verdict_from(verdict, flow, below(place, 2));
	/* A router's address is kept, unless it is one of the cluster's and the error leaves the cluster. */
	bool is_hidden = is_from_far_end ||
			 (verdict->flags & FLOW_TRANSLATED && verdict->exit == EXIT_ROUTE && source_for(reporter));
	verdict->reporter = is_hidden ? verdict->to.source : *reporter;
	return is_unchanged(flow, ticket) ? KEEP : DROP_FLOW_CONFLICT;
}

INLINE enum drop_reason decide_packet(struct work *work)
{
	const struct packet *packet = &work->packet;
	const struct arrival *arrival = &work->arrival;
	work->key = packet->tuple;
	work->key.zone = arrival->is_forwarded ? zone_of(&arrival->sender) : 0;
	if (packet->fragment_offset || arrival->is_to_group)
		return decide_alone(work);
	if (is_icmp_error(packet))
		return decide_error(work);
	int place = find_flow(work);
	int reason = place < 0 ? START_OVER : continue_flow(work, place);
	if (reason != START_OVER)
		return reason;
	/* Neighbour discovery and its like need no record, but a pod's must be masqueraded. */
	return is_icmp(packet) && !is_echo(packet) && arrival->origin != FROM_POD ? decide_alone(work)
										  : open_flow(work);
}

/* Fills in `work->verdict`, and returns its reason. */
STEP int decide(struct work *work)
{
	if (!work)
		return DROP_MALFORMED;
	__builtin_memset(&work->verdict, 0, offsetof(struct verdict, to));
	work->verdict.is_new = false;
	work->verdict.side = CLIENT;
	work->verdict.link = 0;
	return work->verdict.reason = decide_packet(work);
}
