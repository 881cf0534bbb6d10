/**
 * The chains of IPv6 extension headers that a VPP node lets through. VPP misreads the others:
 *
 * - `af-packet-input` counts the first header twice and the last not at all. If their lengths differ, segmentation
 *   and checksum offload then work outside the packet, and VPP dies.
 * - The acl plugin reads only a packet's first buffer, and takes a frame's padding for further headers.
 *
 * RFC 8504, section 5.3, lets a node limit both the number and the size of these headers.
 */
import { PROTOCOLS } from "../../model/policy.ts";
import * as match from "./match.ts";
import { type Bits, FRAGMENT, type Stage, when } from "./match.ts";

const [HOP_BY_HOP, ROUTING, OPTIONS] = [0, 43, 60];
/** The headers that VPP steps over. The last three are those of mobility, HIP and Shim6. */
export const EXTENSIONS = [HOP_BY_HOP, ROUTING, OPTIONS, 135, 139, 140];
const TRANSPORTS = [PROTOCOLS.tcp, PROTOCOLS.udp, PROTOCOLS.icmpv6];
const MAX_HEADERS = 5;
/** A header's length field counts 8 bytes, less one. With this bit the header is above 1,024 bytes. */
const LONG = 0x80;

/** Every order of `count` headers that RFC 8200 allows, where only the last may be a fragment header. */
function orders(count: number): number[][] {
  let chains = [[HOP_BY_HOP], [ROUTING], [OPTIONS]];
  for (let position = 1; position < count; position++) {
    const choices = position === count - 1 ? [ROUTING, OPTIONS, FRAGMENT] : [ROUTING, OPTIONS];
    chains = chains.flatMap((chain) => choices.map((next) => [...chain, next]));
  }
  return chains;
}

/** Headers of these types and of 8 bytes each, and then `transport`. */
function shortChain([first = 0, ...rest]: readonly number[], transport: number): Bits[] {
  const headers = [...rest, transport].map((next, position) => match.payloadBytes6(position * 8, next, 0));
  return [match.protocol(6, first), ...headers];
}

const SHORT_CHAINS = Array.from({ length: MAX_HEADERS - 1 }, (_, extra) => orders(2 + extra))
  .flat()
  .flatMap((chain) => TRANSPORTS.map((transport) => shortChain(chain, transport)));

const WALKED = [...EXTENSIONS, FRAGMENT];
const UNSAFE = [
  ...WALKED.flatMap((first) => WALKED.map((second) => [match.protocol(6, first), match.firstPayloadByte(second)])),
  ...EXTENSIONS.map((type) => [match.protocol(6, type), match.payloadFlag6(1, LONG)]),
];

/**
 * Of the packets that match one of `scopes`, drops those whose chain is unsafe. A safe chain is one header of up to
 * 1,024 bytes, or up to five of 8 bytes each. Those packets pass or go on to later stages, so these should come last.
 */
export function screenHeaderChains(scopes: readonly Bits[][] = [[]]): Stage[] {
  const within = (alternatives: readonly Bits[][]): Bits[][] =>
    scopes.flatMap((scope) => alternatives.map((bits) => [...scope, ...bits]));
  // The first stage ends the search for nearly all packets.
  const plain = [PROTOCOLS.tcp, PROTOCOLS.udp].map((transport) => [match.protocol(6, transport)]);
  return [...when("pass", within([...plain, ...SHORT_CHAINS])), ...when("drop", within(UNSAFE))];
}
