/** What the eBPF dataplane changed on the host that is not its own. That the record exists says that it is installed. */
import { rmSync } from "node:fs";
import { findLink } from "../linux/link.ts";
import { Namespace } from "../linux/namespace.ts";
import { forwardingSysctls, readSysctl, writeSysctl } from "../linux/sysctl.ts";
import { deleteClsactIfEmpty } from "../linux/tc.ts";
import type { RunPaths } from "../model/paths.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { readRecord, writeRecord } from "../store/records.ts";

interface Stored {
  readonly hostCookie: string;
  /** Why this dataplane was chosen. */
  readonly reason: string;
  /** As they were, in the order to restore them in. */
  readonly sysctls: Readonly<Record<string, string>>;
  /** The links whose clsact qdisc we added. */
  readonly qdiscs: readonly string[];
}

export const sysctl = defineKind<{ name: string; value: string }>("sysctl", ({ name }) => name);

export class HostRecord {
  readonly #path: string;
  #stored: Stored | undefined;

  constructor(paths: RunPaths) {
    this.#path = paths.ebpf;
    this.#stored = readRecord<Stored>(this.#path);
    if (this.#stored) Namespace.own.requireSame(this.#stored.hostCookie, paths.root);
  }

  /** Absent unless the dataplane is installed. */
  get reason(): string | undefined {
    return this.#stored?.reason;
  }

  changed(name: string): boolean {
    return this.#stored?.sysctls[name] !== undefined;
  }

  begin(reason: string): void {
    if (!this.#stored) this.#write({ reason });
  }

  noteQdisc(link: string): void {
    const qdiscs = this.#stored?.qdiscs ?? [];
    // Those on our own devices go with the devices.
    if (!/^(vxlan\.calico|twpod\d+)$/.test(link) && !qdiscs.includes(link)) this.#write({ qdiscs: [...qdiscs, link] });
  }

  sysctls(): Handler {
    const put = ({ name, value }: { name: string; value: string }): void => {
      // Turning forwarding on or off overwrites the setting of every link.
      const touched = [name, ...forwardingSysctls(name)].filter((each) => !this.changed(each));
      const before = touched.flatMap((each) =>
        readSysctl(each) === undefined ? [] : [[each, readSysctl(each)] as [string, string]],
      );
      if (before.length > 0) this.#write({ sysctls: { ...Object.fromEntries(before), ...this.#stored?.sysctls } });
      writeSysctl(name, value);
    };
    return handle(sysctl, {
      list: (wanted) => [...wanted].map(({ name }) => ({ name, value: readSysctl(name) ?? "" })),
      create: put,
      update: put,
      remove: () => {},
      showCommand: ({ name }) => `cat /proc/sys/net/${name}`,
    });
  }

  restore(): void {
    const { netlink } = Namespace.own;
    for (const [name, value] of Object.entries(this.#stored?.sysctls ?? {})) writeSysctl(name, value);
    for (const link of this.#stored?.qdiscs.flatMap((name) => findLink(netlink, name) ?? []) ?? [])
      deleteClsactIfEmpty(netlink, link.index);
    rmSync(this.#path, { force: true });
    this.#stored = undefined;
  }

  #write(change: Partial<Stored>): void {
    const stored = {
      hostCookie: Namespace.own.netlink.namespaceCookie,
      reason: "",
      sysctls: {},
      qdiscs: [],
      ...this.#stored,
      ...change,
    };
    writeRecord(this.#path, stored);
    this.#stored = stored;
  }
}
