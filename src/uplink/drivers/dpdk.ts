/** DPDK finds its devices only as VPP starts, so the NIC is first taken with af_packet, and VPP is then restarted. */
import { PciDevice, Sysfs } from "../../linux/pci.ts";
import { type Driver, QUEUE_SIZE } from "./driver.ts";
import { bindingObjections, bindNic } from "./pci-steps.ts";

const startupName = (position: number): string => `dpdk${position}`;

export const dpdk: Driver = {
  library: ["vpp_plugins/dpdk_plugin.so", "vpp-plugin-dpdk"],
  operations: {},
  binds: true,
  rxMode: "polling",
  only: ["PCI device", ({ pci }) => pci !== undefined],
  objections: bindingObjections,
  prepare: bindNic,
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
    const driver = `uio-driver ${uplinks[0]?.settings.pciDriver}`;
    // DPDK's virtual addresses would not fit.
    const narrow = uplinks.some(({ address }) => (new PciDevice(new Sysfs(), address).addressWidth ?? 48) < 48);
    const lines = [driver, checksums, "link-state-poll-interval 0.2", ...(narrow ? ["iova-mode pa"] : []), ...devices];
    return `dpdk {\n${lines.map((line) => `  ${line}\n`).join("")}}\n`;
  },
  async attach(vpp, { position, pci }) {
    const index = await vpp.find(startupName(position));
    if (index === undefined)
      throw new Error(`DPDK did not pick up ${pci?.address} (${pci?.id}): has it a driver for it?`);
    return index;
  },
};
