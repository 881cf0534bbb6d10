/* The flows that the node translates, and how a packet is known to belong to one. */
#pragma once

#include "forward.h"

/* A connection that has been closed gives up its source port after this long. */
#define CLOSED_SECONDS 10
/* One that only one end has closed may be silent for as long as kube-proxy allows. */
#define HALF_CLOSED_SECONDS 3600

/* Each direction of a flow has one, keyed as its packets arrive. */
struct translation {
	struct flow to;
	/* The node that it is forwarded through, or zero. */
	struct address via;
	/* The list that the backend was last known to be in. */
	__u32 list_high, list_low;
	__u32 seen;
	/* The uplink to leave by, if it leaves by one. */
	__u32 link;
	bool is_reply, to_host;
	/* Both ends have sent a FIN, or one an RST. */
	bool closed;
	/* This has a bit for each direction in which a FIN has passed. */
	__u8 half_closed;
};

struct piece_key {
	struct address source, destination;
	__u32 id, protocol;
};

/* What the first piece of a translated datagram leaves for the others. */
struct pieces {
	__be16 source_port, destination_port;
	__u32 seen, first_end, in_order;
};

MAP(translations, LRU_HASH, struct flow, struct translation, 131072, 0);
MAP(translated_pieces, LRU_HASH, struct piece_key, struct pieces, 8192, 0);

INLINE bool is_live(const struct translation *translation)
{
	__u32 idle = now_seconds() - translation->seen;

	if (translation->to.protocol != IPPROTO_TCP)
		return idle <= OTHER_SECONDS;
	return idle <= (translation->closed ? OTHER_SECONDS : translation->half_closed ? HALF_CLOSED_SECONDS : TCP_SECONDS);
}

INLINE bool is_forwarded(const struct translation *translation)
{
	return translation->via.word[0] | translation->via.word[2];
}

INLINE struct translation *find_translation(const struct flow *flow)
{
	struct translation *translation = bpf_map_lookup_elem(&translations, flow);

	return translation && is_live(translation) ? translation : NULL;
}

INLINE bool has_ended(const struct translation *translation)
{
	return translation->closed && now_seconds() - translation->seen > CLOSED_SECONDS;
}

/* Returns the flow through a service whose answers arrive with this key, unless that flow has ended. */
INLINE const struct translation *holder_of(const struct flow *answers)
{
	const struct translation *holder = find_translation(answers);

	return holder && holder->is_reply && !has_ended(holder) ? holder : NULL;
}

INLINE struct frontend *frontend_of(const struct flow *flow)
{
	struct endpoint key = { flow->destination, flow->destination_port, flow->protocol };

	return bpf_map_lookup_elem(&frontends, &key);
}

/* A frontend may have a second entry, with other backends for the node's own pods. */
INLINE struct frontend *frontend_for(const struct packet *packet)
{
	const struct flow *flow = &packet->flow;
	struct endpoint key = { flow->destination, flow->destination_port, flow->protocol, true };
	struct frontend *for_pods = packet->origin == FROM_POD ? bpf_map_lookup_elem(&frontends, &key) : NULL;

	key.is_host = false;
	return for_pods ? for_pods : bpf_map_lookup_elem(&frontends, &key);
}

INLINE struct piece_key piece_key_of(const struct packet *packet)
{
	return (struct piece_key){ packet->flow.source, packet->flow.destination, packet->fragment_id, packet->fragment_protocol };
}

/* Sets `flow` to that of the packets that go the same way as this ICMP error. Gives where the quote's ports are. */
OWN_FRAME int flow_of_error(struct __sk_buff *skb, const struct packet *error, struct flow *flow)
{
	const struct packet *quoted = quote_of(skb, error);

	if (!quoted)
		return -1;
	*flow = reversed(&quoted->flow);
	return quoted->transport_at;
}

/* `may_open` is false for a packet to a pod, and on the hooks that see only what the kernel has routed elsewhere. */
__noinline int is_translated(struct __sk_buff *skb, const struct packet *packet, int may_open)
{
	union {
		struct flow flow;
		struct piece_key piece;
	} key = {};

	if (!packet)
		return false;
	if (packet->fragment_offset) {
		key.piece = piece_key_of(packet);
		const struct pieces *pieces = bpf_map_lookup_elem(&translated_pieces, &key.piece);

		return pieces && now_seconds() - pieces->seen <= CLOSED_SECONDS;
	}
	if (is_icmp_error(packet))
		return flow_of_error(skb, packet, &key.flow) > 0 && find_translation(&key.flow);
	if (packet->flow.protocol != IPPROTO_TCP && packet->flow.protocol != IPPROTO_UDP)
		return false;
	/* Linux 6.1 takes no map key from a global function's argument. */
	key.flow = packet->flow;
	if (find_translation(&key.flow) || (may_open && frontend_of(&packet->flow)))
		return true;
	if (packet->origin == FROM_HOST || (packet->flow.protocol == IPPROTO_TCP && !opens_tcp(packet)))
		return false;
	key.flow = reversed(&packet->flow);
	/* A pod goes straight to a backend from the port of its flow through a service. One of the two needs another port. */
	if (packet->origin == FROM_POD && holder_of(&key.flow))
		return true;
	/* A client that has used this port for the service must now hear from the backend as it is. */
	if (opens_tcp(packet))
		bpf_map_delete_elem(&translations, &key.flow);
	return false;
}

INLINE void call_service(struct __sk_buff *skb, const struct packet *packet, enum arrival arrival)
{
	skb->cb[CB_ORIGIN] = packet->origin;
	skb->cb[CB_ARRIVAL] = arrival;
	bpf_tail_call(skb, &tail_calls, TAIL_SERVICE);
}

/* Does not return for a packet that is to be translated. */
INLINE void maybe_nat(struct __sk_buff *skb, const struct packet *packet, const struct settings *config, bool may_open)
{
	if (config->translates && is_translated(skb, packet, may_open))
		call_service(skb, packet, AS_SENT);
}
