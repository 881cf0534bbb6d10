/** The classifier stages that keep clients from a frontend or a backend, since cnat itself turns nobody away. */
import { contains, type Family, familyOf, hostPrefix, ofFamily } from "../model/address.ts";
import { type CompiledPolicy, type FlatRule, PROTOCOLS } from "../model/policy.ts";
import type { Endpoint } from "../model/service.ts";
import * as match from "../vpp/classifier/match.ts";
import { type Bits, type Stage, type Verdict, when } from "../vpp/classifier/match.ts";
import type { Frontend } from "./compile.ts";

type Port = Endpoint & { readonly protocol: number };

export const to = (address: string): Bits => match.destination(hostPrefix(address));
export const toPort = ({ address, port }: Endpoint, protocol: number): Bits[] => [
  to(address),
  match.protocol(familyOf(address), protocol),
  match.destinationPort(familyOf(address), port),
];
const wholeTo = (port: Port): Bits[] => [...toPort(port, port.protocol), ...match.whole(familyOf(port.address))];
/** A TCP connection is judged when it opens, and goes on whatever changes later. */
const opening = (port: Port): Bits[] => [
  ...wholeTo(port),
  ...(port.protocol === PROTOCOLS.tcp ? [match.opensTcp(familyOf(port.address))] : []),
];

/** Returns the ranges of the clients that a frontend serves, or `undefined` if it serves all. */
function clientsOf(
  { sourceRanges, onlyElsewhere, external }: Frontend,
  pods: readonly string[],
): readonly string[] | undefined {
  if (!onlyElsewhere) return sourceRanges;
  // Its translation is for the node's pods alone.
  const own = external ? pods : [];
  const common = (range: string): string[] =>
    own.flatMap((each) => (contains(range, each) ? each : contains(each, range) ? range : []));
  return sourceRanges ? sourceRanges.flatMap(common) : own;
}

/** These are for the gates, by which all clients come. A punt lets a packet in. `pods` has the node's pod ranges. */
export function gateScreen(family: Family, exposed: readonly Frontend[], pods: readonly string[]): Stage[] {
  const screened = exposed.flatMap((frontend) => {
    const ranges = familyOf(frontend.address) === family ? clientsOf(frontend, ofFamily(pods, family)) : undefined;
    return ranges ? { frontend, ranges } : [];
  });
  const served = screened.flatMap(({ frontend, ranges }) =>
    ranges.map((range) => [match.source(range), ...wholeTo(frontend)]),
  );
  return [
    ...when("punt", served),
    ...when(
      "drop",
      screened.map(({ frontend }) => opening(frontend)),
    ),
  ];
}

const covers = ({ protocol, ports, to: prefix }: FlatRule, backend: Port): boolean =>
  (protocol === undefined || protocol === backend.protocol) &&
  (!ports || (ports[0] <= backend.port && backend.port <= ports[1])) &&
  contains(prefix, hostPrefix(backend.address));

/**
 * A backend on the host sees its clients as the tunnel address, which policy trusts. So its rules are applied here,
 * while the packet still has the client's address. `onward` is the verdict for a packet that may go on.
 */
export function policyScreen(
  family: Family,
  backends: readonly Port[],
  { rules, trusted }: CompiledPolicy,
  onward: Verdict,
): Stage[] {
  const relevant = rules
    .map((rule) => ({ rule, covered: backends.filter((backend) => covers(rule, backend)) }))
    .filter(({ covered }) => covered.length > 0);
  const deciding = relevant.slice(0, relevant.findLastIndex(({ rule }) => rule.action !== "allow") + 1);
  if (deciding.length === 0) return [];
  const from = (range: string, ports: readonly Port[]): Bits[][] =>
    ports.map((port) => [match.source(range), ...opening(port)]);
  return [
    ...when(
      onward,
      ofFamily(trusted, family).flatMap((range) => from(range, backends)),
    ),
    ...deciding.flatMap(({ rule, covered }) =>
      when(rule.action === "allow" ? onward : "drop", from(rule.from, covered)),
    ),
  ];
}
