/** Our own nftables table, whose one rule masquerades the packets that the datapath has marked. */
import { Attributes, attribute, join, nested, textAttribute, textOf } from "../linux/attributes.ts";
import { dumpNftables, NFT } from "../linux/firewall.ts";
import { ignoring } from "../linux/libc.ts";
import { APPEND, CREATE, NETLINK_NETFILTER, Netlink } from "../linux/netlink.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";

const TABLE = "tapwright";
const CHAIN = "masquerading";
const INET = 1;
/** OUR_MARK in bpf/forward.h, in the machine's byte order. */
const MARK = Uint8Array.of(0, 0x20, 0, 0);
const POSTROUTING = 4;
const SOURCE_NAT_PRIORITY = 100;
const REGISTER = 1;

const masqueradeRule = defineKind<{ steps: string }>("nftables-masquerade", () => `inet ${TABLE}`);
export const MASQUERADE = masqueradeRule({ steps: "meta bitwise cmp masq" });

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

function put(): void {
  const hook = nested(4, be32(1, POSTROUTING), be32(2, SOURCE_NAT_PRIORITY));
  const steps = nested(
    4,
    step("meta", be32(1, REGISTER), be32(2, 3)),
    step("bitwise", be32(1, REGISTER), be32(2, REGISTER), be32(3, 4), data(4, MARK), data(5, new Uint8Array(4))),
    step("cmp", be32(1, REGISTER), be32(2, 0), data(3, MARK)),
    step("masq"),
  );
  replaceTable(
    [NFT.NEWTABLE, CREATE, inTable()],
    [NFT.NEWCHAIN, CREATE, inTable(textAttribute(3, CHAIN), hook, textAttribute(7, "nat"))],
    [NFT.NEWRULE, CREATE | APPEND, inTable(textAttribute(2, CHAIN), steps)],
  );
}

export function masqueradeRules(): Handler {
  const namesOf = (rule: Attributes): string[] =>
    rule
      .nested(4)
      .all(1)
      .map((bytes) => textOf(new Attributes(bytes).bytes(1) ?? Buffer.alloc(0)));
  return handle(masqueradeRule, {
    list() {
      const rules = dumpNftables(
        NFT.GETRULE,
        (rule) => (rule.text(1) === TABLE ? namesOf(rule) : undefined),
        inTable(),
      );
      return rules.length > 0 ? [{ steps: rules.flat().join(" ") }] : [];
    },
    create: put,
    update: put,
    remove: removeMasquerade,
    showCommand: () => `nft list table inet ${TABLE}`,
  });
}
