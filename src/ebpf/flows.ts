/** Reads flows out of the datapath's maps. */
import type { Flow, TranslatedFlow } from "../model/flow.ts";
import { unpack } from "./layouts.ts";
import type { Maps } from "./maps.ts";

/** `bytes` start with a `struct flow`. */
export function flowIn(bytes: Buffer): Flow {
  const fields = unpack("flow", bytes);
  return {
    protocol: Number(fields.protocol),
    source: String(fields.source),
    sourcePort: Number(fields.source_port),
    destination: String(fields.destination),
    destinationPort: Number(fields.destination_port),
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
