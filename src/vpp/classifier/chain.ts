/** Chains of classifier tables in VPP. */
import { ClassifyAction } from "../../../vpp-api/generated/types.ts";
import type { Family } from "../../model/address.ts";
import type { Vpp } from "../session.ts";
import { NONE, unlessRefused } from "../wire.ts";
import { ETHERNET_HEADER, type Exit, type Stage, VECTOR } from "./match.ts";

export interface Chain {
  readonly stages: readonly Stage[];
  readonly otherwise: Exit;
}

/** The next-node index of each verdict, in the node that will walk the chain. */
export type Exits = Readonly<Record<Exit, number>>;

/** Any index past the node's exits continues along the feature arc. A match stores 16 bits of it. */
export const PASS = 0xffff;
const TABLE_MEMORY = 256 * 1024;
const MATCH_MEMORY = 2048;
/** A table compares at most this many vectors. A longer mask must start with zeros, which the table then skips. */
const MAX_VECTORS = 5;
/** A dump does not show the table that a match leads to, so its id stands in place of the mark. Marks are larger. */
const MAX_TABLE_ID = 0xffff;
const SET_TABLE = {
  4: ClassifyAction.CLASSIFY_API_ACTION_SET_IP4_FIB_INDEX,
  6: ClassifyAction.CLASSIFY_API_ACTION_SET_IP6_FIB_INDEX,
};

/** Returns the first table. Every match carries `mark`, by which `findMarked` knows the chain. */
export async function createChain(
  { api }: Vpp,
  { stages, otherwise }: Chain,
  exits: Exits,
  { mark, advance, family }: { mark: number; advance: number; family: Family },
): Promise<number> {
  let next = NONE;
  for (const { mask, matches, verdict } of stages.toReversed()) {
    const bytes = Buffer.from(mask, "hex");
    const skipped = Math.max(0, bytes.length / VECTOR - MAX_VECTORS);
    if (bytes.subarray(0, skipped * VECTOR).some(Boolean)) throw new RangeError(`the mask ${mask} is too long for VPP`);
    const { new_table_index } = await api.classify_add_del_table({
      is_add: true,
      nbuckets: Math.max(16, matches.length),
      memory_size: TABLE_MEMORY + matches.length * MATCH_MEMORY,
      skip_n_vectors: skipped,
      match_n_vectors: bytes.length / VECTOR - skipped,
      mask: bytes.subarray(skipped * VECTOR),
      next_table_index: next,
      miss_next_index: exits[otherwise],
      // From the IP header back, since drivers differ in where a frame starts in its buffer.
      current_data_flag: 1,
      current_data_offset: -ETHERNET_HEADER,
    });
    next = new_table_index;
    const effect =
      typeof verdict === "number"
        ? { hit_next_index: PASS, opaque_index: verdict, action: SET_TABLE[family], metadata: verdict }
        : { hit_next_index: exits[verdict], opaque_index: mark };
    const session = { is_add: true, table_index: next, advance, ...effect };
    await Promise.all(
      matches.map((match) => api.classify_add_del_session({ ...session, match: Buffer.from(match, "hex") })),
    );
  }
  return next;
}

export async function readChain({ api }: Vpp, first: number, exits: Exits): Promise<Chain | undefined> {
  const verdictOf = (index: number | undefined): Exit =>
    (Object.keys(exits) as Exit[]).find((verdict) => exits[verdict] === index) ?? "drop";
  const stages: Stage[] = [];
  for (let table_id = first; stages.length < 1000; ) {
    const table = await unlessRefused(api.classify_table_info({ table_id }));
    if (!table) break;
    const sessions = await api.classify_session_dump({ table_id }).toArray();
    const hex = (bytes: Uint8Array): string =>
      Buffer.concat([Buffer.alloc(table.skip_n_vectors * VECTOR), bytes]).toString("hex");
    const matches = sessions.map(({ match }) => hex(match)).sort();
    const { opaque_index: id = NONE, hit_next_index } = sessions[0] ?? {};
    stages.push({ mask: hex(table.mask), matches, verdict: id <= MAX_TABLE_ID ? id : verdictOf(hit_next_index) });
    if (table.next_table_index === NONE) return { stages, otherwise: verdictOf(table.miss_next_index) };
    table_id = table.next_table_index;
  }
  return undefined;
}

/** The first tables of the chains that carry `mark`. */
export async function findMarked({ api }: Vpp, mark: number): Promise<number[]> {
  const marked = new Map<number, number>();
  for (const table_id of (await api.classify_table_ids()).ids) {
    const [session] = await api.classify_session_dump({ table_id }).toArray();
    if (session?.opaque_index === mark)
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
