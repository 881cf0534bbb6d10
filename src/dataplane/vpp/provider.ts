/** Starting, adopting and inspecting the VPP dataplane. */

import { VppClient, VppConnectionError } from "../../../vpp-api/index.ts";
import { Namespace } from "../../linux/namespace.ts";
import type { Log } from "../../model/log.ts";
import type { NodeView } from "../../model/node.ts";
import { ownVersion } from "../../model/paths.ts";
import { Problems } from "../../model/problems.ts";
import { type Settings } from "../../model/settings.ts";
import type { Handler } from "../../reconcile/kind.ts";
import { sitesToBind } from "../../uplink/drivers/bond.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import type { Selected } from "../../uplink/drivers/startup-settings.ts";
import { withDrivers } from "../../uplink/drivers/startup-settings.ts";
import { takenLinks } from "../../uplink/takeover/record.ts";
import { MEMIF, WIREGUARD } from "../../vpp/features.ts";
import { choosePortModes, type PortModes } from "../../vpp/ports.ts";
import { Vpp } from "../../vpp/session.ts";
import type { Dataplane, DataplaneContext, DataplaneProvider, Installation } from "../contract/lifecycle.ts";
import { DriverError, Outdated } from "../errors.ts";
import type { LocalNode } from "../local-node.ts";
import { bufferProblems, linksToReplace, takeoverProblems, takeoverWarnings } from "../preflight.ts";
import { VppDataplane } from "./dataplane.ts";
import { driversFor, isTakenAs, replaceableOf, withInterimDriver } from "./drivers.ts";
import { releaseVpp } from "./release.ts";
import { lacksBinary, tryVpp, visitVpp } from "./trial.ts";

const portModes = (settings: Settings, { takeover, host }: LocalNode): PortModes =>
  takeover.record?.ports ?? choosePortModes(linksToReplace(settings, host));

/** Opens the dataplane as it is, to be read and not changed. Without a VPP, VPP's kinds are empty. */
export async function inspectVpp(settings: Settings, local: LocalNode): Promise<Dataplane> {
  const running = await visitVpp(local);
  const misfit = await running?.pluginMisfit();
  if (misfit) {
    running?.client.close();
    throw new Problems([`${misfit}, so its tables cannot be read.`]);
  }
  const vpp = running ?? new Vpp(VppClient.disconnected());
  const dataplane = new VppDataplane({
    vpp,
    local,
    settings,
    parking: local.parking.find() ?? Namespace.create(),
    mode: portModes(settings, local),
    selected: driversFor(settings, local, []).uplinks,
    details: { pid: 0, version: "" },
    cannotEncrypt: await running?.whyNot(WIREGUARD),
    noMemif: undefined,
    context: undefined,
    watchdog: undefined,
    onClose: () => vpp.client.close(),
  });
  if (running) return dataplane;
  const stages = dataplane.stages.map(({ name, handlers }) => ({ name, handlers: handlers.map(emptyWithoutVpp) }));
  return Object.assign(dataplane, { stages, refresh: async () => {} });
}

function emptyWithoutVpp(handler: Handler): Handler {
  async function list(wanted: Iterable<unknown>): Promise<unknown[]> {
    try {
      return await handler.list(wanted);
    } catch (error) {
      if (error instanceof VppConnectionError) return [];
      throw error;
    }
  }
  return { ...handler, list, fingerprint: undefined };
}

export class VppProvider implements DataplaneProvider {
  readonly #local: LocalNode;
  readonly #log: Log;

  constructor(local: LocalNode, log: Log) {
    this.#local = local;
    this.#log = log;
  }

  installation(): Installation | undefined {
    const { takeover, parking, vppProcess } = this.#local;
    const holdsUplinks = takeover.record !== undefined;
    const forwarding = vppProcess.pids().length > 0;
    const { outlivesAgent } = vppProcess;
    return holdsUplinks || forwarding || parking.find() ? { holdsUplinks, forwarding, outlivesAgent } : undefined;
  }

  /** Undoes a takeover that was cut short, or of which too little is known. One that stands is left. */
  async recover(): Promise<void> {
    const { takeover, parking } = this.#local;
    const standing = [...takenLinks(takeover.record).keys()].every((position) =>
      takeover.standing(position, parking.find()),
    );
    if (!standing || takeover.source === "devices" || takeover.hasUnrecordedNic) await this.release();
  }

  async problems({ settings }: NodeView): Promise<readonly string[]> {
    return tryVpp(settings, this.#local);
  }

  async open(node: NodeView, context: DataplaneContext): Promise<Dataplane> {
    const { settings } = node;
    const local = this.#local;
    if (context.mayAdopt) await this.#spareOutdated(settings);
    const selected = await this.#prepare(node, context);
    context.signal.throwIfAborted();
    const parking = local.parking.ensure();
    await local.guard.ensure();
    const vpp = await this.#adoptOrStart(settings, selected, parking, context);
    const watchdog = local.vppProcess.watch(vpp, context.lost);
    const onClose = (): void => {
      watchdog.stop();
      vpp.client.close();
    };
    try {
      for (const [position, { driver }] of selected.entries()) {
        const mismatches = vpp.client.incompatibilities(driverNamed[driver].operations);
        const replaceable = replaceableOf(settings, selected).find((choice) => choice.position === position);
        if (mismatches.length > 0) throw new DriverError(mismatches.join(". "), replaceable);
      }
      const [{ vpe_pid: pid }, { version }] = await Promise.all([vpp.api.control_ping(), vpp.api.show_version()]);
      const [cannotEncrypt, noMemif] = await Promise.all([vpp.whyNot(WIREGUARD), vpp.whyNot(MEMIF)]);
      if (cannotEncrypt && settings.wireguard.enabled && settings.dataplane === "auto")
        throw new Problems([cannotEncrypt]);
      const mode = portModes(settings, local);
      return new VppDataplane({
        vpp,
        local,
        settings,
        parking,
        mode,
        selected,
        details: { pid, version },
        cannotEncrypt,
        noMemif,
        context,
        watchdog,
        onClose,
      });
    } catch (error) {
      onClose();
      throw error;
    }
  }

  arrival(signal: AbortSignal): Promise<void> {
    return this.#local.vppProcess.manager.arrival(signal);
  }

  async departure(signal: AbortSignal): Promise<string> {
    const vpp = await visitVpp(this.#local);
    if (!vpp) return "VPP does not answer";
    return new Promise((resolve) => {
      const watchdog = this.#local.vppProcess.watch(vpp, resolve);
      const leave = (): void => {
        watchdog.stop();
        vpp.client.close();
        resolve("");
      };
      if (signal.aborted) leave();
      else signal.addEventListener("abort", leave);
    });
  }

  release(): Promise<void> {
    return releaseVpp(this.#local, this.#log);
  }

  /** The manager's VPP carries its traffic without an agent, and the same manager would only start another like it. */
  async #spareOutdated(settings: Settings): Promise<void> {
    const { vppProcess, takeover, guard } = this.#local;
    const isSpared = settings.vpp.manager === "external" && takeover.record && vppProcess.outlivesAgent;
    const isOtherRelease = vppProcess.managed?.version !== ownVersion();
    const running = isSpared && isOtherRelease && (await visitVpp(this.#local));
    const misfit = running && (await running.pluginMisfit().finally(() => running.client.close()));
    if (!misfit) return;
    await guard.ensure();
    throw new Outdated([
      `${misfit}. Its traffic is left alone, and no change reaches it. Replace the VPP manager with one of release ${ownVersion()}.`,
    ]);
  }

  /** Returns the drivers that this VPP is for. Throws `Problems`, having taken no NIC, if it cannot serve the node. */
  async #prepare(node: NodeView, { ruledOut }: DataplaneContext): Promise<readonly Selected[]> {
    const { settings } = node;
    const { takeover, host } = this.#local;
    if (takeover.record && !isTakenAs(takeover.record, settings.uplinks)) await this.release();
    await host.refresh(!host.isWatched);
    const drivers = driversFor(settings, this.#local, ruledOut);
    const problems = [
      ...bufferProblems(settings),
      ...(takeover.record ? [] : takeoverProblems(node, host)),
      ...drivers.problems,
    ];
    for (const why of drivers.reasons) this.#log.info(why);
    if (problems.length > 0 || lacksBinary(settings)) throw new Problems([...problems, ...(await this.problems(node))]);
    if (takeover.record) return drivers.uplinks;
    if (settings.vpp.manager === "external") await this.#local.vppProcess.manager.greet();
    // Without a takeover, whatever is there is left from an attempt that never got as far.
    await this.release();
    for (const warning of takeoverWarnings(settings, host)) this.#log.warn(warning);
    return drivers.uplinks.map(withInterimDriver);
  }

  /** Whether af_packet still stands in for a driver that only a new VPP can have. */
  #awaitsDriver(selected: readonly Selected[]): boolean {
    return this.#local.takeover.record?.uplinks.some(({ driver }, at) => driver !== selected[at]?.driver) ?? false;
  }

  async #adoptOrStart(
    settings: Settings,
    selected: readonly Selected[],
    parking: Namespace,
    { mayAdopt, signal }: DataplaneContext,
  ): Promise<Vpp> {
    const { vppProcess, takeover } = this.#local;
    const startup = withDrivers(settings, selected);
    const adoptable = mayAdopt && vppProcess.isAdoptable(startup) && !this.#awaitsDriver(selected);
    // VPP and its manager may both be frozen while the host waits, so the two are asked at once.
    const greeting = settings.vpp.manager === "external" ? vppProcess.manager.greet() : undefined;
    greeting?.catch(() => {});
    if (adoptable) {
      try {
        const adopted = await vppProcess.adopt(signal);
        this.#log.info("adopted the running VPP");
        return adopted;
      } catch (error) {
        signal.throwIfAborted();
        this.#log.warn(`the running VPP cannot be adopted, and is replaced: ${(error as Error).message}`);
      }
    }
    // Without a manager, the NICs go back before the old VPP is ended.
    await greeting;
    await vppProcess.stop();
    signal.throwIfAborted();
    for (const [position, { driver }] of selected.entries()) {
      if (!driverNamed[driver].stanza) continue;
      takeover.amend(position, { driver });
      for (const site of sitesToBind(takeover.siteForDriver(position, parking))) driverNamed[driver].prepare(site);
    }
    return vppProcess.start(startup, parking, signal);
  }
}
