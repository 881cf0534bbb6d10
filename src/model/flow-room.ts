/** How many translated flows a node has room for where `maxFlows` is not set. */
import { totalmem } from "node:os";
import type { DataplaneName } from "./settings.ts";

const MEMORY_PER_FLOW = 128 * 1024;
/** VPP takes a flow's memory only when the flow starts, so it can afford more on a small node. */
const LEAST = { ebpf: 65_536, vpp: 262_144 } as const;
const MOST = 524_288;

/**
 * This follows the machine's memory and not a container's, so that the agent and the VPP manager agree. It is a power
 * of two, so that it stays the same when a new kernel reserves a little more.
 */
export function defaultFlows(dataplane: DataplaneName, memory = totalmem()): number {
  const fitting = 2 ** Math.round(Math.log2(memory / MEMORY_PER_FLOW));
  return Math.min(MOST, Math.max(LEAST[dataplane], fitting));
}
