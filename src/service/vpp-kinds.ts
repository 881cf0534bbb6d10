/** cnat's source addresses and its nodes on links, and the ports whose packets go through the loop. */

import { CnatSnatPolicyFlags } from "../../vpp-api/generated/types.ts";
import { FAMILIES, type Family, familyOf, fromBytes, toBytes } from "../model/address.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { OPERATIONS } from "../vpp/api.ts";
import { into } from "../vpp/hop.ts";
import { toFibPath } from "../vpp/paths.ts";
import type { Vpp } from "../vpp/session.ts";
import { askInBatches, ignoringRefusal, NONE } from "../vpp/wire.ts";

export const sourceAddress = defineKind<{ table: number; address: string }>(
  "vpp-source-address",
  ({ table, address }) => `IPv${familyOf(address)} in table ${table}`,
);
export const steered = defineKind<{ link: string; family: Family; gate: string | undefined }>(
  "vpp-steering",
  ({ link, family }) => `IPv${family} on ${link}`,
);

const ARCS = { lookup: "unicast", input: "unicast", output: "output", writeback: "output" } as const;
type CnatNode = keyof typeof ARCS;

/** These of cnat's nodes see a link's packets, in both families. */
export const cnatNodes = defineKind<{ link: string; nodes: readonly CnatNode[] }>("vpp-cnat-nodes", ({ link }) => link);

/** cnat makes the session for a flow's answers as its first packet leaves by such a link. */
export const notesWayBack = (link: string): Resource => cnatNodes({ link, nodes: ["writeback"] });

/** This comes before the routes, or a flow could pass a link unseen. VPP cannot list features: see `features`. */
export function cnatNodeHandler(vpp: Vpp): Handler {
  type Spec = Parameters<typeof cnatNodes>[0];
  const { api } = vpp;
  type Feature = { sw_if_index: number; arc_name: string; feature_name: string };
  const featuresOf = ({ link, nodes }: Spec): Feature[] =>
    nodes.flatMap((node) =>
      FAMILIES.map((family) => ({
        sw_if_index: vpp.index(link),
        arc_name: `ip${family}-${ARCS[node]}`,
        feature_name: `cnat-${node}-ip${family}`,
      })),
    );
  /**
   * VPP calls every feature of an arc enabled on a link whose index is beyond all that the arc has been used with. That
   * happens to the output arc. Its last node is never enabled, and so shows whether an answer can be believed.
   */
  const isOn = async (feature: Feature): Promise<boolean> => {
    const control = feature.arc_name.endsWith("output") ? [{ ...feature, feature_name: "interface-output" }] : [];
    const [asked, last] = await Promise.all([feature, ...control].map((each) => api.feature_is_enabled(each)));
    return asked?.is_enabled === true && !last?.is_enabled;
  };
  const read = async (spec: Spec): Promise<Spec | undefined> =>
    vpp.interfaces.has(spec.link) && (await Promise.all(featuresOf(spec).map(isOn))).every(Boolean) ? spec : undefined;
  // VPP would run a node twice that is turned on twice.
  const turn = (enable: boolean) => (spec: Spec) =>
    Promise.all(
      featuresOf(spec).map(async (feature) => {
        if ((await isOn(feature)) !== enable) await api.feature_enable_disable({ ...feature, enable });
      }),
    );
  return handle(cnatNodes, {
    list: async (wanted) => (await askInBatches([...wanted], read)).flatMap((each) => each ?? []),
    get: read,
    create: turn(true),
    remove: vpp.unlessGone(turn(false)),
    showCommand: ({ link }) => `vppctl show interface features ${link}`,
  });
}

/**
 * cnat names a table by its place in VPP's pool, which no message gives. A dump lists the pool in order, but for the
 * IPv6 link-local tables. Ours are made before any of those and never removed, and the reading checks the result.
 */
export function sourceAddresses({ api }: Vpp): Handler {
  type Spec = Parameters<typeof sourceAddress>[0];
  const set = async ({ table, address }: Spec): Promise<unknown> => {
    const family = familyOf(address);
    const rows = (await api.ip_table_dump().toArray()).filter((row) => row.table.is_ip6 === (family === 6));
    return api.cnat_set_snat_addresses_v2({
      fwd_fib_index: rows.findIndex((row) => row.table.table_id === table),
      [`snat_ip${family}`]: toBytes(address),
      sw_if_index: NONE,
      flags: CnatSnatPolicyFlags.CNAT_SNAT_POLICY_F_NO_CLIENT,
    });
  };
  return handle(sourceAddress, {
    async list(wanted) {
      const rows = await api.cnat_snat_addresses_dump().toArray();
      return [...wanted].flatMap(({ table, address }) => {
        const family = familyOf(address);
        const row = rows.find((each) => each[`fwd_table_id${family}`] === table);
        return row ? { table, address: fromBytes(row[`snat_ip${family}`]) } : [];
      });
    },
    create: set,
    update: set,
    // It could go only with the other family's, and does nothing while no packet is sent to its table.
    remove: () => {},
    showCommand: () => "vppctl show cnat snat-policy",
    serial: true,
  });
}

export function steerings(vpp: Vpp): Handler {
  type Spec = Parameters<typeof steered>[0];
  const { api } = vpp;
  const port = ({ link, family }: Spec) => ({ sw_if_index: vpp.index(link), is_ip6: family === 6 });
  const remove = (spec: Spec): Promise<unknown> => ignoringRefusal(["INVALID_VALUE"], api.l3xc_del(port(spec)));
  /** Returns the gate of each link that has an entry. The dump calls every entry IPv4, so it shows no more than that. */
  const readGates = async (sw_if_index: number): Promise<Map<string, string | undefined>> => {
    const gates = new Map<string, string | undefined>();
    for await (const { l3xc } of api.l3xc_dump({ sw_if_index })) {
      const link = vpp.name(l3xc.sw_if_index);
      if (link) gates.set(link, vpp.name(l3xc.paths[0]?.sw_if_index ?? NONE));
    }
    return gates;
  };
  const isOn = async ({ link, family }: Omit<Spec, "gate">): Promise<boolean> => {
    const feature = {
      sw_if_index: vpp.index(link),
      arc_name: `ip${family}-unicast`,
      feature_name: `l3xc-input-ip${family}`,
    };
    return (await api.feature_is_enabled(feature)).is_enabled;
  };
  const thoseOn = async (places: readonly Spec[]): Promise<Spec[]> => {
    const answers = await askInBatches(places, isOn);
    return places.filter((_, position) => answers[position]);
  };
  return handle(steered, {
    async list() {
      const gates = [...(await readGates(NONE))];
      return thoseOn(gates.flatMap(([link, gate]) => FAMILIES.map((family) => ({ link, family, gate }))));
    },
    async get({ link, family }) {
      const gates = vpp.interfaces.has(link) ? await readGates(vpp.index(link)) : undefined;
      return gates?.has(link) && (await isOn({ link, family })) ? { link, family, gate: gates.get(link) } : undefined;
    },
    // No command turns the feature off by itself. It goes only with its entry or its interface, and both show here.
    fingerprint: () => vpp.fingerprint(OPERATIONS.l3xc_dump, { sw_if_index: NONE }),
    // An entry outlives its interface, and would keep the next one with that index from getting the feature.
    create: (spec) =>
      Promise.all([
        remove(spec),
        api.l3xc_update({
          l3xc: { ...port(spec), paths: [toFibPath(vpp, into(spec.gate ?? "", spec.family), spec.family)] },
        }),
      ]),
    remove: vpp.unlessGone(remove),
    showCommand: () => "vppctl show l3xc",
  });
}
