/** Classifier chains and the two places where they hang. */
import { FAMILIES, type Family } from "../../model/address.ts";
import { defineKind, type Handler, handle } from "../../reconcile/kind.ts";
import type { Vpp } from "../session.ts";
import { ignoringRefusal, NONE } from "../wire.ts";
import {
  type Chain,
  createChain,
  deleteChain,
  type Exits,
  findMarked,
  isMarked,
  PASS,
  readChain,
  updateChain,
} from "./chain.ts";
import { ETHERNET_HEADER } from "./match.ts";

export interface Filter extends Chain {
  /** Whatever leaves by `link`, or everything that is punted. */
  readonly place: "output" | "punt";
  readonly family: Family;
  readonly link: string | undefined;
}

export const vppFilter = defineKind<Filter>(
  "vpp-filter",
  ({ place, family, link }) => `IPv${family} ${place}${link ? ` on ${link}` : ""}`,
);

const NODES = { output: "outacl", punt: "punt-acl" } as const;
const MARKS = { output: 0x74770200, punt: 0x74770300 } as const;

class Filters {
  readonly #vpp: Vpp;
  readonly #exits = new Map<string, Promise<Exits>>();
  /** Where each family's output filter was last found. */
  readonly #outputs = new Map<Family, number>();

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  async read(spec: Filter): Promise<Filter[]> {
    const first = await this.#find(spec);
    const chain = first === NONE ? undefined : await readChain(this.#vpp, first, await this.#exitsOf(spec));
    return chain && (await this.#isHanging(spec))
      ? [{ ...spec, lookups: chain.lookups, otherwise: chain.otherwise }]
      : [];
  }

  async put(spec: Filter, current?: Filter): Promise<void> {
    const old = await this.#find(spec);
    const effects = {
      exits: await this.#exitsOf(spec),
      mark: MARKS[spec.place] + spec.family,
      // On output the buffer starts at the Ethernet header, and the nodes that a match leads to expect IP.
      advance: spec.place === "output" ? ETHERNET_HEADER : 0,
    };
    if (current && (await updateChain(this.#vpp, old, { current, wanted: spec }, effects))) return;
    this.#outputs.clear();
    const first = await createChain(this.#vpp, spec, effects);
    // Sent in one write, so that no packet falls between the two.
    await Promise.all([
      old === NONE ? undefined : ignoringRefusal(["NO_SUCH_TABLE"], this.#hang(spec, old, false)),
      this.#hang(spec, first, true),
    ]);
    if (old !== NONE && old !== first) await deleteChain(this.#vpp, old);
  }

  async remove(spec: Filter): Promise<void> {
    const old = await this.#find(spec);
    if (old === NONE) return;
    await this.#hang(spec, old, false);
    await deleteChain(this.#vpp, old);
  }

  #exitsOf({ place, family }: Filter): Promise<Exits> {
    const node_name = `ip${family}-${NODES[place]}`;
    const exit = async (name: string): Promise<number> =>
      (await this.#vpp.api.add_node_next({ node_name, next_name: `ip${family}-${name}` })).next_index;
    const ask = async (): Promise<Exits> => ({
      pass: PASS,
      drop: await exit("drop"),
      punt: await exit("punt"),
      local: await exit("local"),
    });
    if (!this.#exits.has(node_name)) this.#exits.set(node_name, ask());
    return this.#exits.get(node_name) as Promise<Exits>;
  }

  async #find({ place, family, link = "" }: Filter): Promise<number> {
    const { api } = this.#vpp;
    if (place === "punt") return (await api.punt_acl_get())[`ip${family}_table_index`];
    return this.#vpp.interfaces.has(link) ? this.#findOutput(family) : NONE;
  }

  /** VPP does not report an interface's output table. There is one such filter in each family, known by its mark. */
  async #findOutput(family: Family): Promise<number> {
    const mark = MARKS.output + family;
    const known = this.#outputs.get(family) ?? NONE;
    if (known !== NONE && (await isMarked(this.#vpp, known, mark))) return known;
    const [first = NONE] = await findMarked(this.#vpp, mark);
    this.#outputs.set(family, first);
    return first;
  }

  async #isHanging({ place, family, link = "" }: Filter): Promise<boolean> {
    if (place === "punt") return true;
    const arc_name = `ip${family}-output`;
    const request = { sw_if_index: this.#vpp.index(link), arc_name, feature_name: `ip${family}-${NODES[place]}` };
    return (await this.#vpp.api.feature_is_enabled(request)).is_enabled;
  }

  #hang({ place, family, link = "" }: Filter, first: number, is_add: boolean): Promise<unknown> {
    const { api } = this.#vpp;
    const tables = {
      ip4_table_index: family === 4 ? first : NONE,
      ip6_table_index: family === 6 ? first : NONE,
      is_add,
    };
    if (place === "punt") return api.punt_acl_add_del(tables);
    return api.output_acl_set_interface({ ...tables, l2_table_index: NONE, sw_if_index: this.#vpp.index(link) });
  }
}

export function vppFilters(vpp: Vpp): Handler {
  const filters = new Filters(vpp);
  // VPP cannot list filters, so each place where one may be left over is looked at too.
  const places = FAMILIES.map(
    (family): Filter => ({ place: "punt", family, link: undefined, lookups: [], otherwise: "pass" }),
  );
  return handle(vppFilter, {
    async list(wanted) {
      const all = new Map([...places, ...wanted].map((spec) => [vppFilter.key(spec), spec]));
      return (await Promise.all([...all.values()].map((spec) => filters.read(spec)))).flat();
    },
    get: async (spec) => (await filters.read(spec))[0],
    create: (spec) => filters.put(spec),
    update: (spec, current) => filters.put(spec, current),
    remove: (spec) => filters.remove(spec),
    showCommand: () => "vppctl show classify tables verbose",
    serial: true,
  });
}
