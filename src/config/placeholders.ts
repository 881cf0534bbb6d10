/** Fills in the placeholders of Calico VPP's templates, in VPP's startup text, its exec script and the hooks. */
import { readFileSync } from "node:fs";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";

const PLACEHOLDER = /__(PCI_DEVICE_ID|VPP_DATAPLANE_IF)(?:_(\d+))?__|__CPUSET_CPUS_FIRST__|__NODE_ANNOTATION:(\S+?)__/g;
/** Nothing that a shell or VPP would read as more than words. */
const PLAIN = /^[\w .,:/@+=-]*$/;

/** The process's own list follows its cpuset under either version of cgroups, and is never empty. */
const firstCpu = (): string | undefined =>
  /^Cpus_allowed_list:\s+(\d+)/m.exec(readFileSync("/proc/self/status", "utf8"))?.[1];

/** What only the node and the cluster can tell. */
export interface PlaceholderValues {
  busOf(uplink: string): string;
  readonly annotations?: Readonly<Record<string, string>> | undefined;
}

export function fillPlaceholders(settings: Settings, values: PlaceholderValues): Settings {
  const { annotations = {} } = values;
  const fill = (text: string): string =>
    text.replace(PLACEHOLDER, (whole, kind?: string, position = "0", key?: string) => {
      const name = settings.uplinks[Number(position)]?.name;
      const ofUplink = name && kind === "PCI_DEVICE_ID" ? values.busOf(name) : name;
      const value = kind ? ofUplink : key ? annotations[key] : firstCpu();
      if (typeof value !== "string") throw new Problems([`${whole} stands for nothing on this node`]);
      if (!PLAIN.test(value)) throw new Problems([`${whole} is ${JSON.stringify(value)}, which is not plain text`]);
      return value;
    });
  const { vpp } = settings;
  const hooks = Object.fromEntries(Object.entries(settings.hooks).map(([name, script]) => [name, fill(script ?? "")]));
  return { ...settings, hooks, vpp: { ...vpp, extraConfig: fill(vpp.extraConfig), exec: fill(vpp.exec) } };
}
