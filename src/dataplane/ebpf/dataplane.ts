/** The eBPF dataplane: its kinds in order, around one set of pinned programs and maps. */

import { BpfCore } from "../../ebpf/core.ts";
import { Hooks } from "../../ebpf/hook-kind.ts";
import { Maps } from "../../ebpf/maps.ts";
import { Migration } from "../../ebpf/migration.ts";
import type { Pins } from "../../ebpf/pins.ts";
import { adoptionHandler } from "../../flow/adoption.ts";
import type { AnswerGate, TakeAnswer } from "../../flow/answers.ts";
import type { FlowStore } from "../../flow/records.ts";
import { conntrackSysctl, sysctls } from "../../linux/forwarding.ts";
import { linuxNeighbours, linuxRoutes } from "../../linux/kinds.ts";
import { openingRules } from "../../linux/netfilter/firewall-openings.ts";
import { masqueradeRules } from "../../linux/netfilter/masquerade.ts";
import { sourceCheckRules } from "../../linux/netfilter/source-rules.ts";
import type { Link } from "../../linux/netlink/link.ts";
import { podBandwidths } from "../../linux/pod/bandwidth.ts";
import type { NodeView } from "../../model/node.ts";
import type { CompiledPolicy } from "../../model/policy.ts";
import { networkVeths, networkVethsUp, promiscuousUplinks } from "../../network/ebpf.ts";
import { networkHandlers } from "../../network/tables.ts";
import { TUNNEL, vxlanAddresses, vxlanDevices, vxlanLinks } from "../../peer/ebpf-device.ts";
import { ShortcutLease, shortcutHandler } from "../../peer/ebpf-shortcut.ts";
import { lackOfWireguard, WIREGUARD, wireguardDevices, wireguardLinks } from "../../peer/ebpf-wireguard.ts";
import { fenceHandlers } from "../../peer/fence.ts";
import { deviceHandlers } from "../../pod/carried-settings.ts";
import { podVeths, podVethsUp } from "../../pod/ebpf-veth.ts";
import type { Stage } from "../../reconcile/kind.ts";
import { handoverHandlers } from "../../service/handover.ts";
import type { Diagnosis } from "../contract/diagnosis.ts";
import type { Dataplane, Health } from "../contract/lifecycle.ts";
import { NOTHING_TO_MIRROR } from "../contract/mirror.ts";
import type { ResourceBuilder } from "../contract/resources.ts";
import { coreHandlers } from "../core.ts";
import type { LocalNode } from "../local-node.ts";
import { holdAnswers } from "./answers.ts";
import { ebpfDiagnosis } from "./diagnosis.ts";
import { devices, tailCalls } from "./node-maps.ts";
import { EbpfResourceBuilder } from "./resources.ts";

export interface Datapath {
  readonly pins: Pins | undefined;
  /** The pins that only the programs which are being replaced use. */
  readonly obsolete: readonly string[];
  /** Whether the table of flows has yet to be told of those that are older than it. */
  readonly hasNewFlows: boolean;
  /** This says why the fragment program is not loaded, if it is not. */
  readonly withoutFragments: string | undefined;
}

const NO_MEMIF = "this node runs the eBPF dataplane, and memif needs VPP. Schedule the pod on a VPP node.";

export class EbpfDataplane implements Dataplane {
  readonly name = "ebpf";
  readonly stages: readonly Stage[];
  readonly tables: BpfCore;
  readonly flows: FlowStore;
  readonly replaceableDrivers = [];
  readonly diagnosis: Diagnosis;
  readonly mirror = NOTHING_TO_MIRROR;
  /** The programs run in the kernel, for each packet. */
  readonly stall = undefined;
  readonly #datapath: Datapath;
  readonly #local: LocalNode;
  readonly #maps: Maps;
  readonly #pinned: string[];
  readonly #migration: Migration;
  #isNew: boolean;
  #lease: ShortcutLease | undefined;
  #uplinks: readonly Link[] = [];

  constructor(datapath: Datapath, local: LocalNode) {
    const { pins } = datapath;
    const maps = new Maps(pins);
    this.#datapath = datapath;
    this.#local = local;
    this.#maps = maps;
    const hooks = new Hooks(pins, local.ebpfRecord);
    this.#pinned = pins?.names().filter((name) => !name.startsWith("link_") && !datapath.obsolete.includes(name)) ?? [];
    this.flows = this.tables = new BpfCore(maps, pins);
    const { withoutFragments } = datapath;
    this.diagnosis = ebpfDiagnosis({ pins, maps, hooks, withoutFragments, uplinks: () => this.#uplinks });
    this.#isNew = datapath.hasNewFlows;
    this.#migration = new Migration(maps, this.flows);
    const isNew = (): boolean => this.#isNew;
    const [translations, connections] = this.#migration.handlers(isNew);
    const [wireguard, wireguardPeers] = wireguardDevices(local.key);
    const note = (before: readonly [string, string][]): void => local.ebpfRecord.noteSysctls(before);
    this.stages = [
      { name: "devices", handlers: [sysctls(note), vxlanDevices(), wireguard, podVeths(), networkVeths()] },
      // The maps are filled before a program is attached, and a device comes up only once it has its programs.
      {
        name: "maps",
        handlers: [
          devices(maps),
          ...coreHandlers(this.tables),
          ...networkHandlers(this.tables),
          shortcutHandler(maps),
          tailCalls(maps, pins),
        ],
      },
      { name: "flows", handlers: [translations, adoptionHandler(this.flows, isNew), connections] },
      { name: "programs", handlers: [hooks.handler(), sourceCheckRules(), masqueradeRules(), openingRules()] },
      {
        name: "links",
        handlers: [
          vxlanLinks(),
          vxlanAddresses(),
          wireguardLinks(),
          podVethsUp(),
          networkVethsUp(),
          promiscuousUplinks(local.records),
        ],
      },
      {
        name: "routes",
        handlers: [
          linuxNeighbours(),
          linuxRoutes(),
          ...fenceHandlers(),
          wireguardPeers,
          podBandwidths(),
          ...deviceHandlers(local.records),
        ],
      },
      { name: "handovers", handlers: [...handoverHandlers(), sysctls(note, conntrackSysctl)] },
    ];
  }

  get uplinkNames(): string[] {
    return this.#uplinks.map(({ name }) => name);
  }

  whyNot(feature: "wireguard" | "memif"): string | undefined {
    return feature === "wireguard" ? lackOfWireguard() : NO_MEMIF;
  }

  observe(node: NodeView, policy: CompiledPolicy): ResourceBuilder {
    const { host, ebpfRecord: record } = this.#local;
    const builder = new EbpfResourceBuilder(node, policy, {
      host,
      record,
      publicKey: this.#local.key.refresh(node),
      fragments: this.#datapath.withoutFragments === undefined,
    });
    this.#uplinks = builder.uplinks;
    return builder;
  }

  async start(_node: NodeView, firstPass: () => Promise<void>): Promise<"running"> {
    this.#lease = new ShortcutLease(this.#maps);
    // An agent may have been killed between a change and its announcement.
    this.tables.raiseGeneration();
    await firstPass();
    if (this.#isNew) await this.#migration.finish();
    this.#isNew = false;
    for (const name of this.#datapath.obsolete) this.#datapath.pins?.unpin(name);
    return "running";
  }

  health(): Health {
    const missing = this.#pinned.find((name) => !this.#datapath.pins?.has(name));
    return missing ? { working: false, reason: `the pin ${missing} has been removed` } : { working: true };
  }

  usesLink({ name, index }: Link): boolean {
    return (
      name === TUNNEL ||
      name === WIREGUARD ||
      this.#uplinks.some((uplink) => uplink.index === index || uplink.name === name)
    );
  }

  async holdAnswers(take: TakeAnswer): Promise<AnswerGate> {
    return holdAnswers(this.#maps, this.#datapath.pins, take);
  }

  close(): void {
    this.#lease?.close();
    this.#maps.close();
  }
}
