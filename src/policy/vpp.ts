/**
 * Policy on a VPP node, with the acl plugin. It is enforced as packets leave VPP for the host or a pod. The plugin
 * keeps its sessions by interface, and only there do a flow's two directions always use the same one.
 */
import { isDeepStrictEqual } from "node:util";
import { AclAction, type AclRule } from "../../vpp-api/generated/types.ts";
import type { Init } from "../../vpp-api/index.ts";
import { defaultPrefix, FAMILIES, type Family, familyOf } from "../model/address.ts";
import { type CompiledPolicy, type FlatRule, type PortRange, PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle, type Kind, type Resource } from "../reconcile/kind.ts";
import { OPERATIONS } from "../vpp/api.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { fromPrefix, NONE, toPrefix } from "../vpp/wire.ts";

/** For ICMP, `sourcePorts` are types. */
interface Entry {
  readonly action: number;
  readonly from: string;
  readonly to: string;
  readonly protocol: number;
  readonly sourcePorts: PortRange;
  readonly ports: PortRange;
  readonly flags: readonly [mask: number, value: number];
}

const vppAcl = defineKind<{ name: string; entries: readonly Entry[] }>("vpp-acl", ({ name }) => name);
/** Puts both lists on a port. */
export const policed = defineKind<{ link: string }>("vpp-acl-binding", ({ link }) => link);
/** Puts the list `LEGIBLE` on a tunnel whose packets pass no filter, since the node translates nothing. */
export const screened = defineKind<{ link: string }>("vpp-acl-screen", ({ link }) => link);

const { ACL_ACTION_API_DENY: DENY, ACL_ACTION_API_PERMIT: PERMIT, ACL_ACTION_API_PERMIT_REFLECT: TRACK } = AclAction;
const LEAVING = `${TAG} leaving`;
const ARRIVING = `${TAG} arriving`;
const LEGIBLE = `${TAG} legible`;
const ALL: PortRange = [0, 65535];
const ZERO: PortRange = [0, 0];
const [RST, ACK] = [0x04, 0x10];

const icmpOf = (family: Family): number => (family === 4 ? PROTOCOLS.icmp : PROTOCOLS.icmpv6);

function entry(family: Family, action: number, given: Partial<Entry> = {}): Entry {
  const any = defaultPrefix(family);
  return { action, from: any, to: any, protocol: 0, sourcePorts: ALL, ports: ALL, flags: [0, 0], ...given };
}

function fromRule({ action, protocol = 0, ports = ALL, from, to }: FlatRule): Entry {
  const icmp = protocol === PROTOCOLS.icmp || protocol === PROTOCOLS.icmpv6;
  const allow = protocol === PROTOCOLS.tcp ? PERMIT : TRACK;
  return entry(4, action === "allow" ? allow : DENY, {
    from,
    to,
    protocol,
    ...(icmp ? { sourcePorts: ports } : { ports }),
  });
}

/** What passes whatever the rules say. */
function exempt(family: Family): Entry[] {
  const { tcp, udp } = PROTOCOLS;
  const errors: PortRange[] =
    family === 4
      ? [
          [3, 3],
          [11, 12],
        ]
      : [[1, 4]];
  return [
    // TCP is judged by its SYN alone, so connections older than VPP go on. These also catch its later fragments,
    // which the plugin gives to the first entry with their protocol: without their first they make no datagram.
    ...[ACK, RST].map((flag) => entry(family, PERMIT, { protocol: tcp, flags: [flag, flag] })),
    entry(family, PERMIT, { protocol: udp, sourcePorts: ZERO, ports: ZERO }),
    // The plugin cannot relate an error to its flow, and path MTU discovery needs them.
    ...errors.map((sourcePorts) => entry(family, PERMIT, { protocol: icmpOf(family), sourcePorts })),
    // A first fragment too short to show its ports reads as port 0.
    entry(family, DENY, { protocol: tcp, ports: ZERO }),
  ];
}

/**
 * The plugin reads only a packet's first buffer. Where IPv6 extension headers push the ports beyond it, no entry that
 * names a protocol matches, and the packet would slip past every such rule. So a list of its own names all protocols,
 * and what matches none of them does not enter the node.
 */
const legible = (): Entry[] => [
  entry(4, PERMIT),
  ...Array.from({ length: 255 }, (_, position) => entry(6, PERMIT, { protocol: position + 1 })),
];

export function policyResources({ rules, trusted }: CompiledPolicy): Resource[] {
  const rest = FAMILIES.flatMap((family) => [entry(family, PERMIT, { protocol: PROTOCOLS.tcp }), entry(family, TRACK)]);
  const inside = trusted.map((from) => entry(familyOf(from), PERMIT, { from }));
  return [
    vppAcl({ name: LEAVING, entries: rest }),
    vppAcl({ name: LEGIBLE, entries: legible() }),
    vppAcl({
      name: ARRIVING,
      entries: [...inside, ...FAMILIES.flatMap(exempt), ...rules.map(fromRule), ...rest],
    }),
  ];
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

export function aclHandlers(vpp: Vpp): Handler[] {
  const { api } = vpp;
  const indexes = new Map<string, number>();
  // Replacing a list is one step for the packets.
  const put = async ({ name, entries }: Parameters<typeof vppAcl>[0]): Promise<void> => {
    const { acl_index } = await api.acl_add_replace({
      acl_index: indexes.get(name) ?? NONE,
      tag: name,
      r: entries.map(toWire),
    });
    indexes.set(name, acl_index);
  };
  const lists = handle(vppAcl, {
    async list() {
      const ours = (await api.acl_dump({ acl_index: NONE }).toArray()).filter(({ tag }) => tag.startsWith(TAG));
      indexes.clear();
      for (const { tag, acl_index } of ours) indexes.set(tag, acl_index);
      return ours.map(({ tag, r }) => ({ name: tag, entries: r.map(fromWire) }));
    },
    create: put,
    update: put,
    async remove({ name }) {
      await api.acl_del({ acl_index: indexes.get(name) ?? NONE });
      indexes.delete(name);
    },
    showCommand: () => "vppctl show acl-plugin acl",
  });
  /** The first of the named lists judges what comes in by the link, and any other what leaves by it. */
  const binding = (kind: Kind<{ link: string }>, names: readonly string[]): Handler => {
    const wanted = (): number[] => names.map((name) => indexes.get(name) ?? NONE);
    return handle(kind, {
      async list() {
        const rows = await api.acl_interface_list_dump().toArray();
        return rows.flatMap(({ sw_if_index, n_input, acls }) => {
          const link = vpp.name(sw_if_index);
          return link && n_input === 1 && isDeepStrictEqual(acls, wanted()) ? { link } : [];
        });
      },
      fingerprint: async () => `${wanted().join()} ${await vpp.fingerprint(OPERATIONS.acl_interface_list_dump)}`,
      create: ({ link }) =>
        api.acl_interface_set_acl_list({ sw_if_index: vpp.index(link), n_input: 1, acls: wanted() }),
      remove: vpp.unlessGone(({ link }) => api.acl_interface_set_acl_list({ sw_if_index: vpp.index(link) })),
      showCommand: () => "vppctl show acl-plugin interface",
    });
  };
  return [lists, binding(policed, [LEAVING, ARRIVING]), binding(screened, [LEGIBLE])];
}
