import { MssClampDir } from "../../vpp-api/generated/types.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { Vpp } from "../vpp/session.ts";
import { NONE } from "../vpp/wire.ts";

/**
 * Lowers the MSS that IPv6 connections announce as they are sent to `link`. Nothing wants one, so any on our links is
 * removed. The kind stays because `verify --json` has been released with its name.
 */
export const mssClamp = defineKind<{ link: string; mss: number }>("vpp-mss-clamp", ({ link }) => link);

export function mssClamps(vpp: Vpp): Handler {
  const change = (ipv6_direction: number) => (spec: { link: string; mss: number }) =>
    vpp.api.mss_clamp_enable_disable({ sw_if_index: vpp.index(spec.link), ipv6_mss: spec.mss, ipv6_direction });
  return handle(mssClamp, {
    async list() {
      const rows = await vpp.api.mss_clamp_get({ sw_if_index: NONE }).toArray();
      return rows.flatMap(({ sw_if_index, ipv6_mss: mss, ipv6_direction }) => {
        const link = vpp.name(sw_if_index);
        return link && ipv6_direction === MssClampDir.MSS_CLAMP_DIR_TX ? { link, mss } : [];
      });
    },
    create: change(MssClampDir.MSS_CLAMP_DIR_TX),
    remove: change(MssClampDir.MSS_CLAMP_DIR_NONE),
    showCommand: () => "vppctl show interface tcp-mss-clamp",
  });
}
