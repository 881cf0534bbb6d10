import { type Combined, VppStats } from "../../vpp-api/index.ts";
import type { RunPaths } from "../model/paths.ts";
import type { Sample } from "../model/sample.ts";

const WANTED = /^\/(if\/(rx|tx|drops|rx-miss|rx-error|tx-error)$|err\/|buffer-pools\/)/;

/** The segment has each interface under the name that it was made with, so `nameOf` is asked instead. */
export async function readCounters(paths: RunPaths, nameOf: (index: number) => string | undefined): Promise<Sample[]> {
  const segment = await VppStats.connect({ path: `${paths.vpp}/stats.sock` });
  const stats = await segment.read(WANTED).finally(() => segment.close());
  const ofInterfaces = (counter: string, values: readonly (number | Combined)[]): Sample[] =>
    values.flatMap((value, index) => {
      const name = nameOf(index);
      const parts: Record<string, number> =
        typeof value === "number" ? { "": value } : { _packets: value.packets, _bytes: value.bytes };
      if (!name) return [];
      return Object.entries(parts).map(([unit, count]) => ({
        name: `vpp_interface_${counter.replace("-", "_")}${unit}_total`,
        help: `VPP's ${counter} counter of an interface`,
        labels: { interface: name },
        value: count,
      }));
    });
  return [...stats].flatMap(([path, value]): Sample[] => {
    const [, group, first = "", ...rest] = path.split("/");
    const last = rest.join("/");
    if (typeof value !== "number") return group === "if" ? ofInterfaces(first, value as number[]) : [];
    if (group === "buffer-pools")
      return [{ name: "vpp_buffers", help: "Buffers in VPP's pools", labels: { pool: first, state: last }, value }];
    const help = "The counters of vppctl show errors that are not zero";
    return value > 0 ? [{ name: "vpp_node_events_total", help, labels: { node: first, reason: last }, value }] : [];
  });
}
