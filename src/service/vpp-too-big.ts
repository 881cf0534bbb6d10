/**
 * The way of IPv6's "packet too big" through the loop. cnat does not know that type, so the fragment guard disguises a
 * copy as one that it knows. vpp/reassembly/too-big.h has the details.
 *
 *   a gate ─> nat-copied ══ the guard ══> nat-whole ─> cnat ─> nat-source ══ the guard ══> nat-source ─> table 0
 */
import type { Family } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Stage, when } from "../vpp/classifier/match.ts";
import { GUARD_MAC } from "../vpp/reassembly/kinds.ts";
import { GUARD_TABLE, type Return } from "../vpp/reassembly/resources.ts";
import { TABLE } from "./vpp-loop.ts";

export const TOO_BIG = 2;
/** This is the type of "parameter problem", and the guard's code. */
const DISGUISE = [4, 255];

/** Where a message goes on that has its type back. */
export const RESTORED: Return = { mac: GUARD_MAC, table: TABLE.AS_IS };

const messages = (family: Family, table: number, ...start: number[]): Stage[] =>
  when(table, family === 6 ? [[match.protocol(6, PROTOCOLS.icmpv6), match.payloadBytes6(0, ...start)]] : []);

/** This is for the gates. */
export const copyTooBig = (family: Family): Stage[] => messages(family, TABLE.COPY, TOO_BIG);

/** This is for the link SOURCE. */
export const restoreTooBig = (family: Family): Stage[] => messages(family, GUARD_TABLE, ...DISGUISE);
