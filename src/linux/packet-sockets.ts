import { readdirSync, readFileSync, readlinkSync } from "node:fs";
import { ignoring } from "./libc.ts";

const UNREADABLE = ["ENOENT", "ESRCH", "EACCES", "EPERM"];

/** The programs that have a packet socket bound to a link, each as "name (pid N)", as far as /proc shows them. */
export function packetSocketOwners(link: number): string[] {
  const rows = (ignoring(["ENOENT"], () => readFileSync("/proc/self/net/packet", "utf8")) ?? "")
    .split("\n")
    .map((row) => row.trim().split(/\s+/));
  const sockets = new Set(rows.filter((row) => Number(row[4]) === link).map((row) => `socket:[${row[8]}]`));
  const holds = (pid: string): boolean =>
    readdirSync(`/proc/${pid}/fd`).some((fd) =>
      sockets.has(ignoring(UNREADABLE, () => readlinkSync(`/proc/${pid}/fd/${fd}`)) ?? ""),
    );
  const pids = sockets.size === 0 ? [] : readdirSync("/proc").filter((name) => /^\d+$/.test(name));
  return pids.flatMap(
    (pid) =>
      ignoring(UNREADABLE, () =>
        holds(pid) ? `${readFileSync(`/proc/${pid}/comm`, "utf8").trim()} (pid ${pid})` : undefined,
      ) ?? [],
  );
}
