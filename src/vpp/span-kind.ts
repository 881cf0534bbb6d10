/** Copies all that leaves by one of our links to another. VPP calls that SPAN. */
import { SpanState } from "../../vpp-api/generated/types.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { Vpp } from "./session.ts";

interface Span {
  readonly link: string;
  readonly to: string;
}

export const vppSpan = defineKind<Span>("vpp-span", ({ link, to }) => `${link} to ${to}`);

export function spans(vpp: Vpp): Handler {
  const set = (state: SpanState) => (spec: Span) =>
    vpp.api.sw_interface_span_enable_disable({
      sw_if_index_from: vpp.index(spec.link),
      sw_if_index_to: vpp.index(spec.to),
      state,
    });
  return handle(vppSpan, {
    async list() {
      const rows = await vpp.api.sw_interface_span_dump().toArray();
      return rows.flatMap(({ sw_if_index_from, sw_if_index_to }) => {
        const [link, to] = [vpp.name(sw_if_index_from), vpp.name(sw_if_index_to)];
        return link && to ? { link, to } : [];
      });
    },
    create: set(SpanState.SPAN_STATE_API_TX),
    remove: vpp.unlessGone(set(SpanState.SPAN_STATE_API_DISABLED)),
    showCommand: () => "vppctl show interface span",
  });
}
