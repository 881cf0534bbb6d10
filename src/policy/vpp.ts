/**
 * Policy on a VPP node, with the acl plugin. It is enforced as packets leave VPP for the host or a pod. The plugin
 * keeps its sessions by interface, and only there do a flow's two directions always use the same one.
 */
import { isDeepStrictEqual } from "node:util";
import { FAMILIES, type Family, familyOf } from "../model/address.ts";
import { type CompiledPolicy, type FlatRule, type PortRange, PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle, type Kind, type Resource } from "../reconcile/kind.ts";
import { OPERATIONS } from "../vpp/api.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { type AclLists, ALL, DENY, type Entry, entry, icmpErrors, PERMIT, TRACK, vppAcl } from "./acl.ts";

/** Puts both lists on a port. */
export const policed = defineKind<{ link: string }>("vpp-acl-binding", ({ link }) => link);
/** Puts the list `LEGIBLE` on a tunnel whose packets pass no filter, since the node translates nothing. */
export const screened = defineKind<{ link: string }>("vpp-acl-screen", ({ link }) => link);

const LEAVING = `${TAG} leaving`;
const ARRIVING = `${TAG} arriving`;
const LEGIBLE = `${TAG} legible`;
const ZERO: PortRange = [0, 0];
const [RST, ACK] = [0x04, 0x10];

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
  return [
    // TCP is judged by its SYN alone, so connections older than VPP go on. These also catch its later fragments,
    // which the plugin gives to the first entry with their protocol: without their first they make no datagram.
    ...[ACK, RST].map((flag) => entry(family, PERMIT, { protocol: tcp, flags: [flag, flag] })),
    entry(family, PERMIT, { protocol: udp, sourcePorts: ZERO, ports: ZERO }),
    ...icmpErrors(family),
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

export function policyBindings(vpp: Vpp, lists: AclLists): Handler[] {
  const { api } = vpp;
  /** The first of the named lists judges what comes in by the link, and any other what leaves by it. */
  const binding = (kind: Kind<{ link: string }>, names: readonly string[]): Handler => {
    const wanted = (): number[] => names.map((name) => lists.indexOf(name));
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
  return [binding(policed, [LEAVING, ARRIVING]), binding(screened, [LEGIBLE])];
}
