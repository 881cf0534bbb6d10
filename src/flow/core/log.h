/*
 * The log of flows: a ring with an entry for each flow that was opened or denied. A flow's packets are counted in its
 * entry for as long as the ring has not come round. Nobody has to read it.
 */
#pragma once
#include "shares.h"

/* Each owner gets so many entries a second, so that a flood costs little and leaves room for the others. */
#define LOGGED_A_SECOND 1000

/* Logs `work->draft` with the verdict. The flow has the record `number`, or none if that is NOWHERE. */
STEP int log_flow(struct work *work, __u32 number, __u32 reason)
{
	if (!work)
		return 0;
	const struct flow *draft = &work->draft;
	struct account *own = account_of(owner_of(&work->arrival, &draft->ends[CLIENT].source));
	struct account *all = account_of(EVERYONE);
	if (!own || !all)
		return 0;
	if (!is_within_rate(&own->logged, work->now, LOGGED_A_SECOND)) {
		own->log_count++;
		return 0;
	}
	__u64 count = __sync_fetch_and_add(&all->log_count, 1);
	struct log_entry *entry = log_entry_at(count % LOG_ENTRIES);
	struct flow *flow = flow_at(number);
	if (!entry)
		return 0;
	entry->number = 0;
	order_stores();
	entry->holder = flow ? pair(number, ticket_of(flow)) : 0;
	entry->packets[CLIENT] = 1;
	entry->bytes[CLIENT] = work->packet.length;
	entry->packets[SERVER] = entry->bytes[SERVER] = 0;
	entry->client = draft->ends[CLIENT].source;
	entry->client_port = draft->ends[CLIENT].source_port;
	entry->destination = draft->ends[CLIENT].destination;
	entry->destination_port = draft->ends[CLIENT].destination_port;
	entry->server = draft->ends[SERVER].source;
	entry->server_port = draft->ends[SERVER].source_port;
	/* An echo has its id there, which would make each ping look like another kind of flow. */
	if (!has_ports(draft->protocol))
		entry->destination_port = entry->server_port = entry->client_port = 0;
	entry->protocol = draft->protocol;
	entry->reason = reason;
	entry->flags = draft->flags & (FLOW_OPENER | FLOW_TO_BACKEND);
	entry->audited = work->verdict.audited;
	entry->tier = work->verdict.tier;
	entry->rule = work->verdict.rule;
	entry->time = work->now;
	order_stores();
	entry->number = count + 1;
	if (flow)
		flow->log_place = count % LOG_ENTRIES;
	return 0;
}

/* Each side's packets come by one CPU as a rule, so the counters need no lock. */
INLINE void count_packet(struct flow *flow, struct log_entry *entry, __u64 holder, __u64 side, __u32 length)
{
	if (entry && entry->holder == holder) {
		entry->packets[below(side, 2)]++;
		entry->bytes[below(side, 2)] += length;
	} else if (flow->log_place) {
		/* The first entry is always in the cache. */
		flow->log_place = 0;
	}
}
