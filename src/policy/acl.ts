/** The acl plugin's lists. The config's policy and the pods' NetworkPolicies both use them. */
import { AclAction, type AclRule } from "../../vpp-api/generated/types.ts";
import type { Init } from "../../vpp-api/index.ts";
import { defaultPrefix, type Family } from "../model/address.ts";
import { type PortRange, PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { OPERATIONS } from "../vpp/api.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { fromPrefix, NONE, toPrefix } from "../vpp/wire.ts";

/** For ICMP, `sourcePorts` are types. */
export interface Entry {
  readonly action: number;
  readonly from: string;
  readonly to: string;
  readonly protocol: number;
  readonly sourcePorts: PortRange;
  readonly ports: PortRange;
  readonly flags: readonly [mask: number, value: number];
}

export const vppAcl = defineKind<{ name: string; entries: readonly Entry[] }>("vpp-acl", ({ name }) => name);

export const {
  ACL_ACTION_API_DENY: DENY,
  ACL_ACTION_API_PERMIT: PERMIT,
  ACL_ACTION_API_PERMIT_REFLECT: TRACK,
} = AclAction;
export const ALL: PortRange = [0, 65535];
/** A dump always carries every entry, and VPP forwards nothing meanwhile. Past this many, only a full pass reads all. */
const MAX_WATCHED_ENTRIES = 4000;

export function entry(family: Family, action: number, given: Partial<Entry> = {}): Entry {
  const any = defaultPrefix(family);
  return { action, from: any, to: any, protocol: 0, sourcePorts: ALL, ports: ALL, flags: [0, 0], ...given };
}

/** The plugin cannot relate an ICMP error to its flow, and path MTU discovery needs them. */
export function icmpErrors(family: Family): Entry[] {
  const protocol = family === 4 ? PROTOCOLS.icmp : PROTOCOLS.icmpv6;
  const types = (...sourcePorts: PortRange): Entry => entry(family, PERMIT, { protocol, sourcePorts });
  return family === 4 ? [types(3, 3), types(11, 12)] : [types(1, 4)];
}

function toWire({ action, from, to, protocol, sourcePorts, ports, flags }: Entry): Init<AclRule> {
  return {
    is_permit: action,
    src_prefix: toPrefix(from),
    dst_prefix: toPrefix(to),
    proto: protocol,
    srcport_or_icmptype_first: sourcePorts[0],
    srcport_or_icmptype_last: sourcePorts[1],
    dstport_or_icmpcode_first: ports[0],
    dstport_or_icmpcode_last: ports[1],
    tcp_flags_mask: flags[0],
    tcp_flags_value: flags[1],
  };
}

function fromWire(rule: AclRule): Entry {
  return {
    action: rule.is_permit,
    from: fromPrefix(rule.src_prefix),
    to: fromPrefix(rule.dst_prefix),
    protocol: rule.proto,
    sourcePorts: [rule.srcport_or_icmptype_first, rule.srcport_or_icmptype_last],
    ports: [rule.dstport_or_icmpcode_first, rule.dstport_or_icmpcode_last],
    flags: [rule.tcp_flags_mask, rule.tcp_flags_value],
  };
}

/** Knows each of our lists by its name. */
export class AclLists {
  readonly #vpp: Vpp;
  readonly #known = new Map<string, { index: number; size: number }>();

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  indexOf(name: string): number {
    return this.#known.get(name)?.index ?? NONE;
  }

  handler(): Handler {
    const [vpp, known] = [this.#vpp, this.#known];
    const { api } = vpp;
    // Replacing a list is one step for the packets.
    const put = async ({ name, entries }: Parameters<typeof vppAcl>[0]): Promise<void> => {
      const request = { acl_index: this.indexOf(name), tag: name, r: entries.map(toWire) };
      known.set(name, { index: (await api.acl_add_replace(request)).acl_index, size: entries.length });
    };
    return handle(vppAcl, {
      async list() {
        const ours = (await api.acl_dump({ acl_index: NONE }).toArray()).filter(({ tag }) => tag.startsWith(TAG));
        known.clear();
        for (const { tag, acl_index, r } of ours) known.set(tag, { index: acl_index, size: r.length });
        return ours.map(({ tag, r }) => ({ name: tag, entries: r.map(fromWire) }));
      },
      async fingerprint() {
        const entries = [...known.values()].reduce((sum, { size }) => sum + size, 0);
        return entries > MAX_WATCHED_ENTRIES ? "many" : vpp.digest(OPERATIONS.acl_dump, { acl_index: NONE });
      },
      create: put,
      update: put,
      remove: async ({ name }) => {
        await api.acl_del({ acl_index: this.indexOf(name) });
        known.delete(name);
      },
      showCommand: () => "vppctl show acl-plugin acl",
      // VPP forwards between two lists only if it gets them one at a time.
      serial: true,
    });
  }
}
