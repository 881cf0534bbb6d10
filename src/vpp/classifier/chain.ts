/** Chains of classifier tables in VPP. */
import type { Vpp } from "../session.ts";
import { ignoringRefusal, NONE } from "../wire.ts";
import { ETHERNET_HEADER, type Exit, type Lookup, VECTOR } from "./match.ts";

export interface Chain {
  readonly lookups: readonly Lookup[];
  readonly otherwise: Exit;
}

/** The next-node index of each verdict, in the node that will walk the chain. */
export type Exits = Readonly<Record<Exit, number>>;

/** Any index past the node's exits continues along the feature arc. A match stores 16 bits of it. */
export const PASS = 0xffff;
const TABLE_MEMORY = 256 * 1024;
const MATCH_MEMORY = 2048;
/** A table compares at most this many vectors. It skips those at the start of its mask that are all zeros. */
const MAX_VECTORS = 5;

/** What the matches of one chain have in common. */
export interface Effects {
  readonly exits: Exits;
  /** Every match carries the mark, by which `findMarked` knows the chain. */
  readonly mark: number;
  /** A match moves the packet's start by so many bytes. */
  readonly advance: number;
}

function changeMatches(
  { api }: Vpp,
  { exits, mark, advance }: Effects,
  table: { table_index: number; is_add: boolean },
  { verdict, matches }: Omit<Lookup, "mask">,
): Promise<unknown> {
  const session = { ...table, advance, hit_next_index: exits[verdict], opaque_index: mark };
  return Promise.all(
    matches.map((match) => api.classify_add_del_session({ ...session, match: Buffer.from(match, "hex") })),
  );
}

/** Returns the first table. */
export async function createChain(vpp: Vpp, { lookups, otherwise }: Chain, effects: Effects): Promise<number> {
  let next = NONE;
  for (const lookup of lookups.toReversed()) {
    const bytes = Buffer.from(lookup.mask, "hex");
    const skipped = Math.floor(Math.max(0, bytes.findIndex(Boolean)) / VECTOR);
    if (bytes.length / VECTOR - skipped > MAX_VECTORS)
      throw new RangeError(`the mask ${lookup.mask} is too long for VPP`);
    // VPP aborts when a table's memory runs out. There is memory for a match in each bucket, and room to double.
    const nbuckets = Math.max(16, 2 ** Math.ceil(Math.log2(lookup.matches.length * 2)));
    const { new_table_index } = await vpp.api.classify_add_del_table({
      is_add: true,
      nbuckets,
      memory_size: TABLE_MEMORY + nbuckets * MATCH_MEMORY,
      skip_n_vectors: skipped,
      match_n_vectors: bytes.length / VECTOR - skipped,
      mask: bytes.subarray(skipped * VECTOR),
      next_table_index: next,
      miss_next_index: effects.exits[otherwise],
      // From the IP header back, since drivers differ in where a frame starts in its buffer.
      current_data_flag: 1,
      current_data_offset: -ETHERNET_HEADER,
    });
    next = new_table_index;
    await changeMatches(vpp, effects, { table_index: next, is_add: true }, lookup);
  }
  return next;
}

function without(matches: readonly string[], others: readonly string[]): string[] {
  const left = new Set(others);
  return matches.filter((match) => !left.has(match));
}

/**
 * Adds and deletes only the matches that differ, so that one announced address costs VPP one call. Returns false, having changed
 * nothing, if the two chains differ in their tables or one of those has no room.
 */
export async function updateChain(
  vpp: Vpp,
  first: number,
  { current, wanted }: { current: Chain; wanted: Chain },
  effects: Effects,
): Promise<boolean> {
  if (current.otherwise !== wanted.otherwise || current.lookups.length !== wanted.lookups.length) return false;
  const tables: { table_index: number; verdict: Lookup["verdict"]; added: string[]; deleted: string[] }[] = [];
  let table_id = first;
  for (const [position, { mask, verdict, matches }] of wanted.lookups.entries()) {
    const old = current.lookups[position];
    if (table_id === NONE || old?.mask !== mask || old.verdict !== verdict) return false;
    const { nbuckets, active_sessions, next_table_index } = await vpp.api.classify_table_info({ table_id });
    const added = without(matches, old.matches);
    if (active_sessions !== old.matches.length || active_sessions + added.length > nbuckets) return false;
    tables.push({ table_index: table_id, verdict, added, deleted: without(old.matches, matches) });
    table_id = next_table_index;
  }
  for (const { table_index, verdict, added } of tables)
    await changeMatches(vpp, effects, { table_index, is_add: true }, { verdict, matches: added });
  for (const { table_index, verdict, deleted } of tables)
    await changeMatches(vpp, effects, { table_index, is_add: false }, { verdict, matches: deleted });
  return true;
}

export async function readChain({ api }: Vpp, first: number, exits: Exits): Promise<Chain | undefined> {
  const verdictOf = (index: number | undefined): Exit =>
    (Object.keys(exits) as Exit[]).find((verdict) => exits[verdict] === index) ?? "drop";
  const lookups: Lookup[] = [];
  for (let table_id = first; lookups.length < 1000; ) {
    const table = await ignoringRefusal(["CLASSIFY_TABLE_NOT_FOUND"], api.classify_table_info({ table_id }));
    if (!table) break;
    const sessions = await api.classify_session_dump({ table_id }).toArray();
    const hex = (bytes: Uint8Array): string =>
      Buffer.concat([Buffer.alloc(table.skip_n_vectors * VECTOR), bytes]).toString("hex");
    const matches = sessions.map(({ match }) => hex(match)).sort();
    lookups.push({ mask: hex(table.mask), matches, verdict: verdictOf(sessions[0]?.hit_next_index) });
    if (table.next_table_index === NONE) return { lookups, otherwise: verdictOf(table.miss_next_index) };
    table_id = table.next_table_index;
  }
  return undefined;
}

/** Reports whether the table exists, and its matches carry `mark`. */
export async function isMarked({ api }: Vpp, table_id: number, mark: number): Promise<boolean> {
  const [session] = await api.classify_session_dump({ table_id }).toArray();
  return session?.opaque_index === mark;
}

/** Returns the first tables of the chains that carry `mark`. This reads every match of every table. */
export async function findMarked(vpp: Vpp, mark: number): Promise<number[]> {
  const { api } = vpp;
  const marked = new Map<number, number>();
  for (const table_id of (await api.classify_table_ids()).ids) {
    if (await isMarked(vpp, table_id, mark))
      marked.set(table_id, (await api.classify_table_info({ table_id })).next_table_index);
  }
  const following = new Set(marked.values());
  return [...marked.keys()].filter((table) => !following.has(table));
}

export async function deleteChain({ api }: Vpp, first: number): Promise<void> {
  // VPP checks the mask's length even here.
  await api.classify_add_del_table({
    is_add: false,
    del_chain: true,
    table_index: first,
    mask: new Uint8Array(VECTOR),
  });
}
