/** DPDK finds its devices only as VPP starts, so the NIC is first taken with af_packet, and VPP is then restarted. */

import { existsSync } from "node:fs";
import { PciDevice, Sysfs } from "../../linux/nic/pci.ts";
import { type Candidate, type Driver, JUMBO_MTU, QUEUE_SIZE } from "./driver.ts";
import { bindNic, pciOf, unbindingObjections } from "./pci-steps.ts";

const startupName = (position: number): string => `dpdk${position}`;

/** DPDK drives these NICs through their kernel drivers, which must stay. */
const BIFURCATED = ["mlx4_core", "mlx5_core"];
/** DPDK's ice driver reads the first of these that it finds. */
const ICE_PACKAGES = ["updates/intel", "intel"].map((folder) => `/lib/firmware/${folder}/ice/ddp/ice.pkg`);

function bifurcatedObjections(nic: Candidate): string[] {
  const { sysfs, kernelDriver } = nic;
  const hasVerbs = sysfs.list(`${pciOf(nic).path}/infiniband_verbs`).length > 0;
  return hasVerbs ? [] : [`it has no verbs device. Run modprobe -a ${kernelDriver.replace("core", "ib")} ib_uverbs.`];
}

function firmwareObjections({ kernelDriver }: Candidate): string[] {
  if (kernelDriver !== "ice" || ICE_PACKAGES.some((path) => existsSync(path))) return [];
  return [
    `DPDK needs the NIC's firmware as ${ICE_PACKAGES.at(-1)}. Install it on the host, and unpack it if it is compressed.`,
  ];
}

export const dpdk: Driver = {
  library: ["vpp_plugins/dpdk_plugin.so", "vpp-plugin-dpdk"],
  operations: {},
  binds: true,
  rxMode: "polling",
  only: ["PCI device", ({ pci }) => pci !== undefined],
  stacks: [
    "PCI device that DPDK takes from its kernel driver",
    ({ pci, kernelDriver }) => pci !== undefined && !BIFURCATED.includes(kernelDriver),
  ],
  objections: (nic) =>
    BIFURCATED.includes(nic.kernelDriver)
      ? bifurcatedObjections(nic)
      : [...unbindingObjections(nic), ...firmwareObjections(nic)],
  prepare(site) {
    if (!BIFURCATED.includes(pciOf(site).binding.driver ?? "")) bindNic(site);
  },
  stanza(uplinks) {
    const devices = uplinks.map(({ position, address, settings }) => {
      const { rxQueues = 1, txQueues, rxQueueSize = QUEUE_SIZE, txQueueSize = QUEUE_SIZE, offloads } = settings;
      const lines = [
        `name ${startupName(position)}`,
        `num-rx-queues ${rxQueues}`,
        txQueues && `num-tx-queues ${txQueues}`,
        `num-rx-desc ${rxQueueSize} num-tx-desc ${txQueueSize}`,
        offloads && "tso on",
      ];
      return `dev ${address} { ${lines.filter(Boolean).join(" ")} }`;
    });
    const checksums = uplinks.some(({ settings }) => settings.offloads)
      ? "enable-tcp-udp-checksum"
      : "no-tx-checksum-offload";
    // With its default, auto, VPP would turn on no-IOMMU mode by itself.
    const { pciDriver = "vfio-pci" } =
      uplinks.find(({ settings }) => !BIFURCATED.includes(settings.pciDriver))?.settings ?? {};
    const driver = `uio-driver ${pciDriver}`;
    // DPDK's virtual addresses would not fit.
    const narrow = uplinks.some(({ address }) => (new PciDevice(new Sysfs(), address).addressWidth ?? 48) < 48);
    const lines = [driver, checksums, "link-state-poll-interval 0.2", ...(narrow ? ["iova-mode pa"] : []), ...devices];
    return `dpdk {\n${lines.map((line) => `  ${line}\n`).join("")}}\n`;
  },
  async attach(vpp, { position, pci, mtu }) {
    const index = await vpp.find(startupName(position));
    if (index === undefined)
      throw new Error(`DPDK did not pick up ${pci?.address} (${pci?.id}): has it a driver for it?`);
    if (mtu > JUMBO_MTU) await vpp.api.hw_interface_set_mtu({ sw_if_index: index, mtu });
    return index;
  },
};
