/** Reads a pod's isolation as the dataplanes carry it out, and finds the rule that decides a flow. */

import { bitsOf, familyOf, lengthOf, networkOf } from "../model/address.ts";
import type { Direction, Permit, Restriction } from "../model/network-policy.ts";
import type { Ruling } from "../model/ruling.ts";
/** The first packet of a flow, as one of its ends sees it. `port` is always the destination's. */
export interface Opening {
  readonly peer: string;
  readonly protocol: number;
  readonly port: number;
}

/** A long list of peers is indexed once. */
const indexes = new WeakMap<readonly string[], { prefixes: ReadonlySet<string>; lengths: readonly number[] }>();

function indexOf(peers: readonly string[]): { prefixes: ReadonlySet<string>; lengths: readonly number[] } {
  const index = indexes.get(peers) ?? { prefixes: new Set(peers), lengths: [...new Set(peers.map(lengthOf))] };
  indexes.set(peers, index);
  return index;
}

function matcher({ peer, protocol, port }: Opening): (permit: Permit) => boolean {
  const networks: string[] = [];
  const around = (length: number): string => (networks[length] ??= networkOf(`${peer}/${length}`));
  return ({ peers, ports }) => {
    if (ports?.some((each) => each.protocol === protocol && each.first <= port && port <= each.last) === false)
      return false;
    const { prefixes, lengths } = indexOf(peers);
    return lengths.some((length) => length <= bitsOf(familyOf(peer)) && prefixes.has(around(length)));
  };
}

/** Gives `undefined` for a flow that no policy has a say in, and that is therefore allowed. */
export function rulingFor(
  restriction: Restriction | undefined,
  direction: Direction,
  opening: Opening,
): Ruling | undefined {
  if (!restriction) return undefined;
  const { admin = [], permits, baseline = [], policies, open, audited } = restriction;
  const matches = matcher(opening);
  const by = (tier: Ruling["tier"], permit: Permit | undefined): Ruling | undefined => {
    if (!permit || permit.action === "Pass") return undefined;
    const { action, policy, rule, name } = permit;
    return { direction, verdict: action === "Deny" ? "denied" : "allowed", tier, policy, rule, ...(name && { name }) };
  };
  const decided =
    by("Admin", admin.find(matches)) ??
    by("NetworkPolicy", permits.find(matches)) ??
    by("Baseline", baseline.find(matches));
  if (decided || open) return decided;
  return { direction, verdict: audited ? "audited" : "denied", tier: "NetworkPolicy", policy: policies.join(", ") };
}
