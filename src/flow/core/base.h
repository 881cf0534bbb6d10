/* Addresses, tuples and the few macros that let one body of C compile for BPF and natively. */
#pragma once
#include <linux/types.h>
#include <stdbool.h>
#include <stddef.h>

#define INLINE static inline __attribute__((__always_inline__))
#ifdef __bpf__
/*
 * The verifier checks a global function once, and not once for each path through its callers. It takes each pointer
 * argument to be possibly NULL, and lets calls nest eight deep.
 */
#define STEP __attribute__((__noinline__))
#else
#define STEP static __attribute__((__noinline__, __unused__))
#endif
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define SECOND 1000000000ULL

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Only little-endian machines are supported."
#endif
/* Each of these converts both to and from the network's byte order. */
#define net16(value) __builtin_bswap16(value)
#define net32(value) __builtin_bswap32(value)

enum protocol { PROTOCOL_ICMP = 1, PROTOCOL_TCP = 6, PROTOCOL_UDP = 17, PROTOCOL_ICMPV6 = 58, PROTOCOL_SCTP = 132 };

#define DNS_PORT net16(53)

/* IPv4 addresses are held as ::ffff:a.b.c.d, so that one set of tables serves both families. */
struct address {
	__be32 word[4];
};

/* Both ports of an ICMP echo hold its id. They are zero in a protocol that has none. */
struct ends {
	struct address source, destination;
	__be16 source_port, destination_port;
};

struct tuple {
	struct ends ends;
	__u8 protocol;
	/* Two nodes may forward flows with the same ends to a third. This tells them apart, and is otherwise zero. */
	__u8 zone;
	__u16 unused;
};

/*
 * Returns `value`, which the caller knows to be below `limit`, a power of two, in a form that shows the verifier so.
 * Older kernels forget what a comparison proved once the value has been on the stack, and Linux 6.12 forgets the bounds
 * of a value once a sum that was made of it has been compared.
 */
INLINE __u64 below(__u64 value, __u64 limit)
{
#ifdef __bpf__
	asm volatile("" : "+r"(value));
	value &= limit - 1;
	asm volatile("" : "+r"(value));
#endif
	return value & (limit - 1);
}

INLINE bool is_ipv4(const struct address *address)
{
	return !(address->word[0] | address->word[1] | (address->word[2] ^ net32(0xffff)));
}

INLINE struct address from_ipv4(__be32 address)
{
	return (struct address){ { 0, 0, net32(0xffff), address } };
}

INLINE bool is_zero(const struct address *address)
{
	return !(address->word[0] | address->word[1] | address->word[2] | address->word[3]);
}

/* Returns zero for equal addresses. Without branches, the verifier has one path to follow. */
INLINE __u32 difference(const struct address *a, const struct address *b)
{
	return (a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
	       (a->word[3] ^ b->word[3]);
}

INLINE bool same_address(const struct address *a, const struct address *b)
{
	return !difference(a, b);
}

INLINE bool same_ends(const struct ends *a, const struct ends *b)
{
	return !(difference(&a->source, &b->source) | difference(&a->destination, &b->destination) |
		 (a->source_port ^ b->source_port) | (a->destination_port ^ b->destination_port));
}

INLINE void reverse_into(struct ends *to, const struct ends *from)
{
	to->source = from->destination;
	to->destination = from->source;
	to->source_port = from->destination_port;
	to->destination_port = from->source_port;
}

/* Whether an address names one host. */
INLINE bool is_unicast(const struct address *address)
{
	if (!is_ipv4(address))
		return (__u8)address->word[0] != 0xff && !is_zero(address);
	__u8 first = address->word[3];
	return first && first != 127 && first < 224;
}

INLINE bool is_link_local(const struct address *address)
{
	return is_ipv4(address) ? (__u16)address->word[3] == net16(0xa9fe)
				: (address->word[0] & 0xc0ff) == net16(0xfe80);
}

INLINE bool has_ports(__u8 protocol)
{
	return protocol == PROTOCOL_TCP || protocol == PROTOCOL_UDP || protocol == PROTOCOL_SCTP;
}

/* Spreads each bit of the value over the others. The factor is 2^64 divided by the golden ratio. */
INLINE __u64 stir(__u64 value)
{
	value *= 0x9e3779b97f4a7c15ULL;
	return value ^ value >> 32;
}

INLINE __u64 pair(__u32 high, __u32 low)
{
	return (__u64)high << 32 | low;
}

INLINE __u64 hash_address(const struct address *address, __u64 seed)
{
	return stir(
		stir(stir(seed ^ pair(address->word[0], address->word[1])) ^ pair(address->word[2], address->word[3])));
}

/* Maps a 32-bit hash evenly to the numbers below `count`. */
INLINE __u32 scale(__u32 hash, __u32 count)
{
	return (__u64)hash * count >> 32;
}

/* Turns a sum of 16-bit or 32-bit words into the Internet checksum (RFC 1071). */
INLINE __u16 fold(__u64 sum)
{
	/* A number plus itself with its halves swapped has the sum of the halves, carry and all, in its upper half. */
	__u32 word = (sum + (sum << 32 | sum >> 32)) >> 32;
	return ~(word + (word << 16 | word >> 16)) >> 16;
}

/*
 * A token bucket that is one number: the time at which it will be full again. Takes `cost` from it, unless it then
 * needs longer than `depth` to fill. All four are in nanoseconds.
 */
INLINE bool spend(__u64 *full_at, __u64 now, __u64 cost, __u64 depth)
{
	__u64 later = (*full_at > now ? *full_at : now) + cost;
	if (later > now + depth)
		return false;
	*full_at = later;
	return true;
}

/* Counts one more in a tally, which has the second in its upper half, unless that second has had `limit`. */
INLINE bool is_within_rate(__u64 *tally, __u32 now, __u32 limit)
{
	__u64 before = *tally >> 32 == now ? *tally : pair(now, 0);
	if ((__u32)before >= limit)
		return false;
	*tally = before + 1;
	return true;
}
