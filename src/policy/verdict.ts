/** Reads a pod's isolation as the dataplanes carry it out. */
import { within } from "../model/address.ts";
import type { Permit, Restriction } from "../model/network-policy.ts";

/** The first packet of a flow, as one of its ends sees it. `port` is always the destination's. */
export interface Opening {
  readonly peer: string;
  readonly protocol: number;
  readonly port: number;
}

/** Returns the first permit that lets the flow be opened. */
export const permitFor = ({ permits }: Restriction, { peer, protocol, port }: Opening): Permit | undefined =>
  permits.find(
    ({ peers, ports }) =>
      (ports?.some((each) => each.protocol === protocol && each.first <= port && port <= each.last) ?? true) &&
      within(peers)(peer),
  );
