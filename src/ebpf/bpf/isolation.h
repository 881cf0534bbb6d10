/*
 * Kubernetes' NetworkPolicy. Each end of a flow that is an isolated pod of this node judges it, by the real client and
 * the real backend. A new flow takes two lookups for its verdict, however many rules there are: the peer's address
 * gives a set of ports, and that set has the port or lacks it.
 */
#pragma once

#include "policy.h"

enum direction { INGRESS, EGRESS };

/* A table of permits is named by a hash of itself and never changed, so a pod swaps tables in one step. */
struct isolation {
	/* These are zero for a direction that is open. */
	__u32 ingress_high, ingress_low, egress_high, egress_low;
	/* This tells the pod from an earlier one at its address. */
	__u32 incarnation;
	/* A flow of an earlier epoch is judged again. */
	__u32 epoch;
};

struct peer_key {
	__u32 length;
	__u32 table_high, table_low;
	struct address address;
};

struct port_key {
	__u32 length;
	__u32 table_high, table_low;
	__u32 set;
	__u8 unused, protocol;
	__be16 port;
};

struct pod_flow {
	__u32 seen, incarnation, epoch;
	enum direction opened_as;
};

struct denial_key {
	__u32 incarnation;
	enum direction direction;
};

/* Its one entry is zero while no pod is isolated, and then a packet costs no other lookup. */
MAP(isolating, ARRAY, __u32, __u32, 1, 0);
MAP(isolated, HASH, struct address, struct isolation, 4096, BPF_F_NO_PREALLOC);
MAP(permitted_peers, LPM_TRIE, struct peer_key, __u32, 2097152, BPF_F_NO_PREALLOC);
MAP(permitted_ports, LPM_TRIE, struct port_key, __u32, 2097152, BPF_F_NO_PREALLOC);
/* These are keyed as the isolated pod sends. A key without ports or protocol says only that two addresses talk. */
MAP(pod_flows, LRU_HASH, struct flow, struct pod_flow, 131072, 0);
MAP(denials, LRU_HASH, struct denial_key, __u64, 8192, 0);
/* The datagrams whose first piece was denied, with the time of that. */
MAP(denied_pieces, LRU_HASH, struct flow, __u32, 4096, 0);

#define DENIED_PIECES_SECONDS 60

/* What the stack has no room for. */
struct judgement {
	/* The packet's own flow, between its real ends. */
	struct flow flow;
	/* That flow as the pod that judges it sends, and other keys. */
	struct flow sent, key;
	struct peer_key peer;
	struct port_key port;
	struct pod_flow record;
};

MAP(judgements, PERCPU_ARRAY, __u32, struct judgement, 1, 0);

INLINE struct judgement *get_judgement(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&judgements, &zero);
}

INLINE void reverse_into(struct flow *to, const struct flow *from)
{
	to->source = from->destination;
	to->destination = from->source;
	to->source_port = from->destination_port;
	to->destination_port = from->source_port;
	to->protocol = from->protocol;
}

/* Returns the set of ports that the pod's table has for the peer. Sets `is_open` if the pod has no table. */
INLINE const __u32 *ports_of_peer(struct judgement *work, const struct isolation *pod, enum direction direction, bool *is_open)
{
	work->peer.length = 8 * (sizeof(work->peer) - sizeof(work->peer.length));
	work->peer.table_high = direction == INGRESS ? pod->ingress_high : pod->egress_high;
	work->peer.table_low = direction == INGRESS ? pod->ingress_low : pod->egress_low;
	work->peer.address = work->sent.destination;
	*is_open = !(work->peer.table_high | work->peer.table_low);
	return *is_open ? NULL : bpf_map_lookup_elem(&permitted_peers, &work->peer);
}

/* Whether the pod's policies let the flow in `work->sent` be opened in this direction. */
INLINE bool may_open(struct judgement *work, const struct isolation *pod, enum direction direction)
{
	bool is_open;
	const __u32 *set = ports_of_peer(work, pod, direction, &is_open);

	if (!set)
		return is_open;
	work->port.length = 8 * (sizeof(work->port) - sizeof(work->port.length));
	work->port.table_high = work->peer.table_high;
	work->port.table_low = work->peer.table_low;
	work->port.set = *set;
	work->port.protocol = work->sent.protocol;
	work->port.port = direction == INGRESS ? work->sent.source_port : work->sent.destination_port;
	return bpf_map_lookup_elem(&permitted_ports, &work->port);
}

/* Finding a flow keeps it alive. */
INLINE struct pod_flow *find_pod_flow(const struct flow *key, const struct isolation *pod)
{
	struct pod_flow *known = bpf_map_lookup_elem(&pod_flows, key);
	__u32 now = now_seconds();

	if (!known || known->incarnation != pod->incarnation ||
	    now - known->seen > (key->protocol == IPPROTO_TCP ? TCP_SECONDS : OTHER_SECONDS))
		return NULL;
	if (known->seen != now)
		known->seen = now;
	return known;
}

INLINE void add_pod_flow(struct judgement *work, const struct flow *key, const struct isolation *pod, enum direction direction)
{
	work->record = (struct pod_flow){ now_seconds(), pod->incarnation, pod->epoch, direction };
	bpf_map_update_elem(&pod_flows, key, &work->record, BPF_ANY);
}

/* Makes `work->key` the two addresses alone, or with an id the datagram's. */
INLINE const struct flow *without_ports(struct judgement *work, const struct flow *flow, __u32 id)
{
	work->key.source = flow->source;
	work->key.destination = flow->destination;
	work->key.source_port = work->key.destination_port = 0;
	work->key.protocol = id;
	return &work->key;
}

/*
 * A piece that comes here shows no ports, and its first may be yet to come. It passes if that first was not denied, and
 * the pod may have a flow with the peer. Without a first piece that is permitted, it makes no datagram.
 */
INLINE bool piece_may_pass(struct judgement *work, const struct packet *packet, const struct isolation *pod, enum direction direction)
{
	const __u32 *denied = bpf_map_lookup_elem(&denied_pieces, without_ports(work, &work->flow, packet->fragment_id));
	bool is_open;

	if (denied && now_seconds() - *denied <= DENIED_PIECES_SECONDS)
		return false;
	return ports_of_peer(work, pod, direction, &is_open) || is_open || find_pod_flow(without_ports(work, &work->sent, 0), pod);
}

/* An established socket vouches for a connection that is older than the pod's isolation, or that the table has evicted. */
INLINE bool is_established(struct __sk_buff *skb, struct judgement *work)
{
	const struct pod *pod = bpf_map_lookup_elem(&pods, &work->sent.source);
	struct bpf_sock_tuple *tuple = (void *)&work->key;
	__u32 size = sizeof(tuple->ipv6);

	if (!pod)
		return false;
	if (is_ipv4(&work->sent.source)) {
		tuple->ipv4.saddr = work->sent.destination.word[3];
		tuple->ipv4.daddr = work->sent.source.word[3];
		tuple->ipv4.sport = work->sent.destination_port;
		tuple->ipv4.dport = work->sent.source_port;
		size = sizeof(tuple->ipv4);
	} else {
		reverse_into(&work->key, &work->sent);
	}
	struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, tuple, size, pod->netns, 0);

	if (!socket)
		return false;
	__u32 state = socket->state;

	barrier_var(state);
	bpf_sk_release(socket);
	return state == BPF_TCP_ESTABLISHED;
}

INLINE bool flow_may_pass(struct __sk_buff *skb, struct judgement *work, const struct packet *packet, const struct isolation *pod,
			  enum direction direction, bool from_node)
{
	/* A SYN or an echo request is new even where an earlier flow had the same ports or id. */
	bool opens = opens_tcp(packet) || is_echo(packet, false);
	struct pod_flow *known = opens ? NULL : find_pod_flow(&work->sent, pod);

	if (known && known->epoch == pod->epoch)
		return true;
	if (known && may_open(work, pod, known->opened_as)) {
		known->epoch = pod->epoch;
		return true;
	}
	if (!from_node && !may_open(work, pod, direction) &&
	    (known || opens || work->sent.protocol != IPPROTO_TCP || !is_established(skb, work)))
		return false;
	add_pod_flow(work, &work->sent, pod, direction);
	if (work->sent.protocol != IPPROTO_TCP)
		add_pod_flow(work, without_ports(work, &work->sent, 0), pod, direction);
	return true;
}

INLINE void count_denial(const struct isolation *pod, enum direction direction)
{
	struct denial_key key = { pod->incarnation, direction };
	__u64 *count = bpf_map_lookup_elem(&denials, &key), first = 1;

	if (count)
		__sync_fetch_and_add(count, 1);
	else
		bpf_map_update_elem(&denials, &key, &first, BPF_NOEXIST);
}

/*
 * Judges the flow in the judgement for one of its ends: the sender with EGRESS, and the receiver with INGRESS. For an
 * ICMP error, the flow is that of the packets which go the same way as the error.
 */
__noinline int end_permits(struct __sk_buff *skb, const struct packet *packet, int direction, int from_node)
{
	struct judgement *work = get_judgement();

	if (!packet || !work)
		return false;
	if (direction == EGRESS)
		work->sent = work->flow;
	else
		reverse_into(&work->sent, &work->flow);
	const struct isolation *pod = bpf_map_lookup_elem(&isolated, &work->sent.source);
	bool passes;

	if (!pod)
		return true;
	if (packet->fragment_offset)
		passes = from_node || piece_may_pass(work, packet, pod, direction);
	else if (is_icmp_error(packet))
		passes = from_node || find_pod_flow(&work->sent, pod);
	else
		passes = flow_may_pass(skb, work, packet, pod, direction, from_node);
	if (packet->more_fragments && !packet->fragment_offset) {
		work->record.seen = now_seconds();
		if (passes) {
			add_pod_flow(work, without_ports(work, &work->sent, 0), pod, direction);
			bpf_map_delete_elem(&denied_pieces, without_ports(work, &work->flow, packet->fragment_id));
		} else {
			bpf_map_update_elem(&denied_pieces, without_ports(work, &work->flow, packet->fragment_id), &work->record.seen, BPF_ANY);
		}
	}
	if (!passes)
		count_denial(pod, direction);
	return passes;
}

INLINE bool is_isolating(void)
{
	__u32 zero = 0;
	const __u32 *on = bpf_map_lookup_elem(&isolating, &zero);

	return on && *on;
}

/*
 * Gives the reason to drop a packet, if there is one. `to` has the real destination of a packet that is translated.
 * The node always reaches its own pods. Linux gives no incoming link to a packet that it has made itself.
 */
INLINE enum drop_reason isolate(struct __sk_buff *skb, const struct packet *packet, const struct flow *to)
{
	if (!is_isolating())
		return KEEP;
	struct judgement *work = get_judgement();
	bool from_node = packet->origin == FROM_HOST && !skb->ingress_ifindex;

	if (!work)
		return DROP_NETWORK_POLICY_INGRESS;
	work->flow = packet->flow;
	if (to) {
		work->flow.destination = to->destination;
		work->flow.destination_port = to->destination_port;
	} else if (is_icmp_error(packet)) {
		const struct packet *quoted = quote_of(skb, packet);

		if (quoted)
			reverse_into(&work->flow, &quoted->flow);
		/* A pod reports only on what was sent to itself. */
		if (packet->origin == FROM_POD)
			work->flow.source = packet->flow.source;
	}
	if (packet->origin == FROM_POD && !end_permits(skb, packet, EGRESS, false))
		return DROP_NETWORK_POLICY_EGRESS;
	return end_permits(skb, packet, INGRESS, from_node) ? KEEP : DROP_NETWORK_POLICY_INGRESS;
}
