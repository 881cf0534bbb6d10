/** cnat gives out these source ports for the node's address, so Linux must not. */

import { readSysctl, writeSysctl } from "../linux/sysctl.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import type { Takeover } from "./takeover.ts";

const SETTING = "ipv4/ip_local_reserved_ports";
const FIRST = 49152;

const reservedPorts = defineKind<{ first: number }>("reserved-ports", ({ first }) => `${first}-65535`);
export const CNAT_PORTS = reservedPorts({ first: FIRST });

export function portReservations(takeover: Takeover): Handler {
  // Linux merges the ranges, and prints them in order.
  const reservedFrom = (): number => Number(/(\d+)-65535$/.exec(readSysctl(SETTING) ?? "")?.[1] ?? 65536);
  return handle(reservedPorts, {
    list: (wanted) => [...wanted].filter(({ first }) => reservedFrom() <= first),
    create({ first }) {
      const value = readSysctl(SETTING) ?? "";
      takeover.noteSysctls([[SETTING, value]]);
      writeSysctl(SETTING, `${value}${value && ","}${first}-65535`);
    },
    // They stay reserved until release.
    remove: () => {},
    showCommand: () => `cat /proc/sys/net/${SETTING}`,
  });
}
