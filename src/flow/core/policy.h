/* Judges `work->subject` by each tier of policy in turn: the config's rules, and Kubernetes' policies at both ends. */
#pragma once
#include "shares.h"

INLINE __u32 differs_within(const struct address *address, const struct address *network, const struct address *mask)
{
	__u32 bits = 0;
	for (int i = 0; i < 4; i++)
		bits |= (address->word[i] & mask->word[i]) ^ network->word[i];
	return bits;
}

INLINE bool is_in_scope(const struct subject *subject, enum scope scope)
{
	if (scope == SCOPE_HOST)
		return subject->exit == EXIT_HOST || (!is_ipv4(&subject->server) && is_link_local(&subject->server));
	return scope == SCOPE_ALL || subject->exit == EXIT_HOST || subject->exit == EXIT_ROUTE;
}

STEP int rule_matches(const struct rule *rule, const struct subject *subject)
{
	return rule && subject && rule->version == (is_ipv4(&subject->client) ? 4 : 6) &&
	       (rule->any_protocol || rule->protocol == subject->protocol) && subject->port >= rule->first_port &&
	       subject->port <= rule->last_port &&
	       !(differs_within(&subject->client, &rule->from, &rule->from_mask) |
		 differs_within(&subject->server, &rule->to, &rule->to_mask)) &&
	       is_in_scope(subject, rule->scope);
}

/* The first of the config's rules that matches decides. */
STEP int judge_by_rules(struct work *work)
{
	__u32 zero = 0;
	const struct policy *policy = find_policy(&zero);
	for (__u32 i = 0; work && policy && i < MAX_RULES && i < policy->count; i++) {
		if (rule_matches(&policy->rules[i], &work->subject)) {
			work->verdict.rule = i;
			return policy->rules[i].action;
		}
	}
	return ALLOW;
}

INLINE bool is_table(struct list_id table)
{
	return table.high | table.low;
}

/*
 * This takes two lookups, however many rules there are: the peer's address gives a set of ports, and that set decides.
 */
INLINE enum ruling ruling_in(struct list_id table, const struct subject *subject, __u32 direction)
{
	if (!is_table(table))
		return RULING_NONE;
	struct peer_key peer = { 8 * (sizeof(peer) - sizeof(peer.length)), table,
				 direction == INGRESS ? subject->client : subject->server };
	const __u32 *set = find_permitted_peers(&peer);
	struct port_key port = { 8 * (sizeof(port) - sizeof(port.length)),
				 table,
				 set ? *set : 0,
				 0,
				 subject->protocol,
				 net16(subject->port) };
	const __u32 *found = set ? find_permitted_ports(&port) : NULL;
	return found ? *found : RULING_NONE;
}

STEP int judge_by_isolation(struct work *work, __u32 direction)
{
	if (!work)
		return DENY;
	const struct subject *subject = &work->subject;
	const struct isolation *isolation = find_isolated(direction == INGRESS ? &subject->server : &subject->client);
	if (!isolation)
		return ALLOW;
	__u64 side = below(direction, 2);
	enum ruling ruling = ruling_in(isolation->admin[side], subject, direction);
	if (ruling == RULING_NONE)
		ruling = ruling_in(isolation->permits[side], subject, direction);
	if (ruling == RULING_NONE)
		ruling = ruling_in(isolation->baseline[side], subject, direction);
	if (ruling == RULING_NONE)
		ruling = is_table(isolation->permits[side]) ? isolation->otherwise[side] : RULING_ALLOW;
	if (ruling == RULING_AUDIT)
		work->verdict.audited |= 1 << direction;
	return ruling == RULING_ALLOW || ruling == RULING_AUDIT ? ALLOW : DENY;
}

INLINE enum action judge_by_tier(struct work *work, enum tier tier)
{
	enum opener opener = work->subject.opener;
	if (tier == TIER_NODE)
		return opener == BY_NETWORK ? judge_by_rules(work) : ALLOW;
	if (tier == TIER_EGRESS)
		return opener == BY_POD ? judge_by_isolation(work, EGRESS) : ALLOW;
	/* A node always reaches its own pods. */
	return opener == BY_NODE ? ALLOW : judge_by_isolation(work, INGRESS);
}

/* Judges by the tiers from `first` on, and notes in the verdict which of them has stopped the flow. */
STEP int judge(struct work *work, __u32 first)
{
	for (__u32 tier = TIER_NODE; work && tier < TIERS; tier++) {
		enum action action = tier < first ? ALLOW : judge_by_tier(work, tier);
		if (action == ALLOW)
			continue;
		work->verdict.tier = tier;
		if (tier == TIER_NODE)
			return action == REJECT ? DROP_POLICY_REJECT : DROP_POLICY_DENY;
		return tier == TIER_EGRESS ? DROP_NETWORK_POLICY_EGRESS : DROP_NETWORK_POLICY_INGRESS;
	}
	return KEEP;
}

INLINE void count_denial(const struct address *address, enum direction direction)
{
	const struct pod *pod = find_pods(address);
	struct account *account = pod ? account_of(owner_of_pod(pod)) : NULL;
	if (!account)
		return;
	if (account->incarnation != pod->incarnation) {
		account->denied[INGRESS] = account->denied[EGRESS] = 0;
		account->incarnation = pod->incarnation;
	}
	__sync_fetch_and_add(&account->denied[direction], 1);
}

/* Judges the packet as the first of a flow to the ends and the exit that are in the verdict. */
STEP int judge_packet(struct work *work)
{
	if (!work)
		return DROP_POLICY_DENY;
	const struct packet *packet = &work->packet;
	struct subject *subject = &work->subject;
	subject->client = packet->tuple.ends.source;
	subject->server = work->verdict.to.destination;
	subject->port = is_icmp(packet) ? packet->icmp_type : net16(work->verdict.to.destination_port);
	subject->protocol = packet->tuple.protocol;
	subject->opener = opener_of(&work->arrival);
	subject->exit = work->verdict.exit;
	/* A later piece shows no ports. It makes no datagram unless its first has passed the rules. */
	enum drop_reason reason = judge(work, packet->fragment_offset ? TIER_EGRESS : TIER_NODE);
	if (work->arrival.is_question)
		return reason;
	if (reason == DROP_NETWORK_POLICY_EGRESS)
		count_denial(&subject->client, EGRESS);
	else if (reason == DROP_NETWORK_POLICY_INGRESS)
		count_denial(&subject->server, INGRESS);
	return reason;
}

/* Whether the tiers from `first` on would let this side of `work->draft` open it. */
STEP int may_open(struct work *work, __u32 side_number, __u32 first)
{
	if (!work)
		return false;
	__u64 side = below(side_number, 2);
	const struct flow *flow = &work->draft;
	const struct ends *far = &flow->ends[below(side ^ 1, 2)];
	struct subject *subject = &work->subject;
	bool is_icmp_flow = flow->protocol == PROTOCOL_ICMP || flow->protocol == PROTOCOL_ICMPV6;
	subject->client = flow->ends[side].source;
	subject->server = far->source;
	subject->port = is_icmp_flow ? echo_request_type(is_ipv4(&far->source)) : net16(far->source_port);
	subject->protocol = flow->protocol;
	subject->exit = flow->exit[side];
	if (side == CLIENT)
		subject->opener = flow->flags & FLOW_OPENER;
	else
		subject->opener = flow->exit[CLIENT] == EXIT_POD    ? BY_POD
				  : flow->exit[CLIENT] == EXIT_HOST ? BY_NODE
								    : BY_NETWORK;
	bool is_allowed = !judge(work, first);
	work->verdict.tier = TIER_NONE;
	return is_allowed;
}
