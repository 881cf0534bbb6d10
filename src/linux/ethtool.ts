import { closeSync } from "node:fs";
import { libc, SOCK_CLOEXEC } from "./libc.ts";

const AF_INET = 2;
const SOCK_DGRAM = 2;
const SIOCETHTOOL = 0x8946;
const GET_TX_CHECKSUM = 0x16;
const SET_TX_CHECKSUM = 0x17;

/** Acts in the calling thread's namespace. */
function ethtool(name: string, command: number, value = 0): number {
  const fd = libc.socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const data = new Uint32Array(new ArrayBuffer(8));
  data.set([command, value]);
  try {
    libc.ioctl(fd, SIOCETHTOOL, { name, data });
  } finally {
    closeSync(fd);
  }
  return data[1] ?? 0;
}

export const hasTxOffload = (link: string): boolean => ethtool(link, GET_TX_CHECKSUM) !== 0;

/** Segmentation offload depends on checksum offload, and follows it. */
export const setTxOffload = (link: string, on: boolean): void => void ethtool(link, SET_TX_CHECKSUM, Number(on));
