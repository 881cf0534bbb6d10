import { IfStatusFlags, RxMode } from "../../vpp-api/generated/types.ts";
import { Namespace } from "../linux/namespace.ts";
import { changeLink, findLink, IFF, isUp, requireLink } from "../linux/netlink/link.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { PortModes } from "../vpp/ports.ts";
import { TAG, type Vpp } from "../vpp/session.ts";
import { tapName, wireName } from "../vpp/uplink-view.ts";
import { NONE } from "../vpp/wire.ts";
import { bondPorts, sitesToBind } from "./drivers/bond.ts";
import type { Driver, Site } from "./drivers/driver.ts";
import { driverNamed } from "./drivers/index.ts";
import { addVlanOnPort } from "./drivers/vlan.ts";
import { parkedNic } from "./takeover/parking.ts";
import type { UplinkPlan } from "./takeover/record.ts";
import type { Takeover } from "./takeover/takeover.ts";
import { prepareWatch } from "./wire/port-watchdog.ts";

export interface Nic {
  readonly position: number;
  readonly name: string;
  readonly index: number;
  /** The tap's. */
  readonly mtu: number;
  readonly up: boolean;
}

export const nic = defineKind<Nic>("parked-nic", ({ name }) => name);
export const vppUplink = defineKind<{ position: number; name: string }>("vpp-uplink", ({ name }) => name);
/** The tap in the NIC's place, configured as the NIC was. */
export const hostLink = defineKind<{ position: number; name: string; mac: string; mtu: number }>(
  "host-link",
  ({ name }) => name,
);

export const UPLINK_TAG = `${TAG} uplink`;
const LOWER_TAG = `${TAG} lower`;

/** Uplinks change only with a restart, which gives the old ones back first. */
const keep = (): void => {};

const RX_MODES = {
  polling: RxMode.RX_MODE_API_POLLING,
  interrupt: RxMode.RX_MODE_API_INTERRUPT,
  adaptive: RxMode.RX_MODE_API_ADAPTIVE,
} as const;

export function nics(
  takeover: Takeover,
  parking: Namespace,
  ports: PortModes,
  planOf: (position: number) => UplinkPlan,
  leading: () => ReadonlySet<string> | undefined,
): Handler {
  const follow = ({ position, mtu }: Nic): void =>
    changeLink(parking.netlink, requireLink(parking.netlink, parkedNic(position)), { mtu, set: IFF.UP });
  return handle(nic, {
    list: (wanted) =>
      [...wanted].flatMap((spec) => {
        const link = findLink(parking.netlink, parkedNic(spec.position));
        if (link) return { ...spec, mtu: link.mtu, up: isUp(link) };
        return takeover.holds(spec.position, parking) ? spec : [];
      }),
    create(spec) {
      takeover.park(spec.position, spec.index, parking, ports, planOf(spec.position), leading());
      follow(spec);
    },
    update: follow,
    remove: keep,
    showCommand: ({ position }) => `nsenter --net=RUNDIR/netns ip link show ${parkedNic(position)}`,
    serial: true,
  });
}

/** Some drivers take only a power of two. */
async function withQueues({ api }: Vpp, site: Site, { safeQueues = 1 }: Driver): Promise<Site> {
  const workers = (await api.show_threads()).thread_data.length - 1;
  const queues = 2 ** Math.floor(Math.log2(Math.min(workers, safeQueues)));
  return queues > 1 ? { ...site, settings: { ...site.settings, rxQueues: site.settings.rxQueues ?? queues } } : site;
}

async function attachPort(vpp: Vpp, driver: Driver, site: Site): Promise<number> {
  driver.prepare(site);
  const sw_if_index = await driver.attach(vpp, await withQueues(vpp, site, driver));
  // Some of the drivers' failures come with no error number.
  if (sw_if_index === 0 || sw_if_index === NONE) throw new Error("VPP refused the device");
  // While af_packet stands in for DPDK, it must not be asked for a mode that only DPDK has.
  const standsIn = site.settings.driver === "dpdk" && driver === driverNamed.af_packet;
  const rxMode = (standsIn ? undefined : site.settings.rxMode) ?? driver.rxMode;
  // A DPDK port learns whether it can take interrupts only as it starts.
  if (driver.binds && rxMode !== "polling")
    await vpp.api.sw_interface_set_flags({ sw_if_index, flags: IfStatusFlags.IF_STATUS_API_FLAG_ADMIN_UP });
  await vpp.api.sw_interface_set_rx_mode({ sw_if_index, mode: RX_MODES[rxMode] });
  if (driver.binds) await prepareWatch(vpp, driver, sw_if_index);
  return sw_if_index;
}

export function vppUplinks(vpp: Vpp, takeover: Takeover, parking: Namespace): Handler {
  return handle(vppUplink, {
    list: () => vpp.tagged(UPLINK_TAG).map(({ name, rest }) => ({ position: Number(rest), name })),
    async create({ position, name }) {
      const { driver: driverName = "af_packet", lower } = takeover.taken(position) ?? {};
      const driver = driverNamed[driverName];
      const site = takeover.siteForDriver(position, parking);
      const ports: number[] = [];
      for (const each of driver.binds ? sitesToBind(site) : [site]) ports.push(await attachPort(vpp, driver, each));
      const port = driver.binds && site.bond ? await bondPorts(vpp, site, site.bond, ports) : (ports[0] as number);
      const tag = `${UPLINK_TAG} ${position}`;
      if (!lower || !driver.binds) return vpp.adopt(port, name, tag);
      await vpp.adopt(port, wireName(lower.name), LOWER_TAG);
      await vpp.adoptNamed(await addVlanOnPort(vpp, port, lower.vlan, vpp.index(tapName(site.position))), name, tag);
    },
    remove: keep,
    showCommand: ({ name }) => `vppctl show hardware-interfaces ${name}`,
    serial: true,
  });
}

/** `before` runs when VPP is ready and the host is not yet connected. */
export function hostLinks(
  takeover: Takeover,
  parking: Namespace,
  before: (position: number) => Promise<void>,
): Handler {
  const limit = (position: number): number =>
    driverNamed[takeover.taken(position)?.driver ?? "af_packet"].maxMtu ?? Number.POSITIVE_INFINITY;
  return handle(hostLink, {
    list: (wanted) =>
      [...wanted].flatMap((spec) => {
        const tap = takeover.standing(spec.position, parking);
        return tap ? { ...spec, mac: tap.mac, mtu: tap.mtu > limit(spec.position) ? tap.mtu : spec.mtu } : [];
      }),
    // A udev rule or a network manager may give a virtual device a MAC of its own, which the network would not know.
    // The MTU is only ever lowered, to the driver's limit.
    update({ name, mac, mtu }, current) {
      const { netlink } = Namespace.own;
      changeLink(netlink, requireLink(netlink, name), mac === current.mac ? { mtu } : { mac });
    },
    async create({ position }) {
      await before(position);
      await takeover.standTap(position, parking);
    },
    remove: keep,
    showCommand: ({ name }) => `ip address show ${name}`,
    serial: true,
  });
}
