/** Where the host's routes and rules send what this node has for a peer. Linux is asked, since only it can judge every rule. */
import type { Host } from "../linux/host.ts";
import { Namespace } from "../linux/namespace.ts";
import { lookUpRoute, type RouteQuestion, TABLE } from "../linux/netlink/route.ts";
import type { Exit } from "./compile.ts";

/** `uplinks` is given if the dataplane can send by no other link. */
export function exitFor(host: Host, question: RouteQuestion, uplinks: readonly number[] | undefined): Exit {
  const { destination } = question;
  const route = lookUpRoute(Namespace.own.netlink, question);
  const isRuled = route ? route.table !== TABLE.MAIN : host.policy.rules.length > 0;
  if (!route) return { isRuled, obstacle: `the host's routes or rules refuse packets to ${destination}` };
  const { hop } = route;
  if (uplinks?.includes(hop.link) ?? true) return isRuled ? { isRuled, hop } : { isRuled };
  const name = host.links.get(hop.link)?.name ?? "another link";
  return {
    isRuled,
    obstacle: `the host sends packets to ${destination} by ${name}, and VPP can send a tunnel's only by an uplink. Route them by one, or use dataplane: ebpf`,
  };
}
