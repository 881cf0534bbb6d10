/*
 * SCTP's checksum is a CRC32c over the whole packet (RFC 9260, appendix A). A CRC is linear, so new ports change it by
 * their difference, times x to the power of the packet's length in bits. Bit 31 of a number stands for x^0.
 */
#pragma once
#include "base.h"

#define CRC32C_POLYNOMIAL 0x82f63b78U
#define SCTP_CHECKSUM_AT 8
#define SCTP_HEADER 12

STEP __u32 multiply_polynomials(__u32 a, __u32 b)
{
	__u32 product = 0;
	for (int i = 31; i >= 0; i--) {
		product ^= b & -(a >> i & 1);
		b = b >> 1 ^ (CRC32C_POLYNOMIAL & -(b & 1));
	}
	return product;
}

/* `difference` is the exclusive or of the old and the new ports, as they lie in memory. */
STEP __u32 sctp_checksum_change(__u32 difference, __u32 length)
{
	const __u32 one = 1U << 31;
	__u32 power = one >> 8;
	for (int bit = 0; bit < 16; bit++) {
		difference = multiply_polynomials(difference, one ^ ((one ^ power) & -(length >> bit & 1)));
		power = multiply_polynomials(power, power);
	}
	return difference;
}
