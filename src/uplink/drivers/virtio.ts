/** VPP's own driver for a hypervisor's virtio NIC. The device sets the number and size of the queues. */
import { VirtioFlags } from "../../../vpp-api/generated/types.ts";
import { service } from "../../../vpp-api/generated/virtio.ts";
import { ATTACH, type Driver } from "./driver.ts";
import { addressParts, bindNic, pciOf, physicalObjections } from "./pci-steps.ts";

const operations = { virtio_pci_create_v2: service.virtio_pci_create_v2 };
const IDS = ["1af4:1000", "1af4:1041"];

export const virtio: Driver = {
  operations,
  binds: true,
  rxMode: "polling",
  only: ["virtio PCI NIC", ({ pci }) => IDS.includes(pci?.id ?? "")],
  objections: physicalObjections,
  prepare: bindNic,
  async attach(vpp, site) {
    const request = {
      pci_addr: addressParts(pciOf(site)),
      virtio_flags: site.settings.offloads ? VirtioFlags.VIRTIO_API_FLAG_GSO : 0,
    };
    return (await vpp.client.service(operations).virtio_pci_create_v2(request, ATTACH)).sw_if_index;
  },
};
