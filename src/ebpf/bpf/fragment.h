/*
 * Fragments that arrive from outside the node. Those that follow their first piece are left to pieces.h. If another
 * comes first, all are held, and the whole is judged.
 */
#pragma once
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "pieces.h"

/* With its headers, the most that bpf_skb_change_tail builds. */
#define MAX_REASSEMBLED 16024
#define SIZE_LIMIT 16384
#define BLOCK_WORDS 32
#define CLOCK_MONOTONIC 1
/* No piece is taken this close to the timer, which would free the buffer under it. */
#define EXPIRY_MARGIN (SECOND / 10)

struct datagram {
	struct bpf_timer timer;
	__u64 expires;
	/* Why the pieces still to come are dropped, once it cannot be completed. */
	enum drop_reason failed;
	__u32 is_outside;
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

#define MAX_DATAGRAMS 256

/* The agent sets the sizes of these two. */
MAP(datagrams, HASH, struct piece_key, struct datagram, MAX_DATAGRAMS, 0);
MAP(reassemblies, HASH, struct piece_key, struct reassembly, MAX_DATAGRAMS, 0);

/* Other nodes and their pods have a share of those, which the outside cannot take, and the other way round. */
#define SHARE_OF_DATAGRAMS (MAX_DATAGRAMS * 3 / 4)
MAP(held_datagrams, ARRAY, __u32, __s64, 2, 0);

/* Zeros to create a buffer from. A structure with a lock cannot be handed to the helper that does it. */
struct blank {
	__u8 bytes[sizeof(struct reassembly)];
};
MAP(blank, ARRAY, __u32, struct blank, 1, 0);

INLINE void forget_datagram(const struct piece_key *key, bool is_outside)
{
	__s64 *held = element(&held_datagrams, is_outside);
	bpf_map_delete_elem(&reassemblies, key);
	if (!bpf_map_delete_elem(&datagrams, key) && held)
		__sync_fetch_and_add(held, -1);
}

static int expire(void *map, struct piece_key *key, struct datagram *datagram)
{
	struct piece_key copy = *key;
	struct tuple tuple = { { copy.source, copy.destination }, copy.protocol };
	if (!datagram->failed)
		count_drop(&tuple, origin_in(copy.way), 0, 0, DROP_FRAGMENT_TIMEOUT, NULL);
	forget_datagram(&copy, datagram->is_outside);
	return 0;
}

INLINE struct datagram *add_datagram(const struct piece_key *key, bool is_outside, __u64 lifetime)
{
	struct datagram fresh = { .expires = bpf_ktime_get_ns() + lifetime, .is_outside = is_outside };
	__s64 *held = element(&held_datagrams, is_outside);
	if (!held || *held >= SHARE_OF_DATAGRAMS)
		return NULL;
	bool created = !bpf_map_update_elem(&datagrams, key, &fresh, BPF_NOEXIST);
	struct datagram *datagram = bpf_map_lookup_elem(&datagrams, key);
	if (!datagram || !created)
		return datagram;
	__sync_fetch_and_add(held, 1);
	if (!bpf_timer_init(&datagram->timer, &datagrams, CLOCK_MONOTONIC) &&
	    !bpf_timer_set_callback(&datagram->timer, expire) && !bpf_timer_start(&datagram->timer, lifetime, 0))
		return datagram;
	forget_datagram(key, is_outside);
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
		__be16 length = net16(data_at + total - ETH_HLEN - sizeof(struct ipv6hdr));

		return bpf_skb_store_bytes(skb, piece->fragment_named_at, &piece->fragment_protocol, 1, 0) ||
		       bpf_skb_store_bytes(skb, ETH_HLEN + 4, &length, sizeof(length), 0);
	}
	if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return -1;
	/*
	 * Without DF, so that the kernel may cut it up again. Without options, since this piece need not have them all.
	 */
	ip.ihl = 5;
	ip.tot_len = net16(sizeof(ip) + total);
	ip.frag_off = ip.check = 0;
	ip.check = header_checksum(&ip);
	return bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

INLINE int deliver_whole(struct __sk_buff *skb, struct work *work, __u32 largest, __u32 mtu)
{
	struct packet *packet = &work->packet;
	bool may_fragment = packet->may_fragment;
	enum drop_reason reason = read_packet(skb, ETH_HLEN, packet->version, work);
	if (reason || packet->is_fragment)
		return drop(skb, work, reason ? reason : DROP_MALFORMED);
	/*
	 * IPv4 goes to the kernel, as with options, to be cut up again. No router may do that to IPv6, so the pod gets
	 * it whole.
	 */
	packet->has_options = packet->version == 4;
	/* The path is judged by the pieces, as it would have been had they come in order. */
	if (!decide(work) && work->verdict.exit == EXIT_POD && packet->ttl > 1 && !may_fragment && largest > mtu)
		return refuse(skb, work, DROP_TOO_BIG, mtu);
	return forward(skb, work, true);
}

/* Returns GO_ON once the frame is the whole datagram. `largest` is then the size of its largest piece. */
INLINE int hold(struct __sk_buff *skb, struct work *work, const struct piece_key *key, struct datagram *datagram,
		__u32 *largest)
{
	const struct packet *packet = &work->packet;
	__u64 offset = packet->fragment_offset, size = piece_size(packet);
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
		return drop(skb, work, reason);
	if (reason || !buffer)
		goto fail;
	reason = DROP_TRUNCATED;
	if (bpf_skb_load_bytes(skb, packet->fragment_data_at, buffer->data + below(offset, SIZE_LIMIT),
			       below(size - 1, SIZE_LIMIT) + 1))
		goto fail;
	/* Held, not lost, so not counted. TCX would take TC_ACT_STOLEN to mean that the piece goes on. */
	if (!completes(buffer, size))
		return TC_ACT_SHOT;

	*largest = buffer->largest;
	bool built = !datagram->failed && !rebuild(skb, packet, buffer->data, below(buffer->total - 1, SIZE_LIMIT) + 1);

	/*
	 * A duplicate that is claiming on another CPU at this instant could reach the buffer's next user, and cost it
	 * its datagram.
	 */
	forget_datagram(key, datagram->is_outside);
	return built ? GO_ON : drop(skb, work, DROP_FRAGMENT_TOO_LARGE);

fail:
	/* The buffer stays until the timer: another CPU may be copying into it. */
	datagram->failed = reason;
	return drop(skb, work, reason);
}

/* A router may have cut this up anywhere, and new ports need its length. See `sctp_length`. */
INLINE bool is_needed_whole(const struct work *work)
{
	return work->packet.tuple.protocol == PROTOCOL_SCTP && work->packet.version == 4 &&
	       work->arrival.origin == FROM_UPLINK;
}

enum { NOT_HELD = -4, HAS_VERDICT = -5 };

/* Returns one of the two above, or else as `hold` does. The size of the largest piece is then in `skb->cb[CB_MTU]`. */
OWN_FRAME int sort_piece(struct __sk_buff *skb, struct work *work, __u64 lifetime)
{
	struct piece_key key = piece_key_of(work);
	struct datagram *datagram = bpf_map_lookup_elem(&datagrams, &key);
	if (!datagram) {
		if (!work->packet.fragment_offset && !is_needed_whole(work))
			return NOT_HELD;
		if (work->packet.fragment_offset && follow_first_piece(work))
			return HAS_VERDICT;
		enum drop_reason reason = check_source(work, false);
		if (reason)
			return drop(skb, work, reason);
		__u32 owner = owner_of(&work->arrival, &key.source);
		if (!(datagram = add_datagram(&key, owner == OWNER_OUTSIDE, lifetime))) {
			count_shortage(owner, SHORT_OF_FRAGMENTS);
			return drop(skb, work, DROP_FRAGMENT_TABLE_FULL);
		}
	}
	if (datagram->failed || bpf_ktime_get_ns() + EXPIRY_MARGIN > datagram->expires)
		return drop(skb, work, datagram->failed ? datagram->failed : DROP_FRAGMENT_TIMEOUT);
	__u32 largest = 0;
	int result = hold(skb, work, &key, datagram, &largest);
	skb->cb[CB_MTU] = largest;
	return result;
}

INLINE int handle_fragment(struct __sk_buff *skb, struct work *work)
{
	const struct settings *config = get_settings();
	const struct packet *packet = &work->packet;
	__u32 size = piece_size(packet);
	if (!config || !size || packet->fragment_offset + size > 65535 || (packet->more_fragments && size % 8))
		return drop(skb, work, DROP_MALFORMED);
	int result = sort_piece(skb, work, config->fragment_seconds * SECOND);
	if (result == GO_ON)
		return deliver_whole(skb, work, skb->cb[CB_MTU], config->pod_mtu);
	if (result == HAS_VERDICT)
		return forward(skb, work, false);
	return result == NOT_HELD ? handle(skb, work) : result;
}
