import { createHash } from "node:crypto";
import type { SwInterfaceDetails } from "../../vpp-api/generated/interface.ts";
import { IfStatusFlags } from "../../vpp-api/generated/types.ts";
import type { Dump, Init, VppClient } from "../../vpp-api/index.ts";
import { formatMac } from "../../vpp-api/index.ts";
import { TABLE_LAYOUT } from "../flow/generated/layouts.ts";
import { type Api, OPERATIONS, PLUGIN_OPERATIONS } from "./api.ts";
import { type Feature, HOST_PATH } from "./features.ts";
import { ignoringRefusal } from "./wire.ts";

/** An interface is ours if its tag starts so. The tag goes on last, so it also says that creation finished. */
export const TAG = "tapwright";

export interface VppInterface {
  readonly sw_if_index: number;
  readonly tag: string;
  readonly mtu: number;
  readonly up: boolean;
  readonly mac: string;
  /** Whether it is a tap or a tun. */
  readonly isTap: boolean;
}

const describe = ({
  sw_if_index,
  tag,
  mtu,
  flags,
  l2_address,
  interface_dev_type,
}: SwInterfaceDetails): VppInterface => ({
  sw_if_index,
  tag,
  mtu: mtu[1] || mtu[2] || (mtu[0] ?? 0),
  up: (flags & IfStatusFlags.IF_STATUS_API_FLAG_ADMIN_UP) !== 0,
  mac: formatMac(l2_address),
  isTap: interface_dev_type === "tap",
});

const PLUGIN_REMEDY =
  "Run `tapwright build-plugin` where VPP runs, or give the VPP manager the same release of tapwright as the agent.";

/** One connection to one VPP process, with the interface indexes that belong to it. */
export class Vpp {
  readonly api: Api;
  readonly client: VppClient;
  /** Our interfaces by name, as of the last `readInterfaces`. */
  readonly interfaces = new Map<string, VppInterface>();
  /** The interfaces that were made and have no route yet. A route from before one looks right in a dump, but drops. */
  readonly unrouted = new Set<string>();
  /** The names that ports had before they were adopted, by index. VPP's error counters keep those. */
  readonly firstNames = new Map<number, string>();
  /** The interfaces that this session has known, and that someone else has deleted. */
  readonly vanished = new Set<string>();
  /** What this VPP runs without, in words for `status`. */
  readonly warnings = new Set<string>();
  readonly #names = new Map<number, string>();
  #generation = 0;
  #interfacesDigest: string | undefined;

  constructor(client: VppClient) {
    this.client = client;
    this.api = client.service(OPERATIONS);
  }

  /** Returns every reason why this VPP cannot serve the agent at all. A plugin that is not installed is one. */
  async problems(): Promise<string[]> {
    const absent = Object.entries(HOST_PATH.plugins).flatMap(([plugin, operations]) => {
      const lines = this.client.incompatibilities(operations);
      const hasNone = Object.entries(operations).every(
        (entry) => this.client.incompatibilities(Object.fromEntries([entry])).length > 0,
      );
      return plugin && hasNone
        ? `VPP lacks ${plugin}_plugin.so (${lines[0]}). Install vpp-plugin-core, or correct vpp.pluginPath.`
        : [];
    });
    if (absent.length > 0) return absent;
    const { name, since } = HOST_PATH;
    const lacks = (await this.#lacksOf(HOST_PATH)).map(
      (lack) => `${lack}. For ${name}, tapwright needs stock VPP ${since} or later.`,
    );
    const misfit = await this.pluginMisfit();
    return misfit ? [...lacks, `${misfit}. ${PLUGIN_REMEDY}`] : lacks;
  }

  /** Says why the agent cannot write this VPP's tables, if it cannot. */
  async pluginMisfit(): Promise<string | undefined> {
    const { tapwright } = PLUGIN_OPERATIONS;
    const lacking = this.client.incompatibilities(tapwright);
    if (lacking.length === 0 && (await this.api.tapwright_info()).table_layout === TABLE_LAYOUT) return undefined;
    const [{ version }, { reply }] = await Promise.all([
      this.api.show_version(),
      this.api.cli_inband({ cmd: "show log" }),
    ]);
    if (
      Object.entries(tapwright).some((entry) => this.client.incompatibilities(Object.fromEntries([entry])).length === 0)
    )
      return `the tapwright_plugin.so that VPP ${version} has loaded is of another release of tapwright`;
    const refusal = /Plugin tapwright_plugin\S* (version mismatch.*)|(undefined symbol.*)/.exec(reply);
    return `VPP ${version} has not loaded tapwright_plugin.so${refusal ? ` (${refusal[0].trim()})` : ""}`;
  }

  /** Says why this VPP cannot give a feature that a node can run without, if it cannot. */
  async whyNot(feature: Feature): Promise<string | undefined> {
    const [lack] = await this.#lacksOf(feature);
    if (
      !lack &&
      feature.encrypts &&
      !/openssl|ipsecmb/.test((await this.api.cli_inband({ cmd: "show crypto engines" })).reply)
    )
      return `this VPP cannot serve ${feature.name}, since it has no crypto engine for them. Install vpp-crypto-engines.`;
    return (
      lack &&
      `this VPP cannot serve ${feature.name}, which need VPP ${feature.since}: ${lack}. Upgrade VPP, or set dataplane: ebpf.`
    );
  }

  async #lacksOf({ plugins, nodes }: Feature): Promise<string[]> {
    const messages = Object.values(plugins).flatMap((operations) => this.client.incompatibilities(operations));
    if (messages.length > 0) return messages;
    const find = (node_name: string): Promise<unknown> =>
      ignoringRefusal(["NO_SUCH_NODE"], this.api.get_node_index({ node_name }));
    const found = await Promise.all(nodes.map(find));
    return nodes.flatMap((node, position) => (found[position] ? [] : `VPP has no node ${node}`));
  }

  /** This changes whenever `interfaces` does. */
  get generation(): string {
    return String(this.#generation);
  }

  /** Digests a dump without decoding it. `skip` leaves out so many bytes at the start of each row. */
  async digest<A, B>(dump: Dump<A, B>, request?: Init<A>, skip = 0): Promise<string> {
    const hash = createHash("sha1");
    await this.client.rawRows(dump, request, (bytes) => hash.update(skip ? bytes.subarray(skip) : bytes));
    return hash.digest("hex");
  }

  /** Digests a dump together with the state of the interfaces, to which its rows refer by index. */
  async fingerprint<A, B>(dump: Dump<A, B>, request?: Init<A>, skip = 0): Promise<string> {
    return `${this.generation} ${await this.digest(dump, request, skip)}`;
  }

  /** Brings `interfaces` up to date. Most kinds name their interface by index, so a pass does this first. */
  async readInterfaces(): Promise<void> {
    const digest = await this.digest(OPERATIONS.sw_interface_dump, {});
    if (digest === this.#interfacesDigest) return;
    const missing = new Set(this.interfaces.keys());
    for await (const details of this.api.sw_interface_dump()) {
      if (!details.tag.startsWith(TAG)) continue;
      missing.delete(details.interface_name);
      this.#note(details);
    }
    for (const name of missing) {
      this.vanished.add(name);
      this.forget(name);
    }
    this.#interfacesDigest = digest;
  }

  /** Reads one of our interfaces afresh, and leaves `interfaces` as it is. */
  async readInterface(name: string): Promise<VppInterface | undefined> {
    const { sw_if_index } = this.interfaces.get(name) ?? {};
    const [details] = sw_if_index === undefined ? [] : await this.api.sw_interface_dump({ sw_if_index }).toArray();
    return details?.interface_name === name ? describe(details) : undefined;
  }

  /** Returns our interfaces whose tags start with `prefix`, each with the rest of its tag. */
  tagged(prefix: string): { name: string; rest: string }[] {
    const found = [];
    for (const [name, { tag }] of this.interfaces)
      if (tag.startsWith(prefix)) found.push({ name, rest: tag.slice(prefix.length) });
    return found;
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

  /** Gives a new interface its name, and the tag by which it is known as ours. */
  async adopt(sw_if_index: number, name: string, tag: string): Promise<void> {
    await this.api.sw_interface_set_interface_name({ sw_if_index, name });
    await this.adoptNamed(sw_if_index, name, tag);
  }

  /** This is `adopt` for an interface that has its name already. A sub-interface cannot be given another. */
  async adoptNamed(sw_if_index: number, name: string, tag: string): Promise<void> {
    await this.api.sw_interface_tag_add_del({ is_add: true, sw_if_index, tag });
    this.unrouted.add(name);
    for await (const details of this.api.sw_interface_dump({ sw_if_index })) this.#note(details);
  }

  forget(name: string): void {
    const { sw_if_index = -1 } = this.interfaces.get(name) ?? {};
    if (this.#names.get(sw_if_index) === name) this.#names.delete(sw_if_index);
    this.interfaces.delete(name);
    this.#changed();
  }

  /** Indexes by name, ours or not: finds what a creation that was cut short left behind. */
  async find(name: string): Promise<number | undefined> {
    const rows = await this.api.sw_interface_dump({ name_filter_valid: true, name_filter: name }).toArray();
    return rows.find(({ interface_name }) => interface_name === name)?.sw_if_index;
  }

  #note(details: SwInterfaceDetails): void {
    const { interface_name: name, sw_if_index } = details;
    this.forget(name);
    this.interfaces.set(name, describe(details));
    this.#names.set(sw_if_index, name);
  }

  #changed(): void {
    this.#generation++;
    this.#interfacesDigest = undefined;
  }
}
