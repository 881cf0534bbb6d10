import type { DriverName } from "../../model/settings.ts";
import { afPacket } from "./af-packet.ts";
import { afXdp } from "./af-xdp.ts";
import { avf } from "./avf.ts";
import { dpdk } from "./dpdk.ts";
import type { Driver } from "./driver.ts";
import { rdma } from "./rdma.ts";
import { virtio } from "./virtio.ts";
import { vmxnet3 } from "./vmxnet3.ts";

export const driverNamed: Readonly<Record<DriverName, Driver>> = {
  dpdk,
  avf,
  virtio,
  vmxnet3,
  rdma,
  af_xdp: afXdp,
  af_packet: afPacket,
};
