/* Hands DNS answers to the agent, which sends them on itself. */
#pragma once
#include "../../flow/core/answers.h"
#include "drop.h"
#include "rewrite.h"

/* The agent's tun, which leaves this map when the agent ends, and the second until which it reads there. */
MAP(answer_tun, DEVMAP, __u32, __u32, 1, 0);
MAP(answer_lease, ARRAY, __u32, __u32, 1, 0);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, MISSED_BYTES);
} missed_answers SEC(".maps");

struct answer_copy {
	union {
		struct ipv4_header ip;
		struct ipv6_header ip6;
		__u8 bytes[LONGEST_ANSWER];
	};
};
MAP(answer_copies, PERCPU_ARRAY, __u32, struct answer_copy, 1, 0);

/* The copy gets the addresses that the pod will see. */
INLINE void keep_for_agent(struct __sk_buff *skb, const struct work *work)
{
	struct answer_copy *copy = element(&answer_copies, 0);
	const struct ends *to = &work->verdict.to;
	__u64 size = below(work->packet.length - 1, LONGEST_ANSWER) + 1;
	if (!copy || size != work->packet.length || bpf_skb_load_bytes(skb, ETH_HLEN, copy, size))
		return;
	if (work->packet.version == 4) {
		copy->ip.source = to->source.word[3];
		copy->ip.destination = to->destination.word[3];
	} else {
		copy->ip6.source = to->source;
		copy->ip6.destination = to->destination;
	}
	bpf_ringbuf_output(&missed_answers, copy, size, BPF_RB_NO_WAKEUP);
}

/* Gives GO_ON for any packet that is not held. One that must be refused for its size is not. */
STEP int hold_answer(struct __sk_buff *skb, struct work *work, __u32 pod_mtu)
{
	const __u32 *link = element(&answer_tun, 0), *lease = element(&answer_lease, 0);
	if (!work || (wire_length(skb, ETH_HLEN, &work->packet) > pod_mtu && !work->packet.may_fragment) ||
	    !is_answer_for_agent(work))
		return GO_ON;
	if (!link || !lease || *lease < work->now) {
		keep_for_agent(skb, work);
		return GO_ON;
	}
	if (work->verdict.flags & FLOW_TRANSLATED && rewrite(skb, work))
		return drop(skb, work, DROP_KERNEL_REFUSED);
	return bpf_redirect(*link, 0);
}
