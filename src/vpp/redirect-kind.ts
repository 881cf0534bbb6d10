/** Where punted packets go. A redirect marks them as VPP's own, so that they lose no TTL and IPv6 may be fragmented. */
import { FAMILIES, type Family } from "../model/address.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { fromFibPath, type Path, toFibPath } from "./paths.ts";
import { ipWord } from "./route-kinds.ts";
import type { Vpp } from "./session.ts";
import { af, NONE } from "./wire.ts";

export interface PuntRedirect {
  /** Where the packet came in. Absent for everywhere else. */
  readonly from: string | undefined;
  readonly family: Family;
  readonly path: Path;
}

export const puntRedirect = defineKind<PuntRedirect>(
  "vpp-punt-redirect",
  ({ from, family }) => `IPv${family} from ${from ?? "anywhere"}`,
);

export function puntRedirects(vpp: Vpp): Handler {
  const { api } = vpp;
  const change = (is_add: boolean) => (spec: PuntRedirect) =>
    api.add_del_ip_punt_redirect_v2({
      is_add,
      punt: {
        rx_sw_if_index: spec.from === undefined ? NONE : vpp.index(spec.from),
        af: af(spec.family),
        paths: is_add ? [toFibPath(vpp, spec.path, spec.family)] : [],
      },
    });
  const read = async (family: Family): Promise<PuntRedirect[]> => {
    const rows = await api.ip_punt_redirect_v2_dump({ sw_if_index: NONE, af: af(family) }).toArray();
    return rows.flatMap(({ punt: { rx_sw_if_index, paths } }) => {
      const from = vpp.name(rx_sw_if_index);
      return paths[0] && (from || rx_sw_if_index === NONE) ? { from, family, path: fromFibPath(vpp, paths[0]) } : [];
    });
  };
  return handle(puntRedirect, {
    list: async () => (await Promise.all(FAMILIES.map(read))).flat(),
    create: change(true),
    remove: change(false),
    showCommand: ({ family }) => `vppctl show ${ipWord(family)} punt redirect`,
  });
}
