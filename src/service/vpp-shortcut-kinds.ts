/** Keeps the classifiers of vpp-shortcut.ts in VPP, and hangs the links on them. */
import { isDeepStrictEqual } from "node:util";
import { FAMILIES, type Family } from "../model/address.ts";
import { type Handler, handle } from "../reconcile/kind.ts";
import { changeMatches, createChain, deleteChain, type Effects, PASS, readChain } from "../vpp/classifier/chain.ts";
import type { Vpp } from "../vpp/session.ts";
import { askInBatches, ignoringRefusal, NONE } from "../vpp/wire.ts";
import {
  type BackendPort,
  backendPort,
  CHANGING_TABLES,
  changesFor,
  PLACES,
  type Place,
  type Sender,
  shortcut,
  shortcutChain,
  stagesOf,
} from "./vpp-shortcut.ts";

/** This leaves room for every port of both protocols. No other classifier table has exactly so many. */
const PORT_BUCKETS = 16_384;
/** No chain is left by its end, since the last table matches all. Next node 0 drops. */
const EXITS = { pass: PASS, drop: 0, punt: -1, redirect: -1, local: -1 };

const effectsOf = (family: Family): Effects => ({ exits: EXITS, family, mark: NONE, advance: 0 });

/** One of the tables that the backends' ports change, with the matches that it had when it was last read. */
interface Table {
  readonly index: number;
  readonly matches: ReadonlySet<string>;
}

export class Shortcuts {
  readonly #vpp: Vpp;
  readonly #chains = new Map<string, readonly Table[]>();

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  /** Whether this classifier table starts one of the chains, and so must outlive any one link. */
  isShared(table: number): boolean {
    return [...this.#chains.values()].some(([first]) => first?.index === table);
  }

  /** These two come before any translation. */
  chainHandlers(): Handler[] {
    const vpp = this.#vpp;
    const showCommand = (): string => "vppctl show classify tables verbose";
    const has = (spec: BackendPort): boolean =>
      PLACES.every((place) =>
        changesFor(place, spec).every(({ position, stage, isAdded }) =>
          stage.matches.every((each) => this.#tableOf(place, position)?.matches.has(each) === isAdded),
        ),
      );
    const add = (place: Place, spec: BackendPort): Promise<unknown>[] =>
      changesFor(place, spec).map(({ position, stage, isAdded }) => {
        const table = { table_index: this.#tableOf(place, position)?.index ?? NONE, is_add: isAdded };
        // Another port may have taken the page out already.
        return ignoringRefusal(
          isAdded ? [] : ["NO_SUCH_ENTRY"],
          changeMatches(vpp, effectsOf(place.family), table, stage),
        );
      });
    return [
      handle(shortcutChain, {
        list: () => this.#readChains(),
        create: async (place) => {
          const wanted = { stages: stagesOf(place), otherwise: "drop" } as const;
          const roomy = { tables: CHANGING_TABLES, buckets: PORT_BUCKETS };
          await this.#recognise(await createChain(vpp, wanted, effectsOf(place.family), roomy), this.#chains);
        },
        remove: () => {},
        showCommand,
      }),
      handle(backendPort, {
        list: async (wanted) => {
          await this.#readChains();
          return [...wanted].filter(has);
        },
        create: (spec) => Promise.all(PLACES.flatMap((place) => add(place, spec))),
        remove: () => {},
        showCommand,
      }),
    ];
  }

  /** This comes before a link is up. `links` names those that may have a shortcut. */
  linkHandler(links: () => string[]): Handler {
    const vpp = this.#vpp;
    return handle(shortcut, {
      list: async () => (await askInBatches(links(), (link) => this.#readLink(link))).flatMap((each) => each ?? []),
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
        for (const table of Object.values(old)) if (await this.#isLinksOwn(table)) await deleteChain(vpp, table);
      },
      remove: vpp.unlessGone(async ({ link }) => {
        const old = await this.#tablesOn(link);
        for (const family of FAMILIES) if (this.isShared(old[family])) await this.#unhang(link, family, old[family]);
      }),
      showCommand: () => "vppctl show inacl type ip4",
    });
  }

  #tableOf(place: Place, position: number): Table | undefined {
    return this.#chains.get(shortcutChain.key(place))?.[position];
  }

  #firstOf(place: Place): number {
    return this.#tableOf(place, 0)?.index ?? NONE;
  }

  /** A shared chain that is no longer recognised is left in VPP, since other links may still hang on it. */
  async #isLinksOwn(table_id: number): Promise<boolean> {
    if (table_id === NONE || this.isShared(table_id)) return false;
    return (await this.#vpp.api.classify_table_info({ table_id })).nbuckets !== PORT_BUCKETS;
  }

  /** VPP gives a table no name, so the chains are known by their shape. All tables are searched only if one is missing. */
  async #readChains(): Promise<Place[]> {
    const { api } = this.#vpp;
    const found = new Map<string, readonly Table[]>();
    for (const [first] of this.#chains.values()) await this.#recognise(first?.index ?? NONE, found);
    if (found.size < PLACES.length) {
      for (const table_id of (await api.classify_table_ids()).ids)
        if ((await api.classify_table_info({ table_id })).nbuckets === PORT_BUCKETS)
          await this.#recognise(table_id, found);
    }
    this.#chains.clear();
    for (const [key, tables] of found) this.#chains.set(key, tables);
    return PLACES.filter((place) => found.has(shortcutChain.key(place)));
  }

  /** Adds the chain that starts at `first` to `found`, if it is one of ours and the first of its place. */
  async #recognise(first: number, found: Map<string, readonly Table[]>): Promise<void> {
    const { stages = [], tables = [] } = (await readChain(this.#vpp, first, EXITS)) ?? {};
    const shapeOf = (all: typeof stages): unknown[] => all.map((each, at) => (at < CHANGING_TABLES ? each.mask : each));
    const place = PLACES.find((each) => isDeepStrictEqual(shapeOf(stagesOf(each)), shapeOf(stages)));
    if (!place || found.has(shortcutChain.key(place))) return;
    const changing = tables.slice(0, CHANGING_TABLES);
    found.set(
      shortcutChain.key(place),
      changing.map((index, position) => ({ index, matches: new Set(stages[position]?.matches) })),
    );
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
    const from = PLACES.find(({ from: each }) =>
      FAMILIES.every((family) => tables[family] === this.#firstOf({ from: each, family })),
    )?.from;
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
