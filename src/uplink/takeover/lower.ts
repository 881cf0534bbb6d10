/**
 * A VLAN uplink whose driver binds NICs takes its lower link along: the NIC or the bond below it. That link is parked and
 * given a tap just as an uplink is, under a position of its own, and the host keeps its other VLANs on that tap.
 */

/** No uplink has such a position. */
const FIRST_LOWER = 50;

export const lowerPosition = (position: number): number => FIRST_LOWER + position;
export const isLower = (position: number): boolean => position >= FIRST_LOWER;
/** Returns the position of the uplink that a link belongs to, which may be that link itself. */
export const uplinkPosition = (position: number): number => position % FIRST_LOWER;
