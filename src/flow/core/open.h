/* The first packet of a flow. All that is decided here goes into `work->draft`, and holds for both directions. */
#pragma once
#include "backends.h"
#include "exits.h"
#include "log.h"
#include "policy.h"
#include "ports.h"
#include "source.h"

INLINE void start_draft(struct work *work)
{
	const struct packet *packet = &work->packet;
	struct flow *flow = &work->draft;
	__builtin_memset(flow, 0, sizeof(*flow));
	flow->generation = work->generation;
	flow->seen = work->now;
	flow->protocol = packet->tuple.protocol;
	flow->flags = opener_of(&work->arrival);
	flow->way[CLIENT] = way_of(&work->arrival);
	flow->ends[CLIENT] = packet->tuple.ends;
	reverse_into(&flow->ends[SERVER], &packet->tuple.ends);
	if (flow->protocol != PROTOCOL_TCP)
		flow->acknowledged[CLIENT] = work->now;
	else if (!packet->opens)
		flow->flags |= FLOW_PICKED_UP;
}

/* Checks the source, and gives the flow its real server. */
STEP int choose_server(struct work *work)
{
	const struct settings *settings = get_settings();
	if (!work || !settings)
		return DROP_NO_BACKEND;
	struct flow *flow = &work->draft;
	struct ends *answers = &flow->ends[SERVER];
	bool v4 = work->packet.version == 4;
	/* A flow that another node has forwarded has its backend. */
	bool has_frontend = !work->arrival.is_routed && !work->arrival.is_forwarded && frontend_of(flow);
	enum drop_reason reason = check_source(work, has_frontend);
	if (!reason && has_frontend && !(reason = choose_backend(work))) {
		answers->source = work->choice.backend.address;
		answers->source_port = work->choice.backend.port;
		flow->flags |= FLOW_TO_BACKEND;
	} else if (!reason && settings->lends_tunnel_addresses &&
		   same_address(&answers->source, tunnel_address(settings, v4))) {
		answers->source = *node_address(settings, v4);
	}
	return reason;
}

INLINE void forward_by(struct flow *flow, enum side side, const struct address *node)
{
	flow->exit[side] = EXIT_FORWARD;
	flow->via = *node;
	flow->zone = zone_of(node);
}

/* An outside client keeps its address if the backend's node can send the answers back through this one. */
STEP int forward_to_backend(struct work *work)
{
	if (!work)
		return false;
	const struct address *backend = &work->draft.ends[SERVER].source;
	const struct peer *peer = peer_for(backend);
	const struct node *node = peer && peer->path != PATH_VXLAN ? NULL : find_nodes(peer ? &peer->remote : backend);
	/* What is known of a node is noted at the address that it tunnels from. */
	node = node ? find_nodes(&node->tunnel.remote) : NULL;
	if (!node || !node->forwards || node->tunnel.path != PATH_VXLAN)
		return false;
	forward_by(&work->draft, CLIENT, &node->tunnel.remote);
	return true;
}

INLINE bool is_masqueraded(const struct address *destination, const struct settings *settings)
{
	return settings->masquerades && !exception_for(destination);
}

/* Returns NULL where Linux is to masquerade. */
INLINE const struct address *masquerade_source(const struct address *destination)
{
	const struct address *source = masquerade_source_for(destination);
	return source && !is_zero(source) && !ruled_route_for(destination) ? source : NULL;
}

/* The host's packets enter a tunnel from the tunnel address, so that their answers come back through it. */
INLINE bool borrows_tunnel_address(const struct flow *flow, const struct settings *settings)
{
	if (!settings->lends_tunnel_addresses || flow->exit[CLIENT] != EXIT_PEER)
		return false;
	const struct peer *peer = peer_for(&flow->ends[SERVER].source);
	return peer && peer->path != PATH_DIRECT && is_held_by(&flow->ends[CLIENT].source, HELD_BY_HOST);
}

/* Replaces the client's address wherever the answers would otherwise not come by this node. */
STEP int choose_source(struct work *work)
{
	const struct settings *settings = get_settings();
	if (!work || !settings)
		return 0;
	struct flow *flow = &work->draft;
	struct ends *answers = &flow->ends[SERVER];
	enum origin origin = work->arrival.origin;
	enum exit exit = flow->exit[CLIENT];
	bool v4 = work->packet.version == 4;
	/* A client that is its own server would not take a packet from itself. */
	if (same_address(&answers->source, &answers->destination) || (exit == EXIT_HOST && origin == FROM_HOST)) {
		if (!same_address(&answers->source, &flow->ends[CLIENT].destination))
			answers->destination = flow->ends[CLIENT].destination;
	} else if (origin == FROM_POD) {
		if (exit != EXIT_ROUTE || !is_masqueraded(&answers->source, settings))
			return 0;
		const struct address *source = masquerade_source(&answers->source);
		flow->flags |= FLOW_MASQUERADED;
		if (source)
			answers->destination = *source;
	} else if (flow->flags & FLOW_TO_BACKEND
			   ? exit != EXIT_POD && exit != EXIT_HOST && (origin == FROM_HOST || !forward_to_backend(work))
			   : origin == FROM_HOST && borrows_tunnel_address(flow, settings)) {
		const struct address *tunnel = tunnel_address(settings, v4);
		answers->destination = exit == EXIT_PEER && !is_zero(tunnel) ? *tunnel : *node_address(settings, v4);
	}
	return 0;
}

/*
 * Sent from a node's address to the tunnel's port of a node, a packet would pass for the tunnel's, with any source
 * inside.
 */
STEP int leads_to_tunnel(struct work *work)
{
	const struct settings *settings = get_settings();
	if (!work || !settings)
		return true;
	const struct flow *flow = &work->draft;
	if (flow->protocol != PROTOCOL_UDP || flow->ends[SERVER].source_port != settings->overlay_port)
		return false;
	bool is_to_node = find_nodes(&flow->ends[SERVER].source);
	if (flow->flags & FLOW_TO_BACKEND || work->arrival.is_forwarded)
		return is_to_node || flow->exit[CLIENT] == EXIT_HOST;
	return is_to_node && work->arrival.origin == FROM_POD && flow->exit[CLIENT] == EXIT_ROUTE;
}

INLINE void note_translation(struct work *work)
{
	struct flow *flow = &work->draft;
	reverse_into(&work->key.ends, &flow->ends[SERVER]);
	if (!same_ends(&work->key.ends, &flow->ends[CLIENT]))
		flow->flags |= FLOW_TRANSLATED;
}

INLINE void note_direct(struct flow *flow, __u64 side, const struct work *work)
{
	if (opener_of(&work->arrival) == BY_NETWORK && flow->exit[side] == EXIT_POD && !work->packet.has_options)
		flow->flags |= FLOW_DIRECT;
}

INLINE enum drop_reason record_draft(struct work *work)
{
	struct flow *flow = &work->draft;
	__u32 owner = owner_of(&work->arrival, &flow->ends[CLIENT].source);
	enum drop_reason reason = choose_port(work, owner);
	if (reason)
		return reason;
	note_translation(work);
	note_direct(flow, CLIENT, work);
	note_pods(work);
	follow_packet(flow, CLIENT, &work->packet.tcp, work->now);
	reason = add_flow(work, owner);
	if (!reason || flow->flags & FLOW_TRANSLATED || flow->exit[SERVER] == EXIT_FORWARD)
		return reason;
	/* The host's own traffic needs no record, so no flood can lock an operator out. */
	bool is_hosts = flow->exit[CLIENT] == EXIT_HOST || work->arrival.is_from_node;
	return is_hosts || reason == DROP_FLOW_CONFLICT ? KEEP : reason;
}

/* Judges a flow that has its server, and finds its ways and its source. */
INLINE enum drop_reason plan_flow(struct work *work)
{
	struct flow *flow = &work->draft;
	flow->exit[CLIENT] = exit_of_requests(flow);
	verdict_from(&work->verdict, flow, CLIENT);
	enum drop_reason reason = judge_packet(work);
	if (reason)
		return reason;
	if (leads_to_tunnel(work))
		return DROP_POD_TO_OVERLAY_PORT;
	if (!work->arrival.is_forwarded)
		flow->exit[SERVER] = exit_of_answers(work);
	else if (flow->exit[CLIENT] == EXIT_POD || flow->exit[CLIENT] == EXIT_HOST)
		forward_by(flow, SERVER, &work->arrival.sender);
	else
		return DROP_NO_TRANSLATION;
	choose_source(work);
	return KEEP;
}

INLINE enum drop_reason open_flow(struct work *work)
{
	struct flow *flow = &work->draft;
	start_draft(work);
	work->record = NOWHERE;
	enum drop_reason reason = choose_server(work);
	/* The log would put the blame on whoever really has that address. */
	if (reason == DROP_SPOOFED_SOURCE || reason == DROP_NOT_ENCRYPTED)
		return reason;
	if (!reason && !(reason = plan_flow(work)))
		reason = record_draft(work);
	log_flow(work, work->record, reason);
	if (reason)
		return reason;
	if (flow->flags & FLOW_TO_BACKEND && work->choice.seen)
		remember_affinity(&work->client, &work->choice);
	verdict_from(&work->verdict, flow, CLIENT);
	work->verdict.is_new = true;
	return KEEP;
}

/*
 * Records a flow that is older than the table. `work->draft` has its ends, protocol, state, flags and the time at which
 * it was seen, and `via` if one of its exits is EXIT_FORWARD. Its first packet will have it reviewed.
 */
STEP int adopt_flow(struct work *work)
{
	if (!work)
		return DROP_MALFORMED;
	struct flow *flow = &work->draft;
	const struct pod *pod = find_pods(&flow->ends[CLIENT].source);
	enum opener opener = flow->flags & FLOW_OPENER;
	if (flow->state > CLOSED || flow->exit[CLIENT] > EXIT_VACANT || flow->exit[SERVER] > EXIT_VACANT)
		return DROP_MALFORMED;
	flow->generation = work->generation - 1;
	flow->way[CLIENT] &= ~WAY_CHECKED;
	flow->way[SERVER] = 0;
	flow->zone = zone_of(&flow->via);
	note_translation(work);
	note_pods(work);
	for (int side = CLIENT; side <= SERVER; side++) {
		set_key(work, flow, side);
		if (find_flow(work) >= 0)
			return DROP_FLOW_CONFLICT;
	}
	return add_flow(work, pod ? owner_of_pod(pod) : opener == BY_NODE ? OWNER_HOST : OWNER_OUTSIDE);
}
