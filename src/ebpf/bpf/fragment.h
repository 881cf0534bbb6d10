/*
 * Fragments that arrive from outside the node. Only the first shows the ports.
 *
 * The piece that creates a datagram's entry settles how all are treated, so CPUs cannot disagree. If that is the
 * first piece, the others follow its verdict. If not, all are held, and the whole is judged.
 */
#pragma once

#include "translation.h"

/* With its headers, the most that bpf_skb_change_tail builds. */
#define MAX_REASSEMBLED 16024
#define SIZE_LIMIT 16384
#define BLOCK_WORDS 32
#define CLOCK_MONOTONIC 1
/* No piece is taken this close to the timer, which would free the buffer under it. */
#define EXPIRY_MARGIN (SECOND / 10)

struct datagram_key {
	struct address source, destination;
	__u32 id;
	__u16 protocol, origin;
};

struct datagram {
	struct bpf_timer timer;
	__u64 expires;
	bool held;
	enum verdict verdict;
	/* Why the pieces still to come are dropped, once it cannot be completed. */
	enum drop_reason failed;
	/* Where the first piece ends, and how far pieces have followed it without a gap. */
	__u32 first_end, in_order;
};

struct reassembly {
	struct bpf_spin_lock lock;
	/* `total` is known from the last piece on. */
	__u32 total, reach, copied, largest;
	/* A bit for each 8 bytes that some piece has claimed. */
	__u64 blocks[BLOCK_WORDS];
	/* The spare part only lets the verifier see that any piece fits. */
	__u8 data[2 * SIZE_LIMIT];
};

/* The agent sets the sizes of these two. */
MAP(datagrams, HASH, struct datagram_key, struct datagram, 8192, 0);
MAP(reassemblies, HASH, struct datagram_key, struct reassembly, 256, 0);

/* Zeros to create a buffer from. A structure with a lock cannot be handed to the helper that does it. */
struct blank {
	__u8 bytes[sizeof(struct reassembly)];
};
MAP(blank, ARRAY, __u32, struct blank, 1, 0);

static int expire(void *map, struct datagram_key *key, struct datagram *datagram)
{
	struct datagram_key copy = *key;
	struct flow flow = { copy.source, copy.destination, .protocol = copy.protocol };

	if (datagram->held && !datagram->failed)
		count_drop(&flow, copy.origin, 0, 0, DROP_FRAGMENT_TIMEOUT);
	bpf_map_delete_elem(&reassemblies, &copy);
	bpf_map_delete_elem(&datagrams, &copy);
	return 0;
}

INLINE struct datagram *find_or_add(const struct datagram_key *key, const struct datagram *fresh, __u64 lifetime)
{
	struct datagram *datagram = bpf_map_lookup_elem(&datagrams, key);

	if (datagram)
		return datagram;
	bool created = !bpf_map_update_elem(&datagrams, key, fresh, BPF_NOEXIST);

	datagram = bpf_map_lookup_elem(&datagrams, key);
	if (!datagram || !created)
		return datagram;
	if (!bpf_timer_init(&datagram->timer, &datagrams, CLOCK_MONOTONIC) &&
	    !bpf_timer_set_callback(&datagram->timer, expire) && !bpf_timer_start(&datagram->timer, lifetime, 0))
		return datagram;
	bpf_map_delete_elem(&datagrams, key);
	return NULL;
}

/* The bits of word `word` that lie below bit `bit` of the whole map. Branch-free, for the verifier's sake. */
INLINE __u64 bits_below(__s64 bit, int word)
{
	__s64 count = bit - word * 64;
	__s64 none = count >> 63, all = (63 - count) >> 63;

	barrier_var(none);
	barrier_var(all);
	return (((1ULL << (count & 63)) - 1) | all) & ~none;
}

/* As in Linux, a piece that brings nothing new is ignored, and one that overlaps in part ends the datagram. */
INLINE enum drop_reason claim(struct reassembly *buffer, const struct packet *packet, __u32 end)
{
	__u64 taken = 0, fresh = 0;
	enum drop_reason reason = KEEP;

	bpf_spin_lock(&buffer->lock);
	for (int word = 0; word < BLOCK_WORDS; word++) {
		__u64 bits = bits_below((end + 7) / 8, word) & ~bits_below(packet->fragment_offset / 8, word);

		taken |= buffer->blocks[word] & bits;
		fresh |= ~buffer->blocks[word] & bits;
		buffer->blocks[word] |= bits;
	}
	if (!fresh)
		reason = DROP_FRAGMENT_DUPLICATE;
	else if (taken || (buffer->total && end > buffer->total) ||
		 (!packet->more_fragments && (buffer->total || end < buffer->reach)))
		reason = DROP_FRAGMENT_OVERLAP;
	else if (!packet->more_fragments)
		buffer->total = end;
	if (end > buffer->reach)
		buffer->reach = end;
	if (packet->length > buffer->largest)
		buffer->largest = packet->length;
	bpf_spin_unlock(&buffer->lock);
	return reason;
}

/* Exactly one piece is told that it completed the datagram: the last to finish copying. */
INLINE bool completes(struct reassembly *buffer, __u32 size)
{
	bpf_spin_lock(&buffer->lock);
	buffer->copied += size;
	bool complete = buffer->copied == buffer->total;

	bpf_spin_unlock(&buffer->lock);
	return complete;
}

/* Turns the piece in `skb` into the whole datagram. */
INLINE int rebuild(struct __sk_buff *skb, const struct packet *piece, const __u8 *data, __u64 total)
{
	__u32 data_at = piece->version == 4 ? ETH_HLEN + sizeof(struct iphdr) : piece->fragment_data_at - 8;
	struct iphdr ip __attribute__((aligned(4)));

	if (bpf_skb_change_tail(skb, data_at + total, 0) || bpf_skb_store_bytes(skb, data_at, data, total, 0))
		return -1;
	if (piece->version == 6) {
		__be16 length = bpf_htons(data_at + total - ETH_HLEN - sizeof(struct ipv6hdr));

		return bpf_skb_store_bytes(skb, piece->fragment_named_at, &piece->fragment_protocol, 1, 0) ||
		       bpf_skb_store_bytes(skb, ETH_HLEN + 4, &length, sizeof(length), 0);
	}
	if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return -1;
	/* Without DF, so that the kernel may cut it up again. Without options, since this piece need not have them all. */
	ip.ihl = 5;
	ip.tot_len = bpf_htons(sizeof(ip) + total);
	ip.frag_off = ip.check = 0;
	ip.check = header_checksum(&ip);
	return bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

INLINE int deliver_whole(struct __sk_buff *skb, struct packet *packet, __u32 largest, const struct settings *config)
{
	__u32 mtu = config->pod_mtu;
	bool may_fragment = packet->may_fragment;
	enum drop_reason reason = parse(skb, packet->origin, packet);

	if (reason || packet->is_fragment)
		return drop(skb, packet, reason ?: DROP_MALFORMED);
	if (config->translates && is_translated(skb, packet, true))
		call_service(skb, packet, REASSEMBLED);
	const struct pod *pod = pod_for(skb, packet);
	enum verdict verdict = judge_arrival(skb, packet, false);

	/* The path is judged by the pieces, as it would have been had they come in order. */
	if (verdict == ALLOW && pod && packet->ttl > 1 && !may_fragment && largest > mtu)
		return refuse(skb, packet, DROP_TOO_BIG, mtu);
	/* The kernel fragments IPv4 again. A router may not do that to IPv6, so the pod gets it whole. */
	packet->has_options = false;
	return carry_out(skb, packet, verdict, packet->version == 6 ? pod : NULL, ~0U);
}

INLINE int hold(struct __sk_buff *skb, struct packet *packet, const struct datagram_key *key, struct datagram *datagram, const struct settings *config)
{
	__u64 offset = packet->fragment_offset, size = ETH_HLEN + packet->length - packet->fragment_data_at;
	struct reassembly *buffer = bpf_map_lookup_elem(&reassemblies, key);
	enum drop_reason reason = DROP_FRAGMENT_TOO_LARGE;
	__u32 zero = 0;

	if (offset + size > MAX_REASSEMBLED)
		goto fail;
	if (!buffer) {
		const struct blank *zeros = bpf_map_lookup_elem(&blank, &zero);

		if (zeros)
			bpf_map_update_elem(&reassemblies, key, zeros, BPF_NOEXIST);
		buffer = bpf_map_lookup_elem(&reassemblies, key);
	}
	reason = buffer ? claim(buffer, packet, offset + size) : DROP_FRAGMENT_TABLE_FULL;
	if (reason == DROP_FRAGMENT_DUPLICATE)
		return drop(skb, packet, reason);
	if (reason || !buffer)
		goto fail;
	reason = DROP_TRUNCATED;
	if (bpf_skb_load_bytes(skb, packet->fragment_data_at, buffer->data + below(offset, SIZE_LIMIT), below(size - 1, SIZE_LIMIT) + 1))
		goto fail;
	/* Held, not lost, so not counted. TCX would take TC_ACT_STOLEN to mean that the piece goes on. */
	if (!completes(buffer, size))
		return TC_ACT_SHOT;

	__u32 largest = buffer->largest;
	bool built = !datagram->failed && !rebuild(skb, packet, buffer->data, below(buffer->total - 1, SIZE_LIMIT) + 1);

	/* A duplicate that is claiming on another CPU at this instant could reach the buffer's next user, and cost it its datagram. */
	bpf_map_delete_elem(&reassemblies, key);
	bpf_map_delete_elem(&datagrams, key);
	return built ? deliver_whole(skb, packet, largest, config) : drop(skb, packet, DROP_FRAGMENT_TOO_LARGE);
fail:
	/* The buffer stays until the timer: another CPU may be copying into it. */
	datagram->failed = reason;
	return drop(skb, packet, reason);
}

INLINE int handle_fragment(struct __sk_buff *skb, struct packet *packet, const struct settings *config)
{
	const struct pod *pod = pod_for(skb, packet);
	__u32 size = ETH_HLEN + packet->length - packet->fragment_data_at, end = packet->fragment_offset + size;
	bool first = !packet->fragment_offset;
	__u64 now = bpf_ktime_get_ns(), lifetime = config->fragment_seconds * SECOND;
	struct datagram_key key = { packet->flow.source, packet->flow.destination, packet->fragment_id,
				    packet->fragment_protocol, packet->origin };

	if (!size || end > 65535 || (packet->more_fragments && size % 8))
		return drop(skb, packet, DROP_MALFORMED);
	const struct datagram *known = bpf_map_lookup_elem(&datagrams, &key);

	/* Pieces that are held are translated as a whole. */
	if (!known || !known->held)
		maybe_nat(skb, packet, config, true);
	enum verdict verdict = first ? judge_arrival(skb, packet, pod != NULL) : ALLOW;
	struct datagram fresh = { .expires = now + lifetime, .held = !first, .verdict = verdict, .first_end = end, .in_order = end };
	struct datagram *datagram = find_or_add(&key, &fresh, lifetime);

	if (!datagram)
		return drop(skb, packet, DROP_FRAGMENT_TABLE_FULL);
	if (datagram->held) {
		if (datagram->failed || now + EXPIRY_MARGIN > datagram->expires)
			return drop(skb, packet, datagram->failed ?: DROP_FRAGMENT_TIMEOUT);
		return hold(skb, packet, &key, datagram, config);
	}
	/* Every first piece is judged for itself: it may be a new datagram that reuses the id. */
	if (first) {
		datagram->verdict = verdict;
		datagram->first_end = datagram->in_order = end;
		return carry_out(skb, packet, verdict, pod, config->pod_mtu);
	}
	/* It could rewrite the header that was judged (RFC 1858). */
	if (packet->fragment_offset < datagram->first_end)
		return drop(skb, packet, DROP_FRAGMENT_OVERLAP);
	verdict = datagram->verdict;
	if (packet->fragment_offset == datagram->in_order) {
		datagram->in_order = end;
		if (!packet->more_fragments)
			bpf_map_delete_elem(&datagrams, &key);
	}
	return carry_out(skb, packet, verdict, pod, config->pod_mtu);
}
