/** VPP's route tables that one feature fills and another leads into. */

/** This has the routes into WireGuard. Table 0 cannot, since WireGuard's own packets go to the peers' addresses too. */
export const ENCRYPTED = 7432;
