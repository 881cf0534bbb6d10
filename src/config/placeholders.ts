/** Fills in the placeholders of Calico VPP's templates, in VPP's startup text, its exec script and the hooks. */
import { readFileSync } from "node:fs";
import { ignoring } from "../linux/libc.ts";
import { type Config, Problems } from "../model/settings.ts";
import { busFinder } from "../uplink/matching.ts";

const PLACEHOLDER = /__(PCI_DEVICE_ID|VPP_DATAPLANE_IF)(?:_(\d+))?__|__CPUSET_CPUS_FIRST__|__NODE_ANNOTATION:(\S+?)__/g;
/** Nothing that a shell or VPP would read as more than words. */
const PLAIN = /^[\w .,:/@+=-]*$/;

const firstCpu = (): string =>
  /\d+/.exec(ignoring(["ENOENT"], () => readFileSync("/sys/fs/cgroup/cpuset.cpus", "utf8")) ?? "")?.[0] ?? "";

export function fillPlaceholders(config: Config, annotations: Readonly<Record<string, string>> = {}): Config {
  const fill = (text: string): string =>
    text.replace(PLACEHOLDER, (whole, kind?: string, position = "0", key?: string) => {
      const name = config.uplinks[Number(position)]?.name;
      const ofUplink = name && kind === "PCI_DEVICE_ID" ? busFinder(config)(name) : name;
      const value = kind ? ofUplink : key ? annotations[key] : firstCpu();
      if (typeof value !== "string") throw new Problems([`${whole} stands for nothing on this node`]);
      if (!PLAIN.test(value)) throw new Problems([`${whole} is ${JSON.stringify(value)}, which is not plain text`]);
      return value;
    });
  const { vpp } = config;
  const hooks = Object.fromEntries(Object.entries(config.hooks).map(([name, script]) => [name, fill(script ?? "")]));
  return { ...config, hooks, vpp: { ...vpp, extraConfig: fill(vpp.extraConfig), exec: fill(vpp.exec) } };
}
