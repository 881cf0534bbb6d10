/** The commands whose output comes straight from one node, and the bundle of all nodes. */

import { execFileSync } from "node:child_process";
import { closeSync, createWriteStream, mkdirSync, mkdtempSync, openSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { Writable } from "node:stream";
import { finished } from "node:stream/promises";
import { isatty } from "node:tty";
import type { Member } from "../fleet/fleet.ts";
import { Fleet, reportSilent } from "../fleet/fleet.ts";
import { parseAddress } from "../model/address.ts";
import { DEFAULT_RUN_DIR } from "../model/paths.ts";
import { ConfigProblems } from "../model/problems.ts";
import { printable } from "../report/table.ts";
import { resolveEnd } from "./names.ts";

async function relay(
  fleet: Fleet,
  member: Member,
  argv: readonly string[],
  output: Writable,
  input?: string,
): Promise<number> {
  const { signal } = fleet;
  const { status, errors } = await fleet.access
    .exec(fleet.agentOf(member), argv, { input, output, signal })
    .catch((error: unknown) => {
      if (!signal.aborted) throw error;
      return { status: 0, errors: "" };
    });
  if (errors) console.error(errors);
  return status;
}

export const vppctl = (fleet: Fleet, node: string, words: readonly string[]): Promise<number> =>
  relay(fleet, fleet.member(node), ["vppctl", "-s", `${DEFAULT_RUN_DIR}/vpp/cli.sock`, ...words], process.stdout, "");

export interface CaptureFlags {
  readonly namespace?: string | undefined;
  readonly output: string;
  readonly filter?: string | undefined;
  readonly count?: number | undefined;
  readonly seconds?: number | undefined;
  readonly megabytes: number;
}

/** A pod's node is found. An uplink or a host is on the one node of the fleet. */
export async function capture(
  fleet: Fleet,
  where: string,
  { namespace = "default", output, filter, count, seconds, megabytes }: CaptureFlags,
): Promise<number> {
  const isOfNode = where === "uplink" || where === "host";
  if (isOfNode && fleet.members.length > 1)
    throw new ConfigProblems([`name the node whose ${where} is meant, with --node`]);
  if (output === "-" && isatty(1)) throw new ConfigProblems(["give --output FILE, or pipe this into `tcpdump -nr -`"]);
  // A pod's interface, such as :net1, may follow its name.
  const port = (!parseAddress(where) && /:[^:]+$/.exec(where)?.[0]) || "";
  const {
    name,
    node = "",
    note,
  } = isOfNode
    ? { name: where, node: fleet.members[0]?.node, note: undefined }
    : await resolveEnd(fleet, where.slice(0, where.length - port.length), namespace, false);
  const flags = Object.entries({ filter, count, seconds, megabytes }).flatMap(([flag, value]) =>
    value === undefined ? [] : `--${flag}=${value}`,
  );
  const member = fleet.member(node);
  const file = output === "-" ? undefined : createWriteStream("", { fd: openSync(output, "w", 0o600) });
  console.error([note, `capturing on node ${node}`].filter(Boolean).join("\n"));
  try {
    return await relay(
      fleet,
      member,
      ["tapwright", "--tethered", "capture", ...flags, "--", name.replace(/^pod\//, "") + port],
      file ?? process.stdout,
    );
  } finally {
    if (file) await finished(file.end());
  }
}

export async function bundle(fleet: Fleet, output: string): Promise<number> {
  const archive = openSync(output, "w", 0o600);
  const scratch = mkdtempSync(join(tmpdir(), "tapwright-"));
  const folder = "tapwright-cluster-bundle";
  mkdirSync(join(scratch, folder));
  try {
    const replies = await fleet.each("gathering", async (member) => {
      const { status, bytes, errors } = await fleet.collect(
        fleet.agentOf(member),
        ["tapwright", "--tethered", "bundle", "--output=-"],
        { patience: 6 },
      );
      if (status !== 0) throw new Error(printable(errors));
      writeFileSync(join(scratch, folder, `${encodeURIComponent(member.node)}.tar.gz`), bytes);
    });
    writeFileSync(
      join(scratch, folder, "nodes.txt"),
      replies.map(({ node, failure = "gathered" }) => `${node}: ${failure}\n`).join(""),
    );
    execFileSync("tar", ["-czf", "-", "-C", scratch, folder], { stdio: ["ignore", archive, "pipe"] });
    console.error(
      `wrote ${output}. It names the cluster's addresses, pods and services, so read it before you publish it.`,
    );
    return reportSilent(replies);
  } finally {
    closeSync(archive);
    rmSync(scratch, { recursive: true, force: true });
  }
}
