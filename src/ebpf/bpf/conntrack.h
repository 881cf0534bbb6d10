/* Flows that cross the node's edge. They are keyed as their outgoing packets are addressed. */
#pragma once

#include "packet.h"

#define TCP_SECONDS (5 * 24 * 3600)
#define OTHER_SECONDS 180

struct connection {
	/* In seconds since boot. */
	__u32 seen;
	/* Packets reach the pod under its own address: nothing in the kernel translates this flow. */
	bool direct;
	/* It was opened from outside, so the pod answers as itself. */
	bool inbound;
	__u16 unused;
};

MAP(connections, LRU_HASH, struct flow, struct connection, 131072, 0);

INLINE struct flow reversed(const struct flow *flow)
{
	return (struct flow){ flow->destination, flow->source, flow->destination_port, flow->source_port, flow->protocol };
}

INLINE __u32 now_seconds(void)
{
	return bpf_ktime_get_coarse_ns() / SECOND;
}

/* Finding a connection keeps it alive. */
INLINE struct connection *find_connection(const struct flow *outgoing)
{
	struct connection *connection = bpf_map_lookup_elem(&connections, outgoing);
	__u32 now = now_seconds();

	if (!connection || now - connection->seen > (outgoing->protocol == IPPROTO_TCP ? TCP_SECONDS : OTHER_SECONDS))
		return NULL;
	/* Writing only when the second changes keeps CPUs from fighting over the cache line. */
	if (connection->seen != now)
		connection->seen = now;
	return connection;
}

INLINE void add_connection(const struct flow *outgoing, bool direct, bool inbound)
{
	struct connection connection = { now_seconds(), direct, inbound };

	bpf_map_update_elem(&connections, outgoing, &connection, BPF_ANY);
}

INLINE bool opens_tcp(const struct packet *packet)
{
	return packet->flow.protocol == IPPROTO_TCP && (packet->tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
}

/* Notes a packet that leaves the node, so that its replies pass. Returns its connection, unless that is new. */
INLINE const struct connection *track_outgoing(const struct packet *packet)
{
	if (packet->fragment_offset || (is_icmp(packet) && !is_echo(packet, false) && !is_echo(packet, true)))
		return NULL;
	struct connection *connection = opens_tcp(packet) ? NULL : find_connection(&packet->flow);

	if (!connection)
		add_connection(&packet->flow, false, false);
	return connection;
}

INLINE bool tcp_is_connected(struct __sk_buff *skb, struct bpf_sock_tuple *tuple, __u32 size, __u64 netns)
{
	struct bpf_sock *socket = bpf_skc_lookup_tcp(skb, tuple, size, netns, 0);

	if (!socket)
		return false;
	__u32 state = socket->state;

	barrier_var(state);
	bpf_sk_release(socket);
	return state != BPF_TCP_LISTEN;
}

/* A connected socket vouches for a flow that is older than the table, or that the table has evicted. */
INLINE bool has_socket(struct __sk_buff *skb, const struct flow *outgoing)
{
	const struct pod *pod = bpf_map_lookup_elem(&pods, &outgoing->source);
	__u64 netns = pod ? pod->netns : (__u64)BPF_F_CURRENT_NETNS;
	struct bpf_sock_tuple tuple = {};
	__u32 size = sizeof(tuple.ipv6);
	struct bpf_sock *socket;

	if (is_ipv4(&outgoing->source)) {
		tuple.ipv4.saddr = outgoing->destination.word[3];
		tuple.ipv4.daddr = outgoing->source.word[3];
		tuple.ipv4.sport = outgoing->destination_port;
		tuple.ipv4.dport = outgoing->source_port;
		size = sizeof(tuple.ipv4);
	} else {
		__builtin_memcpy(tuple.ipv6.saddr, &outgoing->destination, sizeof(tuple.ipv6.saddr));
		__builtin_memcpy(tuple.ipv6.daddr, &outgoing->source, sizeof(tuple.ipv6.daddr));
		tuple.ipv6.sport = outgoing->destination_port;
		tuple.ipv6.dport = outgoing->source_port;
	}
	if (outgoing->protocol == IPPROTO_TCP)
		return tcp_is_connected(skb, &tuple, size, netns);
	socket = outgoing->protocol == IPPROTO_UDP ? bpf_sk_lookup_udp(skb, &tuple, size, netns, 0) : NULL;
	if (!socket)
		return false;
	/* Another field than for TCP: the verifier refuses one instruction that reads both kinds of socket. */
	__u32 connected = socket->dst_port;

	barrier_var(connected);
	bpf_sk_release(socket);
	return connected;
}
