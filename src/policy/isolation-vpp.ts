/**
 * NetworkPolicy on a VPP node. Between the two halves of cnat, both directions of a flow show the real client and the
 * real backend. There each isolated pod has a loopback of its own, which all its packets leave by and come back in by.
 * The lists on the way out judge what the pod sends, and those on the way in what it receives. The acl plugin keeps its
 * sessions by interface, so they let the replies through, and they go when the pod does.
 *
 *   POLICY_TABLE ─> by source: the sender's loopback ─> by destination: the receiver's loopback ─> JUDGED_TABLE
 */
import { isDeepStrictEqual } from "node:util";
import { defaultPrefix, FAMILIES, familyOf, hostPrefix, ofFamily } from "../model/address.ts";
import { type Denials, DIRECTIONS, type Direction, type Isolation, type Restriction } from "../model/network-policy.ts";
import type { RunPaths } from "../model/paths.ts";
import { type Pod, podKey } from "../model/pod.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { vppFilter } from "../vpp/classifier/filter-kind.ts";
import * as match from "../vpp/classifier/match.ts";
import { when } from "../vpp/classifier/match.ts";
import { readAclMatches } from "../vpp/counters.ts";
import { hopResources, into } from "../vpp/hop.ts";
import { path, SENDERS_TABLE } from "../vpp/paths.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { type AclLists, DENY, type Entry, entry, icmpErrors, PERMIT, TRACK, vppAcl } from "./acl.ts";

/** A packet that is looked up here is judged, and then arrives on the link that `isolationTables` was given. */
export const POLICY_TABLE = 7420;
const RECEIVERS_TABLE = 7422;
const JUDGED_TABLE = 7423;
const FIRST_LOOPBACK = 100;
const COMMON = `${TAG} every pod`;

/** The pod's sessions are cleared whenever `lease` changes. */
const isolated = defineKind<{ link: string; lease: string }>("vpp-acl-isolation", ({ link }) => link);

const linkOf = ({ slot }: Pod): string => `policy${slot}`;
/** `port` is a pod's tun or memif, whose name ends in the pod's slot. */
export const isIsolated = (vpp: Vpp, port: string): boolean => vpp.interfaces.has(port.replace(/^\D+/, "policy"));
const permitsList = (link: string, direction: Direction): string => `${TAG} ${link} ${direction}`;
/** This list is never replaced, so its counters last as long as the pod's isolation does. */
const closingList = (link: string, direction: Direction): string => `${TAG} ${link} no ${direction}`;

/** `own` has the node's addresses, from which every pod can be reached. */
export function isolationTables(own: readonly string[], judged: string): Resource[] {
  const fromNode = [...new Set(own)].map((address) => entry(familyOf(address), TRACK, { from: hostPrefix(address) }));
  const onward = [
    [POLICY_TABLE, path({ type: "source", table: SENDERS_TABLE })],
    [SENDERS_TABLE, path({ table: RECEIVERS_TABLE })],
    [RECEIVERS_TABLE, path({ type: "receive", link: judged })],
    [JUDGED_TABLE, path({ type: "receive", link: judged })],
  ] as const;
  return [
    vppAcl({ name: COMMON, entries: [...FAMILIES.flatMap(icmpErrors), ...fromNode] }),
    ...FAMILIES.flatMap((family) =>
      onward.flatMap(([table, next]) => [
        vppTable({ id: table, family }),
        vppRoute({ table, prefix: defaultPrefix(family), paths: [next] }),
      ]),
    ),
  ];
}

const ends = (direction: Direction, address: string, peer: string): Partial<Entry> =>
  direction === "ingress" ? { from: peer, to: hostPrefix(address) } : { from: hostPrefix(address), to: peer };

/** A flow in a direction that is open needs a session too, or its replies would be judged as new flows. */
function permitsOf(address: string, direction: Direction, restriction: Restriction | undefined): Entry[] {
  const family = familyOf(address);
  const permits = restriction?.permits ?? [{ peers: [defaultPrefix(family)], ports: undefined }];
  return permits.flatMap(({ peers, ports }) => {
    // The plugin reads SCTP's ports as 0, so only a rule for all of them can be kept.
    const legible = ports?.filter(({ protocol, first }) => protocol !== PROTOCOLS.sctp || first === 0);
    const parts = legible?.map(({ protocol, first, last }): Partial<Entry> => ({ protocol, ports: [first, last] }));
    return ofFamily(peers, family).flatMap((peer) =>
      (parts ?? [{}]).map((part) => entry(family, TRACK, { ...ends(direction, address, peer), ...part })),
    );
  });
}

/** `wire` lends the loopback its addresses. */
export function isolationResources(pod: Pod, isolation: Isolation, wire: string): Resource[] {
  const link = linkOf(pod);
  const lists = DIRECTIONS.flatMap((direction) => {
    const permits = pod.addresses.flatMap((address) => permitsOf(address, direction, isolation[direction]));
    const denials = pod.addresses.map((address) =>
      entry(familyOf(address), DENY, ends(direction, address, defaultPrefix(familyOf(address)))),
    );
    // Every packet passes both directions' lists, and only one of them is its judge.
    const others = FAMILIES.map((family) => entry(family, PERMIT));
    return [
      // A list without entries would not be dumped as it was given, so this one then repeats what an earlier one says.
      vppAcl({ name: permitsList(link, direction), entries: permits.length > 0 ? permits : icmpErrors(6) }),
      vppAcl({ name: closingList(link, direction), entries: [...denials, ...others] }),
    ];
  });
  return [
    ...hopResources({ name: link, number: FIRST_LOOPBACK + pod.slot, wire }),
    ...lists,
    isolated({ link, lease: `${podKey(pod)} ${isolation.epoch}` }),
    ...pod.addresses.flatMap((address) => {
      const [family, prefix] = [familyOf(address), hostPrefix(address)];
      const stages = [...when(JUDGED_TABLE, [[match.destination(prefix)]]), ...when(RECEIVERS_TABLE, [[]])];
      return [
        vppFilter({ place: "input", family, link, stages, otherwise: "drop" }),
        ...[SENDERS_TABLE, RECEIVERS_TABLE].map((table) => vppRoute({ table, prefix, paths: [into(link, family)] })),
      ];
    }),
  ];
}

/** VPP 26.06 answers this request with another's reply, which would be waited for in vain. A ping shows that it is done. */
async function countMatches({ api }: Vpp): Promise<void> {
  const done = new AbortController();
  const answered = api.acl_stats_intf_counters_enable({ enable: true }, { signal: done.signal }).catch(() => {});
  await api.control_ping().finally(() => done.abort());
  await answered;
}

export function isolationBindings(vpp: Vpp, lists: AclLists): Handler {
  const { api } = vpp;
  /** VPP cannot keep a lease for us. After a restart of the agent, the one that is wanted is taken to be in force. */
  const leases = new Map<string, string>();
  const boundTo = (link: string): number[] =>
    DIRECTIONS.flatMap((direction) => [COMMON, permitsList(link, direction), closingList(link, direction)]).map(
      (name) => lists.indexOf(name),
    );
  const bind = (link: string, acls: number[]): Promise<unknown> =>
    api.acl_interface_set_acl_list({ sw_if_index: vpp.index(link), n_input: acls.length > 0 ? 3 : 0, acls });
  return handle(isolated, {
    async list(wanted) {
      for (const { link, lease } of wanted) if (!leases.has(link)) leases.set(link, lease);
      const rows = await api.acl_interface_list_dump().toArray();
      return rows.flatMap(({ sw_if_index, acls }) => {
        const link = vpp.name(sw_if_index) ?? "";
        if (!/^policy\d+$/.test(link) || acls.length === 0) return [];
        return { link, lease: isDeepStrictEqual(acls, boundTo(link)) ? (leases.get(link) ?? "") : "" };
      });
    },
    async create({ link, lease }) {
      await countMatches(vpp);
      await bind(link, boundTo(link));
      leases.set(link, lease);
    },
    // The plugin clears an interface's sessions when its set of lists changes. No packet gets as far as the extra one.
    async update({ link, lease }) {
      await bind(link, [...boundTo(link), lists.indexOf(closingList(link, "ingress"))]);
      await bind(link, boundTo(link));
      leases.set(link, lease);
    },
    remove: vpp.unlessGone(({ link }) => bind(link, [])),
    showCommand: () => "vppctl show acl-plugin interface",
  });
}

export async function readDenials(pods: readonly Pod[], lists: AclLists, paths: RunPaths): Promise<Denials[]> {
  const indexes = pods.map((pod) => DIRECTIONS.map((direction) => lists.indexOf(closingList(linkOf(pod), direction))));
  const matches = await readAclMatches(paths, indexes.flat());
  return pods.map(({ addresses }, position) => {
    const denied = (list: number): number =>
      matches(list)
        .slice(0, addresses.length)
        .reduce((sum, count) => sum + count, 0);
    const [ingress = 0, egress = 0] = indexes[position]?.map(denied) ?? [];
    return { ingress, egress };
  });
}
