/** Reads flows out of the datapath's maps. */
import type { Flow, TranslatedFlow } from "../model/flow.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { unpack, type Value } from "./layouts.ts";
import type { Maps } from "./maps.ts";

const ECHOING: readonly number[] = [PROTOCOLS.icmp, PROTOCOLS.icmpv6];

/** `bytes` start with a `struct flow`. */
export function flowIn(bytes: Buffer): Flow {
  const fields = unpack("flow", bytes);
  // The datapath keeps an echo's id where other protocols have their ports.
  const portOf = (value: Value): number => (ECHOING.includes(Number(fields.protocol)) ? 0 : Number(value));
  return {
    protocol: Number(fields.protocol),
    source: String(fields.source),
    sourcePort: portOf(fields.source_port),
    destination: String(fields.destination),
    destinationPort: portOf(fields.destination_port),
  };
}

export function translatedFlows(maps: Maps): TranslatedFlow[] {
  const flows: TranslatedFlow[] = [];
  for (const [key, value] of maps.get("translations").entries()) {
    const { is_reply, closed } = unpack("translation", value);
    if (!is_reply && !closed) flows.push({ ...flowIn(key), to: flowIn(value) });
  }
  return flows;
}
