/** What the host's netfilter rules mean for us. They are read, never changed. */
import { closeSync, readFileSync } from "node:fs";
import { Attributes, textOf } from "./attributes.ts";
import { ignoring, libc, SOCK_CLOEXEC } from "./libc.ts";
import { NETLINK_NETFILTER, Netlink } from "./netlink.ts";

const nft = (message: number): number => (10 << 8) | message;
export const NFT = {
  NEWTABLE: nft(0),
  DELTABLE: nft(2),
  NEWCHAIN: nft(3),
  GETCHAIN: nft(4),
  NEWRULE: nft(6),
  GETRULE: nft(7),
  DELRULE: nft(8),
  NEWSET: nft(9),
  NEWSETELEM: nft(12),
  GETSETELEM: nft(13),
  DELSETELEM: nft(14),
  GETFLOWTABLE: nft(23),
} as const;
const FAMILY_NAMES: Readonly<Record<number, string>> = { 1: "inet", 2: "ip", 10: "ip6" };
const FORWARD = 2;
const NF_DROP = 0;
const ABSENT = ["ENOTSUP", "EINVAL", "EPROTONOSUPPORT", "EPERM", "ENOENT", "ENOPROTOOPT"];

export function dumpNftables<T>(
  type: number,
  parse: (attributes: Attributes, family: number) => T | undefined,
  filter: Buffer = Buffer.alloc(4),
): T[] {
  const netlink = ignoring(ABSENT, () => new Netlink(NETLINK_NETFILTER));
  try {
    return (
      ignoring(ABSENT, () =>
        netlink?.dump("read nftables", type, filter, (body) => parse(new Attributes(body, 4), body.readUInt8(0))),
      ) ?? []
    );
  } finally {
    netlink?.close();
  }
}

/** Chains and flowtables that are bound to the link, and would lose it if it left the namespace. */
export function nftablesBoundTo(link: string): string[] {
  const names = (list: Attributes): string[] => list.all(1).map(textOf);
  return [
    ...dumpNftables(NFT.GETCHAIN, (chain) => {
      const bound = [chain.nested(4).text(3), ...names(chain.nested(4).nested(4))].includes(link);
      return bound ? `chain ${chain.text(3)} of table ${chain.text(1)}` : undefined;
    }),
    ...dumpNftables(NFT.GETFLOWTABLE, (table) =>
      names(table.nested(3).nested(3)).includes(link)
        ? `flowtable ${table.text(2)} of table ${table.text(1)}`
        : undefined,
    ),
  ];
}

/** Whether a rule does nothing but count, log, and drop or reject. */
function refusesAll(rule: Attributes): boolean {
  const steps = rule
    .nested(4)
    .all(1)
    .map((bytes) => new Attributes(bytes));
  const [only, ...others] = steps.filter((step) => !["counter", "log"].includes(step.text(1) ?? ""));
  if (!only || others.length > 0) return false;
  const verdict = only.nested(2).nested(2).nested(2).bytes(1)?.readInt32BE();
  return (
    only.text(1) === "reject" ||
    (only.text(1) === "immediate" && verdict === NF_DROP) ||
    only.nested(2).text(1) === "REJECT"
  );
}

/** The kernel's own copy of a legacy table: its chains' policies sit in entries at known offsets. */
function legacyDropsForwarded(name: "ip" | "ip6"): boolean {
  // Asking for a table that is not listed would create it.
  if (
    !ignoring(["ENOENT", "EACCES"], () => readFileSync(`/proc/thread-self/net/${name}_tables_names`, "utf8"))?.includes(
      "filter",
    )
  )
    return false;
  const [domain, level, targetOffsetAt] = name === "ip" ? [2, 0, 88] : [10, 41, 140];
  const fd = libc.socket(domain, 3 | SOCK_CLOEXEC, 255);
  const get = (option: number, size: number, fill: (request: Buffer) => void = () => {}): Buffer => {
    const request = Buffer.alloc(size);
    request.write("filter");
    fill(request);
    libc.getsockopt(fd, level, option, request, Int32Array.of(size));
    return request;
  };
  try {
    const info = get(64, 84);
    const size = info.readUInt32LE(80);
    const policy = get(65, 40 + size, (request) => request.writeUInt32LE(size, 32)).subarray(
      40 + info.readUInt32LE(56 + FORWARD * 4),
    );
    return policy.readInt32LE(policy.readUInt16LE(targetOffsetAt) + 32) === -NF_DROP - 1;
  } finally {
    closeSync(fd);
  }
}

/** The chains that drop whatever forwarded traffic their rules do not accept. */
export function forwardDroppers(): string[] {
  const chains = dumpNftables(NFT.GETCHAIN, (chain, family) => {
    if (!FAMILY_NAMES[family] || chain.nested(4).bytes(1)?.readUInt32BE() !== FORWARD) return undefined;
    return {
      name: `${FAMILY_NAMES[family]} ${chain.text(1)} ${chain.text(3)}`,
      drops: chain.bytes(5)?.readUInt32BE() === NF_DROP,
    };
  });
  const rules = chains.every(({ drops }) => drops)
    ? []
    : dumpNftables(NFT.GETRULE, (rule, family) =>
        refusesAll(rule) ? `${FAMILY_NAMES[family]} ${rule.text(1)} ${rule.text(2)}` : undefined,
      );
  const legacy = (["ip", "ip6"] as const).filter((name) => ignoring(ABSENT, () => legacyDropsForwarded(name)));
  return [
    ...chains
      .filter(({ name, drops }) => drops || rules.includes(name))
      .map(({ name }) => `the nftables chain ${name}`),
    ...legacy.map((name) => `the FORWARD chain of ${name}tables-legacy`),
  ];
}
