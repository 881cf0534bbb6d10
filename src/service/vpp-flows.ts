/** Reads the flows that cnat has translated. */
import type { Flow, TranslatedFlow } from "../model/flow.ts";
import type { Vpp } from "../vpp/session.ts";
import { fromAddress } from "../vpp/wire.ts";

const IS_RETURN = 1 << 4;

/** cnat sends a session's ports in the machine's byte order, and not in the network's. */
const swapped = (port = 0): number => ((port & 0xff) << 8) | (port >> 8);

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
      sourcePort: swapped(port[client]),
      destination: addresses[server] ?? "",
      destinationPort: swapped(port[server]),
    });
  }
  return [...sent].flatMap(([timestamp, flow]) => {
    const to = answered.get(timestamp);
    const isTranslated = to && (to.destination !== flow.destination || to.destinationPort !== flow.destinationPort);
    return isTranslated ? { ...flow, to } : [];
  });
}
