/** VPP's iavf driver, on an Intel virtual function: the uplink itself, or one of the uplink's. */

import { service } from "../../../vpp-api/generated/dev.ts";
import { VppError } from "../../../vpp-api/index.ts";
import { Namespace } from "../../linux/namespace.ts";
import { changeLink, IFF, isUp, listLinks, requireLink } from "../../linux/netlink/link.ts";
import { driverInfo } from "../../linux/nic/ethtool.ts";
import type { PciDevice } from "../../linux/nic/pci.ts";
import { readVf, setVf } from "../../linux/nic/virtual-function.ts";
import { isKernelBefore } from "../../linux/process/privileges.ts";
import { parkedNic } from "../takeover/parking.ts";
import { ATTACH, type Candidate, type Driver, JUMBO_MTU, QUEUE_SIZE, type Site } from "./driver.ts";
import { bind, bindingObjections, pciOf } from "./pci-steps.ts";

const operations = { dev_attach: service.dev_attach, dev_create_port_if: service.dev_create_port_if };
const VF_IDS = ["8086:1889", "8086:154c", "8086:37cd"];
const PF_DRIVERS = ["i40e", "ice"];
/** An X710 gives a virtual function this many queue pairs, unless it is asked for more. */
const DEFAULT_QUEUES = 4;
const MAX_QUEUES = 16;
const USUAL_MTU = 1500;

const isVf = (device: PciDevice | undefined): boolean => VF_IDS.includes(device?.id ?? "");

/** One that a guest or a container has been given shows no link here. */
function isFree({ address, binding }: PciDevice): boolean {
  const link = listLinks(Namespace.own.netlink).find(({ name }) => driverInfo(name).bus === address);
  return binding.driver === undefined || (link !== undefined && !isUp(link));
}

function physicalObjections(nic: Candidate, pci: PciDevice): string[] {
  const { sysfs, settings } = nic;
  const count = (name: string): number => Number(sysfs.read(`${pci.path}/sriov_${name}`) ?? 0);
  const vf = pci.virtualFunction(settings.vf);
  if (vf) {
    const taken = `its virtual function ${settings.vf} (${vf.address}) is in use. Set vf to a free one.`;
    return [...(isFree(vf) ? [] : [taken]), ...bindingObjections(nic, vf)];
  }
  if (count("totalvfs") <= settings.vf)
    return [
      `it offers ${count("totalvfs")} virtual functions, and vf is ${settings.vf}. Enable SR-IOV in the firmware.`,
    ];
  // Their number can be changed only by removing them all.
  if (count("numvfs") > 0) return [`it has ${count("numvfs")} virtual functions, and vf is ${settings.vf}. Lower vf.`];
  // The function to be made gets a group of its own, whatever this one shares.
  return bindingObjections({ ...nic, siblings: pci.groupMates?.map(({ address }) => address) ?? [] }, pci);
}

function settingObjections({
  settings: { rxQueues = 1, txQueues = 1, offloads, rxMode = "polling" },
}: Candidate): string[] {
  return [
    ...(Math.max(rxQueues, txQueues) > MAX_QUEUES
      ? [`a virtual function has at most ${MAX_QUEUES} queues each way. Lower rxQueues and txQueues.`]
      : []),
    // VPP asks vfio for one MSI-X vector after another, and goes on in silence when it gets only the first.
    ...(rxMode !== "polling" && isKernelBefore([6, 5])
      ? ["before Linux 6.5 it gets no interrupts. Leave rxMode out."]
      : []),
    ...(offloads === false ? ["VPP's driver always uses the NIC's offloads. Leave offloads out."] : []),
  ];
}

function functionOf(site: Site): PciDevice {
  const vf = isVf(site.pci) ? site.pci : pciOf(site).virtualFunction(site.settings.vf);
  if (!vf) throw new Error(`virtual function ${site.settings.vf} of ${site.pci?.address} did not appear`);
  return vf;
}

/** The virtual function takes over the NIC's MAC, so the physical one, which must stay up, gets another. */
function preparePhysical(site: Site, pci: PciDevice): void {
  const { sysfs, settings, parking, position, mac, note } = site;
  const link = requireLink(parking.netlink, parkedNic(position));
  if (link.mac === mac)
    changeLink(parking.netlink, link, { mac: `${mac.startsWith("02") ? "06" : "02"}${mac.slice(2)}` });
  changeLink(parking.netlink, link, { set: IFF.UP });
  if (!pci.virtualFunction(settings.vf)) {
    // Linux's own driver would otherwise take the new function first, and unbinding would wait for it to start.
    const autoprobe = `${pci.path}/sriov_drivers_autoprobe`;
    if (sysfs.read(autoprobe) === "1") {
      note({ kind: "sysfs", path: autoprobe, value: "1" });
      sysfs.write(autoprobe, "0");
    }
    note({ kind: "sysfs", path: `${pci.path}/sriov_numvfs`, value: "0" });
    sysfs.write(`${pci.path}/sriov_numvfs`, String(settings.vf + 1));
  }
  // Trust lets it receive all multicast. Spoof checking would drop what the host sends from a VRRP MAC.
  const wanted = { mac, trust: true, spoofCheck: false };
  const found = readVf(parking.netlink, link, settings.vf);
  if (found) note({ kind: "vf", path: String(settings.vf), ...found });
  setVf(parking.netlink, link, settings.vf, wanted);
}

export const avf: Driver = {
  library: ["vpp_drivers/iavf_driver.so", "vpp-drivers"],
  formerLibrary: "vpp_plugins/dev_iavf_plugin.so",
  operations,
  binds: true,
  filtersGroups: true,
  inputArc: "port-rx-eth",
  stacks: ["virtual function of an Intel 700 or 800 series NIC", ({ pci }) => isVf(pci)],
  safeQueues: 4,
  rxMode: "polling",
  only: ["Intel 700 or 800 series NIC", ({ pci, kernelDriver }) => isVf(pci) || PF_DRIVERS.includes(kernelDriver)],
  objections: (nic) => [
    ...(isVf(nic.pci) ? bindingObjections(nic) : physicalObjections(nic, pciOf(nic))),
    ...settingObjections(nic),
  ],
  reservation: ({ pci }) => (isVf(pci) ? undefined : "a virtual function is made only when asked for"),
  prepare(site) {
    if (!isVf(site.pci)) preparePhysical(site, pciOf(site));
    bind(site, functionOf(site));
  },
  async attach(vpp, site) {
    const { rxQueues = 1, txQueues = 0, rxQueueSize = QUEUE_SIZE, txQueueSize = QUEUE_SIZE } = site.settings;
    const api = vpp.client.service(operations);
    // Unless told a number, VPP gives each thread a transmit queue, as far as there are any.
    const threads = (await vpp.api.show_threads()).thread_data.length;
    const pairs = Math.max(rxQueues, txQueues || Math.min(threads, MAX_QUEUES));
    const device = {
      device_id: `pci/${functionOf(site).address}`,
      driver_name: "iavf",
      args: pairs > DEFAULT_QUEUES ? `request_qpairs=${pairs}` : "",
    };
    const { dev_index } = await api.dev_attach(device, ATTACH);
    const port = {
      dev_index,
      intf_name: `iavf${site.position}`,
      num_rx_queues: rxQueues,
      num_tx_queues: txQueues,
      rx_queue_size: rxQueueSize,
      tx_queue_size: txQueueSize,
    };
    const { sw_if_index } = await api.dev_create_port_if(port, ATTACH);
    // The frame size starts at 1,514 and is fixed once the port is up, so it is opened now for any later MTU.
    await vpp.api.hw_interface_set_mtu({ sw_if_index, mtu: Math.max(JUMBO_MTU, site.mtu) }).catch((error: unknown) => {
      // The device answers in codes of its own. One that takes no jumbo frames still serves the usual MTU.
      if (!(error instanceof VppError) || site.mtu > USUAL_MTU) throw error;
    });
    // An untrusted function is told that this has worked, and gets only the groups that it has filters for.
    await vpp.api.sw_interface_set_promisc({ sw_if_index, promisc_on: true });
    return sw_if_index;
  },
};
