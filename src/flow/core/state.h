/* How far a flow has come, and for how long it is kept. */
#pragma once
#include "packet.h"

#define HANDSHAKE_SECONDS 45
#define TCP_SECONDS (5 * 24 * 3600)
/* A connection that one end has closed may be silent for as long as kube-proxy allows. */
#define HALF_CLOSED_SECONDS 3600
/* This is for a connection that has ended, and for a datagram with at most one answer. */
#define BRIEF_SECONDS 30
/* SCTP's heartbeats come every 30 s. */
#define STREAM_SECONDS 210
/* An exchange of datagrams that lasts longer than this is a stream. */
#define EXCHANGE_SECONDS 2
/* A DNS client waits this long for an answer. */
#define ANSWER_SECONDS 5

/* The record follows the acknowledgements in steps of this size, so that CPUs seldom write to it. */
#define ACKNOWLEDGEMENT_STEP (1U << 20)
/* A FIN or an RST that is further than this from what the other end expects is a stray one. */
#define LARGEST_WINDOW (1U << 25)

INLINE bool has_ended(const struct flow *flow)
{
	return flow->state >= RESET_BY_CLIENT;
}

/* Its client may be forged, since it has not yet shown that it hears the server. */
INLINE bool is_unfinished(const struct flow *flow)
{
	return flow->state == OPENING || (flow->state == ANSWERED && flow->protocol != PROTOCOL_UDP);
}

INLINE __u32 lifetime_of(const struct flow *flow)
{
	if (flow->protocol != PROTOCOL_TCP)
		return flow->state == ESTABLISHED ? STREAM_SECONDS : BRIEF_SECONDS;
	if (flow->state <= ESTABLISHED)
		return flow->state == ESTABLISHED ? TCP_SECONDS : HANDSHAKE_SECONDS;
	return has_ended(flow) ? BRIEF_SECONDS : HALF_CLOSED_SECONDS;
}

/* Another CPU's clock may be a second ahead, so the difference has a sign. */
INLINE bool has_expired(const struct flow *flow, __u32 now)
{
	return UNLIKELY(flow->seen != now) && (__s32)(now - flow->seen) > (__s32)lifetime_of(flow);
}

/* Whether its first request may still be with the server. */
INLINE bool awaits_answers(const struct flow *flow, __u32 now)
{
	return flow->protocol == PROTOCOL_UDP && (__s32)(now - flow->acknowledged[CLIENT]) <= ANSWER_SECONDS;
}

INLINE bool is_within(__u32 number, __u32 centre, __u32 distance)
{
	return number - centre + distance < 2 * distance;
}

INLINE void follow_handshake(struct flow *flow, __u64 side, const struct segment *segment)
{
	bool has_ack = segment->flags & BIT_ACK;
	if (segment->flags & BIT_RST) {
		flow->state = CLOSED;
	} else if (side == SERVER && segment->flags & BIT_SYN) {
		flow->acknowledged[CLIENT] = segment->sequence + 1;
		flow->state = ANSWERED;
	} else if (side == SERVER) {
		/* A server that has no such connection would have sent an RST. */
		if (has_ack && flow->flags & FLOW_PICKED_UP)
			flow->state = ESTABLISHED;
	} else if (flow->state == ANSWERED && has_ack &&
		   segment->acknowledgement - flow->acknowledged[CLIENT] < 0x10000) {
		flow->state = ESTABLISHED;
	}
}

INLINE void follow_closing(struct flow *flow, __u64 side, const struct segment *segment)
{
	__u32 expected = flow->acknowledged[below(side ^ 1, 2)];
	if (expected && !is_within(segment->sequence, expected, LARGEST_WINDOW))
		return;
	if (has_ended(flow)) {
		/* An end that goes on talking has not sent that RST. */
		if (flow->state == RESET_BY_CLIENT + side && !(segment->flags & BIT_RST))
			flow->state = ESTABLISHED;
	} else if (segment->flags & BIT_RST) {
		flow->state = RESET_BY_CLIENT + side;
	} else if (segment->flags & BIT_FIN) {
		flow->state = flow->state == FINISHED_BY_SERVER - side ? CLOSED : FINISHED_BY_CLIENT + side;
	}
}

INLINE void follow_tcp(struct flow *flow, __u64 side, const struct segment *segment)
{
	if (flow->state < ESTABLISHED)
		follow_handshake(flow, side, segment);
	if (flow->state < ESTABLISHED)
		return;
	if (segment->flags & (BIT_FIN | BIT_RST) || has_ended(flow))
		follow_closing(flow, side, segment);
	__u32 *acknowledged = &flow->acknowledged[below(side, 2)];
	if (segment->flags & BIT_ACK && !is_within(segment->acknowledgement, *acknowledged, ACKNOWLEDGEMENT_STEP))
		*acknowledged = segment->acknowledgement;
}

INLINE void follow_datagrams(struct flow *flow, __u64 side, __u32 now)
{
	if (flow->state == OPENING) {
		if (side == SERVER)
			flow->state = ANSWERED;
	} else if (flow->state == ANSWERED) {
		if (flow->protocol == PROTOCOL_SCTP ? side == CLIENT
						    : now - flow->acknowledged[CLIENT] > EXCHANGE_SECONDS)
			flow->state = ESTABLISHED;
	}
}

/* Takes note of one packet of a flow that has not expired. */
INLINE void follow_packet(struct flow *flow, __u64 side, const struct segment *segment, __u32 now)
{
	if (flow->protocol == PROTOCOL_TCP)
		follow_tcp(flow, side, segment);
	else
		follow_datagrams(flow, side, now);
	/* A server that repeats its SYN does not keep a handshake alive. */
	if (flow->seen != now && !(side == SERVER && flow->state == ANSWERED && flow->protocol == PROTOCOL_TCP))
		flow->seen = now;
}
