/* Judges packets that arrive from outside the node. */
#pragma once

#include "conntrack.h"

INLINE __u32 differs(const struct address *address, const struct address *network, const struct address *mask)
{
	__u32 bits = 0;

	for (int i = 0; i < 4; i++)
		bits |= (address->word[i] & mask->word[i]) ^ network->word[i];
	return bits;
}

/* Global, so that the verifier checks it once and not for every turn of the loop. */
__noinline int rule_matches(const struct rule *rule, const struct packet *packet)
{
	if (!rule || !packet)
		return false;
	__u16 port = is_icmp(packet) ? packet->icmp_type : bpf_ntohs(packet->flow.destination_port);

	return rule->version == packet->version && (rule->any_protocol || rule->protocol == packet->flow.protocol) &&
	       port >= rule->first_port && port <= rule->last_port &&
	       !(differs(&packet->flow.source, &rule->from, &rule->from_mask) |
		 differs(&packet->flow.destination, &rule->to, &rule->to_mask));
}

__noinline int first_match(const struct packet *packet)
{
	__u32 zero = 0;
	const struct policy *rules = bpf_map_lookup_elem(&policy, &zero);

	for (int i = 0; rules && i < MAX_RULES && i < rules->count; i++)
		if (rule_matches(&rules->rules[i], packet))
			return rules->rules[i].verdict;
	return ALLOW;
}

/* Whether an ICMP error quotes a packet that its recipient sent on a live flow. */
INLINE bool is_related(struct __sk_buff *skb, const struct packet *error)
{
	const struct packet *quoted = quote_of(skb, error);

	return quoted && (find_connection(&quoted->flow) || has_socket(skb, &quoted->flow));
}

/*
 * For a packet that has its transport header. `direct` says that it goes straight to a pod, so that the answers must
 * pass the kernel by too. Netfilter would find them invalid, and kube-proxy's rules drop what is.
 */
__noinline int apply_policy(struct __sk_buff *skb, const struct packet *packet, int direct)
{
	if (!packet)
		return DENY;
	if (is_icmp(packet) && !is_echo(packet, false) && !is_echo(packet, true)) {
		enum verdict verdict = first_match(packet);

		return verdict != ALLOW && is_icmp_error(packet) && is_related(skb, packet) ? ALLOW : verdict;
	}

	struct flow outgoing = reversed(&packet->flow);
	/* A SYN or an echo request is new even where an earlier flow had the same ports or id. */
	bool opens = opens_tcp(packet) || is_echo(packet, false);
	struct connection *connection = opens ? NULL : find_connection(&outgoing);

	if (connection) {
		if (direct && !connection->direct)
			connection->direct = true;
		return ALLOW;
	}
	enum verdict verdict = first_match(packet);

	if (verdict != ALLOW && (opens || !has_socket(skb, &outgoing)))
		return verdict;
	add_connection(&outgoing, direct, true);
	return ALLOW;
}
