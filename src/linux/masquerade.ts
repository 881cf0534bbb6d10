/** Our own nftables table, whose rules masquerade the pods' packets that Linux forwards. */

import { createHash } from "node:crypto";
import { familyOf, fromNumber, rangeOf, toBytes } from "../model/address.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { Attributes, attribute, join, nested, textAttribute, textOf, u32 } from "./attributes.ts";
import { dumpNftables, NFT } from "./firewall.ts";
import { ignoring } from "./libc.ts";
import { APPEND, CREATE, NETLINK_NETFILTER, Netlink } from "./netlink.ts";

const TABLE = "tapwright";
const CHAIN = "masquerading";
const INET = 1;
/** OUR_MARK in bpf/forward.h, in the machine's byte order. */
const MARK = Uint8Array.of(0, 0x20, 0, 0);
const POSTROUTING = 4;
const SOURCE_NAT_PRIORITY = 100;
const REGISTER = 1;

const META = { MARK: 3, OUTPUT_LINK: 5, FAMILY: 15 } as const;
const NETWORK_HEADER = 1;
const [EQUAL, NOT_EQUAL] = [0, 1];
const USER_DATA = 7;
/** Where each family has its addresses, and its number in netfilter. */
const HEADER = {
  4: { number: 2, source: 12, destination: 16 },
  6: { number: 10, source: 8, destination: 24 },
} as const;

/** What the pods send is masqueraded, unless it is for one of `except` or leaves by one of the links. */
export interface PodSources {
  readonly ranges: readonly string[];
  readonly except: readonly string[];
  readonly links: readonly number[];
}

interface Rules {
  /** The names of the rules' steps or, for `sources`, their digest. This is all that is read back. */
  readonly steps: string;
  readonly sources?: PodSources;
}

const masqueradeRule = defineKind<Rules>("nftables-masquerade", () => `inet ${TABLE}`);

/** This is for the packets that the eBPF datapath has marked. */
export const MASQUERADE = masqueradeRule({ steps: "meta bitwise cmp masq" });

export function masqueradePods(sources: PodSources): Resource {
  const digest = createHash("sha256").update(JSON.stringify(sources)).digest("hex").slice(0, 16);
  return masqueradeRule({ steps: digest, sources });
}

function be32(type: number, value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return attribute(type, bytes);
}

const data = (type: number, value: Uint8Array): Buffer => nested(type, attribute(1, value));
const step = (name: string, ...members: Buffer[]): Buffer => nested(1, textAttribute(1, name), nested(2, ...members));
const inTable = (...members: Buffer[]): Buffer =>
  join(Uint8Array.of(INET, 0, 0, 0), textAttribute(1, TABLE), ...members);

/** All or nothing. The table is made before it is deleted, since deleting one that is absent is an error. */
function replaceTable(...then: (readonly [type: number, flags: number, body: Buffer])[]): void {
  const netlink = new Netlink(NETLINK_NETFILTER);
  try {
    netlink.batch(`change the nftables table ${TABLE}`, [
      [NFT.NEWTABLE, CREATE, inTable()],
      [NFT.DELTABLE, 0, inTable()],
      ...then,
    ]);
  } finally {
    netlink.close();
  }
}

export const removeMasquerade = (): void => ignoring(["ENOTSUP", "EPROTONOSUPPORT"], () => replaceTable());

const load = (key: number): Buffer => step("meta", be32(1, REGISTER), be32(2, key));
const compare = (how: number, value: Uint8Array): Buffer =>
  step("cmp", be32(1, REGISTER), be32(2, how), data(3, value));
const mask = (bits: Uint8Array): Buffer =>
  step(
    "bitwise",
    be32(1, REGISTER),
    be32(2, REGISTER),
    be32(3, bits.length),
    data(4, bits),
    data(5, new Uint8Array(bits.length)),
  );

function isWithin(prefix: string, which: "source" | "destination"): Buffer[] {
  const family = familyOf(prefix);
  const [first, last] = rangeOf(prefix);
  const address = toBytes(fromNumber(first, family));
  const bits = toBytes(fromNumber(last - first, family)).map((byte) => ~byte);
  const field = [be32(2, NETWORK_HEADER), be32(3, HEADER[family][which]), be32(4, address.length)];
  return [
    load(META.FAMILY),
    compare(EQUAL, Uint8Array.of(HEADER[family].number)),
    step("payload", be32(1, REGISTER), ...field),
    mask(bits),
    compare(EQUAL, address),
  ];
}

function rulesFor(sources: PodSources | undefined): Buffer[][] {
  if (!sources) return [[load(META.MARK), mask(MARK), compare(EQUAL, MARK), step("masq")]];
  const accept = step("immediate", be32(1, 0), nested(2, nested(2, be32(1, 1))));
  const elsewhere = sources.links.flatMap((link) => [load(META.OUTPUT_LINK), compare(NOT_EQUAL, u32(link))]);
  return [
    ...sources.except.map((prefix) => [...isWithin(prefix, "destination"), accept]),
    ...sources.ranges.map((prefix) => [...isWithin(prefix, "source"), ...elsewhere, step("masq")]),
  ];
}

function put({ steps, sources }: Rules): void {
  const hook = nested(4, be32(1, POSTROUTING), be32(2, SOURCE_NAT_PRIORITY));
  const rules = rulesFor(sources);
  // nft shows this as the rule's comment.
  const comment = Buffer.from(`${steps} of ${rules.length}\0`);
  const note = sources ? [attribute(USER_DATA, join(Uint8Array.of(0, comment.length), comment))] : [];
  replaceTable(
    [NFT.NEWTABLE, CREATE, inTable()],
    [NFT.NEWCHAIN, CREATE, inTable(textAttribute(3, CHAIN), hook, textAttribute(7, "nat"))],
    ...rules.map(
      (rule) => [NFT.NEWRULE, CREATE | APPEND, inTable(textAttribute(2, CHAIN), nested(4, ...rule), ...note)] as const,
    ),
  );
}

/** Returns a rule's comment or, if it has none, the names of its steps. */
function describe(rule: Attributes): string {
  const comment = rule.bytes(USER_DATA);
  const names = rule
    .nested(4)
    .all(1)
    .map((bytes) => new Attributes(bytes).text(1));
  return comment ? textOf(comment.subarray(2)) : names.join(" ");
}

export function masqueradeRules(): Handler {
  return handle(masqueradeRule, {
    list(wanted) {
      const rules = dumpNftables(
        NFT.GETRULE,
        (rule) => (rule.text(1) === TABLE ? describe(rule) : undefined),
        inTable(),
      );
      if (rules.length === 0) return [];
      const isWhole = ({ steps }: Rules): boolean =>
        rules.every((comment) => comment === `${steps} of ${rules.length}`);
      return [[...wanted].find(isWhole) ?? { steps: rules.join(" ") }];
    },
    create: put,
    update: put,
    remove: removeMasquerade,
    showCommand: () => `nft list table inet ${TABLE}`,
  });
}
