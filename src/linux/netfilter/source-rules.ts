/**
 * The source check for what no dataplane sees first: what the host sends, and what comes by a NIC that is no uplink.
 * It also stops what Linux would forward into the cluster after its own translation. docs/sources.md has the table.
 */

import { createHash } from "node:crypto";
import {
  bitsOf,
  FAMILIES,
  type Family,
  fromNumber,
  hostPrefix,
  ofFamily,
  rangeOf,
  toBytes,
} from "../../model/address.ts";
import { joinSpans } from "../../model/prefixes.ts";
import { defineKind, type Handler, handle, type Resource } from "../../reconcile/kind.ts";
import { nested, textAttribute, u32 } from "../netlink/attributes.ts";
import { CREATE } from "../netlink/socket.ts";
import { NFT } from "./firewall.ts";
import {
  ACCEPT,
  be32,
  compare,
  DROP,
  data,
  EQUAL,
  HEADER,
  HOOK,
  isOfFamily,
  load,
  loadField,
  META,
  type Message,
  NETWORK_HEADER,
  NftTable,
  NOT_EQUAL,
  REGISTER,
  step,
  TRANSPORT_HEADER,
} from "./nftables.ts";

const TABLE = new NftTable("tapwright-sources");
const UDP = 17;
const [IS_INTERVAL, INTERVAL_END] = [4, 1];
/** nft's numbers for the types of addresses, which it needs only to print them. */
const ADDRESS_TYPE = { 4: 7, 6: 8 } as const;
/** One attribute holds at most 64 kB. */
const SPANS_IN_MESSAGE = 500;
const FIB = { OUTPUT_LINK: 1, ADDRESS_TYPE: 3, OF_SOURCE: 1, OF_DESTINATION: 2, BY_INPUT_LINK: 8 } as const;
const LOCAL_ADDRESS = 2;
const LOOPBACK = 1;
const NAME_SIZE = 16;

export interface SourceSite {
  /** The pod ranges of the whole cluster, and the service ranges. */
  readonly pods: readonly string[];
  readonly services: readonly string[];
  readonly uplinks: readonly number[];
  /** The pod ranges whose packets may come by an uplink on their way into the cluster. */
  readonly byUplinks: readonly string[];
  /** The names of the devices whose packets the dataplane has checked. A "*" at the end stands for any text. */
  readonly checked: readonly string[];
  /** This is given where Linux takes packets out of the tunnel. Those must be sent to one of the `addresses`. */
  readonly tunnel?: { readonly port: number; readonly addresses: readonly string[] };
}

interface SourceRules {
  /** Each rule has this as its comment, which is all that is read back. */
  readonly digest: string;
  readonly site?: SourceSite;
}

const sourceRules = defineKind<SourceRules>("nftables-sources", () => `inet ${TABLE.name}`);

export const sourceCheck = (site: SourceSite): Resource =>
  sourceRules({ digest: createHash("sha256").update(JSON.stringify(site)).digest("hex").slice(0, 16), site });

export const removeSourceCheck = (): void => TABLE.remove();

type SetName = "pods" | "cluster" | "by-uplinks" | "tunnel-ends";

const setsOf = ({ pods, services, byUplinks, tunnel }: SourceSite): [SetName, readonly string[]][] => [
  ["pods", pods],
  ["cluster", [...pods, ...services]],
  ["by-uplinks", byUplinks],
  ["tunnel-ends", tunnel?.addresses.map(hostPrefix) ?? []],
];

function setMessages(set: SetName, family: Family, prefixes: readonly string[], id: number): Message[] {
  const name = textAttribute(2, `${set}-ipv${family}`);
  const key = (value: bigint): Buffer => data(1, toBytes(fromNumber(value, family)));
  const spans = joinSpans(ofFamily(prefixes, family).map(rangeOf)).map(([first, last]) =>
    Buffer.concat([
      nested(1, key(first)),
      ...((last + 1n) >> BigInt(bitsOf(family)) ? [] : [nested(1, key(last + 1n), be32(3, INTERVAL_END))]),
    ]),
  );
  const shape = [be32(3, IS_INTERVAL), be32(4, ADDRESS_TYPE[family]), be32(5, HEADER[family].length), be32(10, id)];
  const messages: Message[] = [[NFT.NEWSET, CREATE, TABLE.body(name, ...shape)]];
  for (let at = 0; at < spans.length; at += SPANS_IN_MESSAGE)
    messages.push([NFT.NEWSETELEM, CREATE, TABLE.body(name, nested(3, ...spans.slice(at, at + SPANS_IN_MESSAGE)))]);
  return messages;
}

const isInSet = (which: "source" | "destination", set: SetName, family: Family): Buffer[] => [
  ...isOfFamily(family),
  loadField(NETWORK_HEADER, HEADER[family][which], HEADER[family].length),
  step("lookup", textAttribute(1, `${set}-ipv${family}`), be32(2, REGISTER)),
];

const cameBy = (link: number): Buffer[] => [load(META.INPUT_LINK), compare(EQUAL, u32(link))];

function cameByName(name: string): Buffer[] {
  const text = Buffer.from(name.replace(/\*$/, ""));
  return [load(META.INPUT_NAME), compare(EQUAL, name.endsWith("*") ? text : Buffer.concat([text], NAME_SIZE))];
}

const askRoutes = (result: number, flags: number, answer: number, test: number = EQUAL): Buffer[] => [
  step("fib", be32(1, REGISTER), be32(2, result), be32(3, flags)),
  compare(test, u32(answer)),
];
const IS_FOR_HOST = askRoutes(FIB.ADDRESS_TYPE, FIB.OF_DESTINATION, LOCAL_ADDRESS);
const IS_FOR_OTHERS = askRoutes(FIB.ADDRESS_TYPE, FIB.OF_DESTINATION, LOCAL_ADDRESS, NOT_EQUAL);
const HAS_OWN_SOURCE = askRoutes(FIB.ADDRESS_TYPE, FIB.OF_SOURCE, LOCAL_ADDRESS);
/**
 * The host's route back to the source does not lead out by the link that the packet came by. Linux 5.15 answers this
 * only before it routes the packet, so such rules have chains of their own.
 */
const CAME_THE_WRONG_WAY = askRoutes(FIB.OUTPUT_LINK, FIB.OF_SOURCE | FIB.BY_INPUT_LINK, 0);

type Rule = readonly [chain: string, steps: readonly Buffer[]];

const inChain = (chain: string, rules: readonly Buffer[][]): Rule[] => rules.map((steps) => [chain, steps]);

function forwardedRules({ uplinks, checked }: SourceSite): Rule[] {
  const fromPodIntoCluster = (family: Family): Buffer[] => [
    ...isInSet("source", "pods", family),
    ...isInSet("destination", "cluster", family),
  ];
  const believed = [
    ...checked.map((name) => [...cameByName(name), ACCEPT]),
    ...FAMILIES.flatMap((family) =>
      uplinks.map((link) => [...cameBy(link), ...isInSet("source", "by-uplinks", family), ACCEPT]),
    ),
  ];
  const strayed = FAMILIES.map((family) => [
    ...fromPodIntoCluster(family),
    ...CAME_THE_WRONG_WAY,
    ...IS_FOR_OTHERS,
    DROP,
  ]);
  const forged = FAMILIES.flatMap((family) => [
    ...uplinks.map((link) => [...cameBy(link), ...fromPodIntoCluster(family), DROP]),
    [...isInSet("destination", "cluster", family), ...HAS_OWN_SOURCE, DROP],
  ]);
  return [...inChain("to-forward", [...believed, ...strayed]), ...inChain("forwarded", [...believed, ...forged])];
}

const sentRules = (): Rule[] =>
  FAMILIES.flatMap((family): Rule[] => [
    ["sent", [...isInSet("source", "pods", family), ...HAS_OWN_SOURCE, ACCEPT]],
    ["sent", [...isInSet("source", "pods", family), DROP]],
  ]);

function tunnelRules({ tunnel, uplinks }: SourceSite): Rule[] {
  if (!tunnel) return [];
  const toPort = [
    ...[load(META.PROTOCOL), compare(EQUAL, Uint8Array.of(UDP))],
    ...[loadField(TRANSPORT_HEADER, 2, 2), compare(EQUAL, Uint8Array.of(tunnel.port >> 8, tunnel.port & 0xff))],
  ];
  const believed = [...uplinks, LOOPBACK].map((link) => [...cameBy(link), ACCEPT]);
  const toEnds = FAMILIES.map((family) => [...toPort, ...isInSet("destination", "tunnel-ends", family), ACCEPT]);
  return [
    ...inChain("to-tunnel", [...believed, [...toPort, ...CAME_THE_WRONG_WAY, ...IS_FOR_HOST, DROP]]),
    ...inChain("tunnel", [...believed, ...toEnds, [...toPort, DROP]]),
  ];
}

const rulesOf = (site: SourceSite): Rule[] => [...forwardedRules(site), ...sentRules(), ...tunnelRules(site)];

function put({ digest, site }: SourceRules): void {
  if (!site) return;
  const sets = setsOf(site).flatMap(([set, prefixes]) => FAMILIES.map((family) => [set, family, prefixes] as const));
  TABLE.replace([
    TABLE.chain("to-forward", "filter", HOOK.PREROUTING, 0),
    TABLE.chain("forwarded", "filter", HOOK.FORWARD, 0),
    TABLE.chain("sent", "filter", HOOK.OUTPUT, 0),
    ...(site.tunnel
      ? [TABLE.chain("to-tunnel", "filter", HOOK.PREROUTING, 0), TABLE.chain("tunnel", "filter", HOOK.INPUT, 0)]
      : []),
    ...sets.flatMap((set, position) => setMessages(...set, position + 1)),
    ...rulesOf(site).map(([chain, steps]) => TABLE.rule(chain, steps, digest)),
  ]);
}

export const sourceCheckRules = (): Handler =>
  handle(sourceRules, {
    list(wanted) {
      const comments = TABLE.describeRules();
      const isWhole = ({ digest, site }: SourceRules): boolean =>
        comments.length === (site && rulesOf(site).length) && comments.every((comment) => comment === digest);
      return comments.length > 0 ? [[...wanted].find(isWhole) ?? { digest: comments[0] ?? "" }] : [];
    },
    create: put,
    update: put,
    remove: removeSourceCheck,
    showCommand: () => TABLE.showCommand,
  });
