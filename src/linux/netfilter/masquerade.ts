/** Our own nftables table, whose rules masquerade the pods' packets that Linux forwards. */

import { createHash } from "node:crypto";
import { familyOf } from "../../model/address.ts";
import { defineKind, type Handler, handle, type Resource } from "../../reconcile/kind.ts";
import { u32 } from "../netlink/attributes.ts";
import {
  ACCEPT,
  compare,
  EQUAL,
  HOOK,
  hasAddressIn,
  isOfFamily,
  load,
  META,
  mask,
  NftTable,
  NOT_EQUAL,
  step,
} from "./nftables.ts";

const TABLE = new NftTable("tapwright");
const CHAIN = "masquerading";
/** OUR_MARK in bpf/forward.h, in the machine's byte order. */
const MARK = Uint8Array.of(0, 0x20, 0, 0);
const SOURCE_NAT_PRIORITY = 100;
const ANYWHERE = "anywhere ";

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

const masqueradeRule = defineKind<Rules>("nftables-masquerade", () => `inet ${TABLE.name}`);

/** This is for the packets that the eBPF datapath has marked. */
export const MASQUERADE = masqueradeRule({ steps: "meta bitwise cmp masq" });

export function masqueradePods(sources: PodSources): Resource {
  const digest = createHash("sha256").update(JSON.stringify(sources)).digest("hex").slice(0, 16);
  return masqueradeRule({ steps: (sources.links.length === 0 ? ANYWHERE : "") + digest, sources });
}

/** Whether the rules that Linux has now spare no link. */
export const masqueradesAnywhere = (): boolean => TABLE.describeRules().some((comment) => comment.startsWith(ANYWHERE));

export const removeMasquerade = (): void => TABLE.remove();

const isWithin = (prefix: string, which: "source" | "destination"): Buffer[] => [
  ...isOfFamily(familyOf(prefix)),
  ...hasAddressIn(prefix, which),
];

function rulesFor(sources: PodSources | undefined): Buffer[][] {
  if (!sources) return [[load(META.MARK), mask(MARK), compare(EQUAL, MARK), step("masq")]];
  const elsewhere = sources.links.flatMap((link) => [load(META.OUTPUT_LINK), compare(NOT_EQUAL, u32(link))]);
  return [
    ...sources.except.map((prefix) => [...isWithin(prefix, "destination"), ACCEPT]),
    ...sources.ranges.map((prefix) => [...isWithin(prefix, "source"), ...elsewhere, step("masq")]),
  ];
}

function put({ steps, sources }: Rules): void {
  const rules = rulesFor(sources);
  const comment = sources && `${steps} of ${rules.length}`;
  TABLE.replace([
    TABLE.chain(CHAIN, "nat", HOOK.POSTROUTING, SOURCE_NAT_PRIORITY),
    ...rules.map((rule) => TABLE.rule(CHAIN, rule, comment)),
  ]);
}

export function masqueradeRules(): Handler {
  return handle(masqueradeRule, {
    list(wanted) {
      const rules = TABLE.describeRules();
      if (rules.length === 0) return [];
      const isWhole = ({ steps }: Rules): boolean =>
        rules.every((comment) => comment === `${steps} of ${rules.length}`);
      return [[...wanted].find(isWhole) ?? { steps: rules.join(" ") }];
    },
    create: put,
    update: put,
    remove: removeMasquerade,
    showCommand: () => TABLE.showCommand,
  });
}
