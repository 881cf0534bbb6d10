import { IpProto, IpReassType, PuntType } from "../../vpp-api/generated/types.ts";
import { FAMILIES, type Family } from "../model/address.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { Vpp } from "../vpp/session.ts";
import { af } from "../vpp/wire.ts";

/** How VPP's own stack treats what is addressed to the node. */
export interface LocalStack {
  readonly family: Family;
  readonly maxFragments: number;
  readonly neighbourSeconds: number;
}

export const localStack = defineKind<LocalStack>("vpp-local-stack", ({ family }) => `IPv${family}`);

const ALL_PORTS = 0xffff;
const MAX_NEIGHBOURS = 50_000;

export function localStacks({ api }: Vpp): Handler {
  const reassembly = (family: Family): { is_ip6: boolean; type: number } => ({
    is_ip6: family === 6,
    type: IpReassType.IP_REASS_TYPE_FULL,
  });
  const read = async (family: Family): Promise<LocalStack> => ({
    family,
    maxFragments: (await api.ip_reassembly_get(reassembly(family))).max_reassembly_length,
    neighbourSeconds: (await api.ip_neighbor_config_get({ af: af(family) })).max_age,
  });
  const put = async ({ family, maxFragments, neighbourSeconds }: LocalStack): Promise<void> => {
    // These have no dump. They come first, so that the settings that can be read vouch for them.
    for (const protocol of [IpProto.IP_API_PROTO_TCP, IpProto.IP_API_PROTO_UDP]) {
      await api.set_punt({
        is_add: true,
        punt: { type: PuntType.PUNT_API_TYPE_L4, punt: { l4: { af: af(family), protocol, port: ALL_PORTS } } },
      });
    }
    await api.ip_neighbor_config({
      af: af(family),
      max_number: MAX_NEIGHBOURS,
      max_age: neighbourSeconds,
      recycle: true,
    });
    const limits = { timeout_ms: 2000, max_reassemblies: 1024, expire_walk_interval_ms: 500 };
    await api.ip_reassembly_set({ ...reassembly(family), ...limits, max_reassembly_length: maxFragments });
  };
  return handle(localStack, {
    list: () => Promise.all(FAMILIES.map(read)),
    create: put,
    update: put,
    remove: () => {},
    witness: ({ family }) => `vppctl show ip${family}-full-reassembly`,
  });
}
