/** Network settings, named by their path under /proc/sys/net. They belong to the calling thread's namespace. */
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { ignoring } from "./libc.ts";

const ROOT = "/proc/sys/net";
/** Read-only; older spellings of the `_ms` settings; and one that reading alone would log as deprecated. */
const SKIPPED = /\/(mc_forwarding|retrans_time|base_reachable_time)$/;

/** Absent if there is no such setting or, like an unset stable_secret, it has no value. */
export const readSysctl = (name: string): string | undefined =>
  ignoring(["ENOENT", "EIO"], () => readFileSync(`${ROOT}/${name}`, "utf8").trim());

/** Does nothing where the setting is absent or already so: some settings act on every write. */
export function writeSysctl(name: string, value: string): void {
  if (readSysctl(name) !== value)
    ignoring(["ENOENT"], () => writeFileSync(`${ROOT}/${name}`, `${value}\n`, { flag: "r+" }));
}

export function linkSysctls(link: string): Record<string, string> {
  const folders = ["ipv4/conf", "ipv4/neigh", "ipv6/conf", "ipv6/neigh"].map((folder) => `${folder}/${link}`);
  const names = folders.flatMap((folder) =>
    (ignoring(["ENOENT"], () => readdirSync(`${ROOT}/${folder}`)) ?? []).map((name) => `${folder}/${name}`),
  );
  const entries = names.filter((name) => !SKIPPED.test(name)).map((name) => [name, readSysctl(name)] as const);
  return Object.fromEntries(entries.filter((entry): entry is [string, string] => entry[1] !== undefined));
}

/** The settings that a write to a family's forwarding switch overwrites. Empty for any other `name`. */
export function forwardingSysctls(name: string): string[] {
  const family = { "ipv4/ip_forward": "ipv4", "ipv6/conf/all/forwarding": "ipv6" }[name];
  if (!family) return [];
  const links = readdirSync(`${ROOT}/${family}/conf`).filter((link) => link !== "all");
  return [
    ...links.map((link) => `${family}/conf/${link}/forwarding`),
    ...(family === "ipv4" ? ["ipv4/conf/all/accept_redirects"] : []),
  ];
}
