/**
 * The shortcut by which packets between pods leave the loop out. A packet to a pod needs cnat only if it is a backend's
 * answer, and then it comes from a port that some backend has. So one classifier, which all pods' ports share, sends
 * the others to a table that has the pods' routes. The tunnels share another.
 *
 *   from a backend's port, a SYN, a fragment, or neither TCP nor UDP ──────────────> a gate
 *   the rest ─> the shortcut's table ─┬─ a pod or a peer's range ──────────────────> its port or its tunnel
 *                                     └─ anything else, isolated pods included ────> a gate
 *
 * A datagram from a peer's host takes the loop too. Otherwise the pod's answer would be masqueraded as a new flow.
 *
 * A SYN takes the loop so that cnat forgets what an earlier connection from the same port left behind.
 */
import { isDeepStrictEqual } from "node:util";
import { defaultPrefix, FAMILIES, type Family, ofFamily } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { changeMatches, createChain, deleteChain, type Effects, PASS, readChain } from "../vpp/classifier/chain.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Bits, type Stage, when } from "../vpp/classifier/match.ts";
import { into } from "../vpp/hop.ts";
import { type Path, POD_SOURCES, path } from "../vpp/paths.ts";
import { vppRoute, vppTable } from "../vpp/route-kinds.ts";
import type { Vpp } from "../vpp/session.ts";
import { ignoringRefusal, NONE } from "../vpp/wire.ts";
import { GATE, NARROW, TABLE } from "./vpp-loop.ts";

/** A pod is held to its MTU. A peer is not: it sends on whole what it has reassembled. */
const SENDERS = {
  pod: { table: 7430, gate: NARROW, gateTable: TABLE.NARROW },
  peer: { table: 7431, gate: GATE, gateTable: TABLE.GATE },
} as const;
/** A peer's datagrams are looked up here, and so by their source. */
const PEERS_DATAGRAMS = 7436;
export type Sender = keyof typeof SENDERS;

interface Place {
  readonly from: Sender;
  readonly family: Family;
}

interface BackendPort {
  readonly protocol: number;
  readonly port: number;
}

const chain = defineKind<Place>("vpp-shortcut-chain", ({ from, family }) => `IPv${family} from a ${from}`);
/** Once made, this lasts as long as VPP, since a connection may outlive the last backend that had the port. */
export const backendPort = defineKind<BackendPort>("vpp-backend-port", ({ protocol, port }) => `${protocol}/${port}`);
export const shortcut = defineKind<{ link: string; from: Sender }>("vpp-shortcut", ({ link }) => link);

const { tcp: TCP, udp: UDP } = PROTOCOLS;
const PLACES = (Object.keys(SENDERS) as Sender[]).flatMap((from) => FAMILIES.map((family) => ({ from, family })));
/** This leaves room for every port of both protocols. */
const PORT_BUCKETS = 16_384;
/** So many questions are put to VPP at once. */
const QUESTIONS = 256;
/** No chain is left by its end, since the last table matches all. Next node 0 drops. */
const EXITS = { pass: PASS, drop: 0, punt: -1, local: -1 };

const effectsOf = (family: Family): Effects => ({ exits: EXITS, family, mark: NONE, advance: 0 });

function portStage({ from, family }: Place, { protocol, port }: BackendPort): Stage {
  const bits = [match.protocol(family, protocol), match.sourcePort(family, port)];
  return when(SENDERS[from].gateTable, [bits])[0] as Stage;
}

function stagesOf(place: Place): Stage[] {
  const { from, family } = place;
  const packets = (protocol: number, syn: boolean): Bits[] => [
    ...match.wholeOf(family, protocol),
    match.synFlag(family, syn),
  ];
  // Only in the loop does VPP cut up again an IPv6 datagram that a peer has sent on whole.
  const datagrams = from === "peer" && family === 6 ? [] : [packets(UDP, false), packets(UDP, true)];
  return [
    // A table needs one match to show its verdict.
    portStage(place, { protocol: TCP, port: 0 }),
    ...when(SENDERS[from].table, [packets(TCP, false), ...(from === "pod" ? datagrams : [])]),
    ...when(PEERS_DATAGRAMS, from === "peer" ? datagrams : []),
    ...when(SENDERS[from].gateTable, [[]]),
  ];
}

/**
 * They exist even while nothing is translated, since a deleted port may still be noted as hanging on a chain. VPP keeps
 * the tables that a chain leads to.
 */
export const shortcutChains = (): Resource[] => [
  ...PLACES.map(({ from, family }) => vppTable({ id: SENDERS[from].table, family })),
  ...[PEERS_DATAGRAMS, POD_SOURCES].map((id) => vppTable({ id, family: 4 })),
  ...PLACES.map(chain),
];

/** `podCidrs` has the pod ranges of the whole cluster. */
export function shortcutDefaults(podCidrs: readonly string[]): Resource[] {
  const route = (table: number, prefix: string, way: Path): Resource => vppRoute({ table, prefix, paths: [way] });
  return [
    ...PLACES.map(({ from, family }) =>
      route(SENDERS[from].table, defaultPrefix(family), into(SENDERS[from].gate, family)),
    ),
    route(PEERS_DATAGRAMS, defaultPrefix(4), path({ type: "source", table: POD_SOURCES })),
    route(POD_SOURCES, defaultPrefix(4), into(SENDERS.peer.gate, 4)),
    ...ofFamily(podCidrs, 4).map((prefix) => route(POD_SOURCES, prefix, path({ table: SENDERS.peer.table }))),
  ];
}

/** Lets packets from these senders reach a prefix without the loop. */
export const shortcutRoutes = (senders: readonly Sender[], prefix: string, way: Path): Resource[] =>
  senders.map((from) => vppRoute({ table: SENDERS[from].table, prefix, paths: [way] }));

export class Shortcuts {
  readonly #vpp: Vpp;
  /** The first table of each chain, and the matches that it had when it was last read. */
  readonly #firsts = new Map<string, number>();
  readonly #ports = new Map<string, ReadonlySet<string>>();

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  /** Whether this classifier table starts one of the chains, and so must outlive any one link. */
  isShared(table: number): boolean {
    return [...this.#firsts.values()].includes(table);
  }

  /** These two come before any translation. */
  chainHandlers(): Handler[] {
    const vpp = this.#vpp;
    const showCommand = (): string => "vppctl show classify tables verbose";
    const has = (spec: BackendPort): boolean =>
      PLACES.every((place) => this.#ports.get(chain.key(place))?.has(portStage(place, spec).matches[0] ?? ""));
    return [
      handle(chain, {
        list: () => this.#readChains(),
        create: async (place) => {
          const wanted = { stages: stagesOf(place), otherwise: "drop" } as const;
          this.#firsts.set(chain.key(place), await createChain(vpp, wanted, effectsOf(place.family), PORT_BUCKETS));
        },
        remove: () => {},
        showCommand,
      }),
      handle(backendPort, {
        list: async (wanted) => {
          await this.#readChains();
          return [...wanted].filter(has);
        },
        create: (spec) =>
          Promise.all(
            PLACES.map((place) => {
              const table = { table_index: this.#firstOf(place), is_add: true };
              return changeMatches(vpp, effectsOf(place.family), table, portStage(place, spec));
            }),
          ),
        remove: () => {},
        showCommand,
      }),
    ];
  }

  /** This comes before a link is up. `links` names those that may have a shortcut. */
  linkHandler(links: () => string[]): Handler {
    const vpp = this.#vpp;
    return handle(shortcut, {
      list: async () => {
        const [all, found] = [links(), [] as Parameters<typeof shortcut>[0][]];
        for (let at = 0; at < all.length; at += QUESTIONS) {
          const some = await Promise.all(all.slice(at, at + QUESTIONS).map((link) => this.#readLink(link)));
          found.push(...some.flatMap((each) => each ?? []));
        }
        return found;
      },
      get: ({ link }) => (vpp.interfaces.has(link) ? this.#readLink(link) : undefined),
      create: async ({ link, from }) => {
        // VPP keeps an interface's tables after it is deleted, and would then not turn the feature on for the next one.
        const old = await this.#tablesOn(link);
        await Promise.all(
          FAMILIES.flatMap((family) => [
            ...(old[family] === NONE ? [] : [this.#unhang(link, family, old[family])]),
            this.#hang(link, family, this.#firstOf({ from, family }), true),
          ]),
        );
        for (const table of Object.values(old))
          if (table !== NONE && !this.isShared(table)) await deleteChain(vpp, table);
      },
      remove: vpp.unlessGone(async ({ link }) => {
        const old = await this.#tablesOn(link);
        for (const family of FAMILIES) if (this.isShared(old[family])) await this.#unhang(link, family, old[family]);
      }),
      showCommand: () => "vppctl show inacl type ip4",
    });
  }

  #firstOf(place: Place): number {
    return this.#firsts.get(chain.key(place)) ?? NONE;
  }

  /** VPP gives a table no name, so the chains are known by their shape. All tables are searched only if one is missing. */
  async #readChains(): Promise<Place[]> {
    const { api } = this.#vpp;
    const known = [...this.#firsts.values()];
    this.#ports.clear();
    for (const table of known) await this.#recognise(table);
    if (this.#ports.size < PLACES.length) {
      for (const table_id of (await api.classify_table_ids()).ids)
        if ((await api.classify_table_info({ table_id })).nbuckets === PORT_BUCKETS) await this.#recognise(table_id);
    }
    for (const key of this.#firsts.keys()) if (!this.#ports.has(key)) this.#firsts.delete(key);
    return PLACES.filter((place) => this.#ports.has(chain.key(place)));
  }

  async #recognise(table: number): Promise<void> {
    const [ports, ...rest] = (await readChain(this.#vpp, table, EXITS))?.stages ?? [];
    const place = PLACES.find((each) => {
      const [first, ...others] = stagesOf(each);
      return first?.mask === ports?.mask && isDeepStrictEqual(others, rest);
    });
    if (!place || this.#ports.has(chain.key(place))) return;
    this.#firsts.set(chain.key(place), table);
    this.#ports.set(chain.key(place), new Set(ports?.matches));
  }

  async #tablesOn(link: string): Promise<Record<Family, number>> {
    const row = await this.#vpp.api.classify_table_by_interface({ sw_if_index: this.#vpp.index(link) });
    return { 4: row.ip4_table_id, 6: row.ip6_table_id };
  }

  async #readLink(link: string): Promise<{ link: string; from: Sender } | undefined> {
    const isOn = async (family: Family): Promise<boolean> => {
      const names = { arc_name: `ip${family}-unicast`, feature_name: `ip${family}-inacl` };
      return (await this.#vpp.api.feature_is_enabled({ sw_if_index: this.#vpp.index(link), ...names })).is_enabled;
    };
    const [tables, ...on] = await Promise.all([this.#tablesOn(link), ...FAMILIES.map(isOn)]);
    const from = (Object.keys(SENDERS) as Sender[]).find((each) =>
      FAMILIES.every((family) => tables[family] === this.#firstOf({ from: each, family })),
    );
    return from && on.every(Boolean) ? { link, from } : undefined;
  }

  #hang(link: string, family: Family, table: number, is_add: boolean): Promise<unknown> {
    const tables = { ip4_table_index: NONE, ip6_table_index: NONE, l2_table_index: NONE };
    const request = { ...tables, [`ip${family}_table_index`]: table, is_add, sw_if_index: this.#vpp.index(link) };
    return this.#vpp.api.input_acl_set_interface(request);
  }

  #unhang(link: string, family: Family, table: number): Promise<unknown> {
    return ignoringRefusal(["NO_SUCH_TABLE"], this.#hang(link, family, table, false));
  }
}
