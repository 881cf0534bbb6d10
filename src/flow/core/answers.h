/* A pod with rules by DNS name gets its answers through the agent, which first lets it reach the addresses in them. */
#pragma once
#include "shares.h"

/* Beyond this a pod's answers pass unseen, so that it cannot keep the agent from the others'. */
#define HELD_A_SECOND 5000

/* While no agent takes answers they go straight on, and so many bytes of copies are kept for the next one. */
#define MISSED_BYTES (1 << 21)
/* A longer packet passes unseen. */
#define LONGEST_ANSWER 16384

/* Ask this once for each packet whose verdict has FLOW_WATCHED. */
STEP int is_answer_for_agent(struct work *work)
{
	if (!work)
		return false;
	const struct verdict *verdict = &work->verdict;
	__u8 protocol = work->packet.tuple.protocol;
	if (verdict->to.source_port != DNS_PORT || verdict->side != SERVER || verdict->exit != EXIT_POD ||
	    (protocol != PROTOCOL_UDP && protocol != PROTOCOL_TCP))
		return false;
	const struct isolation *isolation = find_isolated(&verdict->to.destination);
	const struct pod *pod = isolation && isolation->holds_answers ? find_pods(&verdict->to.destination) : NULL;
	struct account *account = pod ? account_of(owner_of_pod(pod)) : NULL;
	return account && is_within_rate(&account->held, work->now, HELD_A_SECOND);
}
