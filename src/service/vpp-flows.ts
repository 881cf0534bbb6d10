/** Reads the flows that cnat has translated. */
import type { Flow, TranslatedFlow } from "../model/flow.ts";
import type { Vpp } from "../vpp/session.ts";
import { fromAddress } from "../vpp/wire.ts";

const IS_RETURN = 1 << 4;

/** cnat has a session for each direction of a flow, keyed as its packets arrive, and the two share a timestamp. */
export async function translatedFlows({ api }: Vpp): Promise<TranslatedFlow[]> {
  const [sent, answered] = [new Map<number, Flow>(), new Map<number, Flow>()];
  for (const { session } of await api.cnat_session_dump().toArray()) {
    const { addr, port, ip_proto: protocol } = session.tuple;
    const isReturn = (session.flags & IS_RETURN) !== 0;
    const [client, server] = isReturn ? [1, 0] : [0, 1];
    const addresses = addr.map(fromAddress);
    (isReturn ? answered : sent).set(session.ts_index, {
      protocol,
      source: addresses[client] ?? "",
      sourcePort: port[client] ?? 0,
      destination: addresses[server] ?? "",
      destinationPort: port[server] ?? 0,
    });
  }
  return [...sent].flatMap(([timestamp, flow]) => {
    const to = answered.get(timestamp);
    const isTranslated = to && (to.destination !== flow.destination || to.destinationPort !== flow.destinationPort);
    return isTranslated ? { ...flow, to } : [];
  });
}
