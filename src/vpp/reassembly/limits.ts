/** How much VPP holds for datagrams that are still incomplete. */
import type { Family } from "../../model/address.ts";

/** Enough for 64 kB in pieces of the family's smallest MTU, 576 or 1,280 bytes. */
export const MAX_PIECES: Readonly<Record<Family, number>> = { 4: 128, 6: 64 };

/** For each family and thread. Only a datagram that has lost a piece stays long, so few are needed. */
export const MAX_DATAGRAMS = 64;
export const TIMEOUT_MS = 500;

/** Every held piece takes a buffer. These are set aside, so that incomplete datagrams cannot starve forwarding. */
export const REASSEMBLY_BUFFERS = MAX_DATAGRAMS * (MAX_PIECES[4] + MAX_PIECES[6]);
