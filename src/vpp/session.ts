import type { SwInterfaceDetails } from "../../vpp-api/generated/interface.ts";
import type { VppClient } from "../../vpp-api/index.ts";
import { type Api, CORE_OPERATIONS, OPERATIONS, PLUGIN_OPERATIONS } from "./api.ts";

/** An interface is ours if its tag starts so. The tag goes on last, so it also says that creation finished. */
export const TAG = "tapwright";

/** One connection to one VPP process, with the interface indexes that belong to it. */
export class Vpp {
  readonly api: Api;
  readonly client: VppClient;
  /** Ours, by name, as of the last `readInterfaces`. */
  readonly interfaces = new Map<string, SwInterfaceDetails>();
  /** Made, and not yet given a route. A route from before such an interface looks right in a dump, but drops. */
  readonly unrouted = new Set<string>();
  /** Every name that this session has made an interface under. */
  readonly made = new Set<string>();
  readonly #names = new Map<number, string>();

  constructor(client: VppClient) {
    this.client = client;
    this.api = client.service(OPERATIONS);
  }

  /** Every reason why this VPP cannot serve the agent. */
  problems(): string[] {
    const mismatch = (line: string): string => `${line}. tapwright needs stock VPP 26.06.`;
    const plugins = Object.entries(PLUGIN_OPERATIONS).flatMap(([plugin, operations]) => {
      const lines = this.client.incompatibilities(operations);
      if (!lines.some((line) => line.startsWith("VPP has no"))) return lines.map(mismatch);
      return `VPP lacks ${plugin}_plugin.so (${lines[0]}). Install vpp-plugin-core 26.06, or correct vpp.pluginPath.`;
    });
    return [...this.client.incompatibilities(CORE_OPERATIONS).map(mismatch), ...plugins];
  }

  async readInterfaces(): Promise<void> {
    const all = await this.api.sw_interface_dump().toArray();
    this.interfaces.clear();
    this.#names.clear();
    for (const details of all) if (details.tag.startsWith(TAG)) this.#note(details);
  }

  index(name: string): number {
    const details = this.interfaces.get(name);
    if (!details) throw new Error(`VPP has no interface ${name}`);
    return details.sw_if_index;
  }

  /** For removing what hangs on an interface. A tunnel goes first, and takes that along. */
  unlessGone<Spec extends { link: string }>(remove: (spec: Spec) => Promise<unknown>): (spec: Spec) => unknown {
    return (spec) => this.interfaces.has(spec.link) && remove(spec);
  }

  /** Absent for an interface that is not ours. */
  name(index: number): string | undefined {
    return this.#names.get(index);
  }

  /** Finishes a new interface. VPP segments for it whatever it cannot take whole. */
  async adopt(sw_if_index: number, name: string, tag: string, segments = true): Promise<void> {
    if (segments) await this.api.feature_gso_enable_disable({ sw_if_index, enable_disable: true });
    await this.api.sw_interface_set_interface_name({ sw_if_index, name });
    await this.api.sw_interface_tag_add_del({ is_add: true, sw_if_index, tag });
    this.unrouted.add(name);
    this.made.add(name);
    for await (const details of this.api.sw_interface_dump({ sw_if_index })) this.#note(details);
  }

  forget(name: string): void {
    this.#names.delete(this.interfaces.get(name)?.sw_if_index ?? -1);
    this.interfaces.delete(name);
  }

  /** Indexes by name, ours or not: finds what a creation that was cut short left behind. */
  async find(name: string): Promise<number | undefined> {
    const rows = await this.api.sw_interface_dump({ name_filter_valid: true, name_filter: name }).toArray();
    return rows.find(({ interface_name }) => interface_name === name)?.sw_if_index;
  }

  #note(details: SwInterfaceDetails): void {
    this.interfaces.set(details.interface_name, details);
    this.#names.set(details.sw_if_index, details.interface_name);
  }
}
