/** The VPP dataplane: one running VPP, from the proof that it works to its status. */

import type { AnswerGate, TakeAnswer } from "../../flow/answers.ts";
import { Namespace } from "../../linux/namespace.ts";
import { masqueradesAnywhere } from "../../linux/netfilter/masquerade.ts";
import { type Link } from "../../linux/netlink/link.ts";
import { forgetUnanswered } from "../../linux/netlink/neighbour.ts";
import type { NodeView } from "../../model/node.ts";
import type { CompiledPolicy } from "../../model/policy.ts";
import { MemifPorts } from "../../pod/vpp-memif.ts";
import type { Stage } from "../../reconcile/kind.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { SpeakerAddresses } from "../../uplink/mirror/speaker-addresses.ts";
import { takenLinks } from "../../uplink/takeover/record.ts";
import { watchNics } from "../../uplink/wire/carrier.ts";
import { watchPorts } from "../../uplink/wire/port-watchdog.ts";
import { holdAnswers } from "../../vpp/answers.ts";
import { PluginCore } from "../../vpp/core.ts";
import { FlowFile } from "../../vpp/flow-file-kind.ts";
import { SORTER } from "../../vpp/shared-tables.ts";
import type { Diagnosis } from "../contract/diagnosis.ts";
import type { Dataplane, DataplaneContext, Health } from "../contract/lifecycle.ts";
import type { ResourceBuilder } from "../contract/resources.ts";
import { type DriverChoice } from "../errors.ts";
import { publishForCalico } from "./calico-files.ts";
import { vppDiagnosis } from "./diagnosis.ts";
import type { VppParts } from "./parts.ts";
import { vppResourceBuilder } from "./resources.ts";
import { RouteMirror, routingOf } from "./route-mirror.ts";
import { vppStages } from "./stages.ts";
import { Uplinks } from "./uplinks.ts";

export class VppDataplane implements Dataplane {
  readonly name = "vpp";
  readonly stages: readonly Stage[];
  readonly tables: PluginCore;
  readonly flows: PluginCore;
  readonly diagnosis: Diagnosis;
  readonly mirror: RouteMirror;
  readonly #parts: VppParts;
  readonly #uplinks: Uplinks;
  readonly #speakers: SpeakerAddresses;
  readonly #flowFile: FlowFile;
  readonly #memifs: MemifPorts;
  /** These stop what `start` has begun. */
  readonly #watchers: (() => void)[] = [];
  #started = false;

  constructor(parts: VppParts) {
    const { vpp, local } = parts;
    const [uplinks, flowFile] = [new Uplinks(parts), new FlowFile(vpp, local.paths.flows)];
    this.#parts = parts;
    this.#uplinks = uplinks;
    this.#flowFile = flowFile;
    this.#speakers = new SpeakerAddresses(parts.context?.stale);
    this.#memifs = new MemifPorts(vpp);
    this.flows = this.tables = new PluginCore(vpp);
    this.mirror = new RouteMirror(parts, uplinks);
    this.diagnosis = vppDiagnosis(parts, uplinks, flowFile);
    const { tables: core, mirror } = this;
    this.stages = vppStages(parts, { core, flowFile, uplinks, mirror, speakers: this.#speakers, memifs: this.#memifs });
  }

  get replaceableDrivers(): readonly DriverChoice[] {
    return this.#uplinks.replaceableDrivers;
  }

  get stall(): string | undefined {
    return this.#parts.watchdog?.stall;
  }

  get uplinkNames(): string[] {
    return this.#uplinks.views.map(({ name }) => name);
  }

  whyNot(feature: "wireguard" | "memif"): string | undefined {
    return feature === "wireguard" ? this.#parts.cannotEncrypt : this.#parts.noMemif;
  }

  refresh(): Promise<void> {
    return this.#parts.vpp.readInterfaces();
  }

  observe(node: NodeView, policy: CompiledPolicy): ResourceBuilder {
    const { local, mode } = this.#parts;
    const uplinks = this.#uplinks.observe(node);
    const routing = routingOf(node, local.host, uplinks);
    this.mirror.follow(routing);
    return vppResourceBuilder(node, policy, {
      host: local.host,
      uplinks,
      routing,
      ports: mode,
      speakerAddresses: this.#speakers.answered(uplinks),
      changedSysctls: local.takeover.record?.uplinks[0]?.changes.map(({ path }) => path) ?? [],
      hadRules: masqueradesAnywhere(),
      publicKey: local.key.refresh(node),
    });
  }

  async start(node: NodeView, firstPass: () => Promise<void>): Promise<"running" | "reopen"> {
    const { vpp, local, settings, parking, details } = this.#parts;
    const { signal, stale, lost } = this.#parts.context as DataplaneContext;
    const { host } = local;
    const uplinks = this.#uplinks;
    await host.refresh(!host.isWatched);
    await vpp.readInterfaces();
    // A VPP that is adopted has all routes, and would lose those that a first pass left out.
    if (vpp.interfaces.size === 0) this.mirror.beginWithLeadingRoutes();
    await uplinks.planTakeover(node);
    signal.throwIfAborted();
    await firstPass().catch((error: unknown) => uplinks.blameDriver(error));
    this.#flowFile.isNew = false;
    // A tap loses its carrier with VPP, and its neighbours with that. Nobody heard the host ask for them since.
    for (const { index } of uplinks.views) forgetUnanswered(Namespace.own.netlink, index);
    signal.throwIfAborted();
    const isWire = (index: number): boolean => uplinks.views.some(({ port }) => port === vpp.name(index));
    this.#watchers.push(
      watchNics(parking, stale),
      vpp.api.sw_interface_event(({ sw_if_index }) => isWire(sw_if_index) && stale()),
      // The application may have gone again, and then there is nothing to set.
      vpp.api.sw_interface_event(
        ({ sw_if_index, flags }) => void this.#memifs.linkChanged(sw_if_index, flags).catch(() => {}),
      ),
    );
    await vpp.api.want_interface_events({ enable_disable: 1 });
    await uplinks.prove(signal);
    signal.throwIfAborted();
    if (uplinks.hasInterimDriver) return "reopen";
    if (settings.calicoDir) {
      const running = { vpp, pid: details.pid, uplinks: uplinks.views, host };
      this.#watchers.push(publishForCalico(settings.calicoDir, local.paths, running));
    }
    const bound = uplinks.views.filter(({ driver }) => driverNamed[driver].binds);
    if (bound.length > 0) this.#watchers.push(watchPorts(vpp, local.paths, bound, lost));
    this.#started = true;
    local.vppProcess.markServing(details.pid);
    return "running";
  }

  health(): Health {
    const { local, parking, vpp } = this.#parts;
    const { views } = this.#uplinks;
    if (!vpp.client.connected) return { working: false, reason: "VPP died" };
    if (!this.#started) return { working: true };
    // Too much in VPP hangs on these to be mended piece by piece.
    const essential = [SORTER, ...views.flatMap(({ wire, tap, lower }) => [wire, tap, lower?.tap ?? tap])];
    const vanished = essential.find((name) => vpp.vanished.has(name));
    if (vanished) return { working: false, reason: `${vanished} has been removed from VPP` };
    const links = views.flatMap((view) => [view, ...(view.lower ? [view.lower] : [])]);
    const lost = links.find(({ position }) => !local.takeover.standing(position, parking));
    return lost ? { working: false, reason: `${lost.name}: the tap or the NIC has been removed` } : { working: true };
  }

  usesLink(link: Link): boolean {
    const taken = [...takenLinks(this.#parts.local.takeover.record).values()];
    const isBeside = taken.some(({ stack }) => stack?.vlans.some((vlan) => vlan.link.index === link.index));
    return isBeside || this.#uplinks.views.some(({ index, lower }) => [index, lower?.index].includes(link.index));
  }

  holdAnswers(take: TakeAnswer): Promise<AnswerGate> {
    return holdAnswers(this.#parts.vpp, `${this.#parts.local.paths.vpp}/dns.sock`, take);
  }

  close(): void {
    for (const stop of this.#watchers.splice(0)) stop();
    this.#uplinks.close();
    this.#speakers.close();
    this.#parts.onClose();
  }
}
