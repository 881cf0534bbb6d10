/** What must be true of the host before anything on it is touched. Each problem comes with its remedy. */

import type { Host } from "../linux/host.ts";
import { ETHERNET, isUp, type Link } from "../linux/netlink/link.ts";
import { dependents } from "../linux/nic/dependents.ts";
import { leaseProblems, leaseWarnings } from "../linux/nic/network-managers.ts";
import { takeSnapshot } from "../linux/nic/snapshot.ts";
import { packetSocketOwners } from "../linux/packets/packet-sockets.ts";
import { addressOf, familyOf, isLinkLocal6, ofFamily, overlaps } from "../model/address.ts";
import { hostRouteMtu, MIN_IPV6_MTU } from "../model/cluster.ts";
import type { NodeModel, NodeView } from "../model/node.ts";
import { pathMtu } from "../model/node.ts";
import type { Settings } from "../model/settings.ts";
import { networkProblems } from "../network/resources.ts";
import { keyFileProblems } from "../peer/key.ts";
import { unlistedAddresses } from "../peer/unlisted.ts";
import { driverNamed } from "../uplink/drivers/index.ts";
import { unfollowedPolicy } from "../uplink/mirror/policy-routes.ts";
import { carriedWith, lowerOf, stackObjections } from "../uplink/takeover/stack.ts";
import { podsFor } from "../vpp/startup.ts";

/** What neither dataplane could work with. */
export const hostProblems = (node: NodeView, host: Host): string[] => [
  ...uplinkProblems(node, host),
  ...keyFileProblems(node.settings),
  ...networkProblems(node, host),
];

function uplinkProblems({ settings, podCidrs, overhead }: NodeView, host: Host): string[] {
  const ranges = [...podCidrs, ...settings.serviceCidrs];
  const links = settings.uplinks.map(({ name }) => host.link(name));
  return settings.uplinks.flatMap(({ name }, position) => {
    const link = links[position];
    if (!link) {
      const present = [...host.links.values()].filter(({ type }) => type === ETHERNET).map((each) => each.name);
      return `${name}: no such interface. This namespace has: ${present.slice(0, 20).join(", ") || "no Ethernet interface"}.`;
    }
    if (links.indexOf(link) !== position) return `${name}: it is another name of an uplink that is already listed.`;
    if (link.type !== ETHERNET) return `${name}: not an Ethernet interface. Name the NIC itself.`;
    const mtu = pathMtu({ settings, overhead }, link.mtu);
    const small = ofFamily(ranges, 6).length > 0 && hostRouteMtu(mtu, overhead) < MIN_IPV6_MTU;
    const limit = mtu < link.mtu ? `overlay.mtu: ${settings.overlay.mtu}` : `${name}: MTU ${mtu}`;
    const subnets = host.addressesOf(link.index).map(({ prefix }) => prefix);
    const clashes = subnets.flatMap((subnet) =>
      ranges.filter((range) => overlaps(range, subnet)).map((range) => [subnet, range]),
    );
    return [
      ...(small ? [`${limit} leaves pods less than IPv6's ${MIN_IPV6_MTU}. Raise it, or drop the IPv6 ranges.`] : []),
      ...clashes.map(
        ([subnet, range]) =>
          `${name}: its address ${subnet} overlaps the pod or service range ${range}. Choose another range.`,
      ),
    ];
  });
}

const isLeased = ({ index }: Link, host: Host): boolean =>
  host.addressesOf(index).some(({ validUntil }) => validUntil !== undefined);

/** VPP refuses to have one subnet on two interfaces. */
function sharedSubnets(link: Link, uplinks: readonly Link[], host: Host): string[] {
  const subnetsOf = ({ index }: Link): string[] =>
    host.addressesOf(index).flatMap(({ prefix }) => (isLinkLocal6(prefix) ? [] : prefix));
  return uplinks
    .slice(0, uplinks.indexOf(link))
    .filter((other) => subnetsOf(other).some((theirs) => subnetsOf(link).some((own) => overlaps(own, theirs))))
    .map(({ name }) => `it shares a subnet with the uplink ${name}`);
}

/** Returns the links that taps will stand in for. A driver that binds NICs takes a VLAN's lower link along. */
export const linksToReplace = ({ uplinks }: Settings, host: Host): Link[] =>
  uplinks.flatMap(({ name, driver }) => {
    const link = host.link(name);
    const lower = link && driver !== "auto" && driverNamed[driver].binds ? lowerOf(link) : undefined;
    return [link, lower].filter((each) => each !== undefined);
  });

/** What keeps the NICs, as they stand in Linux, from being handed to VPP. */
export function takeoverProblems({ settings, podCidrs }: NodeView, host: Host): string[] {
  const links = settings.uplinks.flatMap(({ name }) => host.link(name) ?? []).filter(({ type }) => type === ETHERNET);
  const indexes = links.map(({ index }) => index);
  const ours = (range: string): number => (familyOf(range) === 4 ? 0 : 1024);
  const taken = [...podCidrs, ...settings.serviceCidrs].filter((range) =>
    host.routes.get(range)?.some(({ metric }) => metric === ours(range)),
  );
  return [
    ...links.flatMap((link) => [
      ...(isUp(link) ? [] : [`${link.name}: it is down. Bring it up first.`]),
      ...[
        ...dependents(takeSnapshot(link), carriedWith(link)),
        ...stackObjections(link, indexes),
        ...unfollowedPolicy(host, [link.index]),
        ...sharedSubnets(link, links, host),
      ].map((what) => `${link.name}: cannot hand it to VPP: ${what}. Remove that, or set dataplane: ebpf.`),
    ]),
    ...linksToReplace(settings, host)
      .filter((link) => isLeased(link, host))
      .flatMap(leaseProblems),
    ...taken.map(
      (range) =>
        `the host already has a route to ${range}, where tapwright needs its own. Delete it, or raise its metric.`,
    ),
  ];
}

/** Programs that will not notice that the NIC has become a tap. */
export function takeoverWarnings(settings: Settings, host: Host): string[] {
  const cutOff =
    "has a packet socket on it, which Linux cuts off when the NIC leaves. Restart it after the takeover and after the release, unless it reopens the socket itself.";
  return linksToReplace(settings, host).flatMap((link) => [
    // These two start afresh on every new link.
    ...packetSocketOwners(link.index).flatMap((owner) =>
      /^(systemd-network|NetworkManager)/.test(owner) ? [] : `${link.name}: ${owner} ${cutOff}`,
    ),
    ...(isLeased(link, host) ? leaseWarnings(link) : []),
  ]);
}

export function bufferProblems({ vpp, uplinks, maxPods }: Settings): string[] {
  const room = vpp.buffers === undefined ? maxPods : podsFor(vpp.buffers, uplinks.length);
  return room < maxPods
    ? [`vpp.buffers: ${vpp.buffers} buffers hold ${room} pods, but maxPods is ${maxPods}. Change one of them.`]
    : [];
}

/** Things that work, but probably not as the operator means. */
export function hostWarnings({ view, peers }: NodeModel, host: Host): string[] {
  const { self, settings } = view;
  const held = new Set(host.addresses.map(({ prefix }) => addressOf(prefix)));
  const absent = [...new Set(Array.from(peers.values(), ({ local }) => local))].filter((address) => !held.has(address));
  // On Kubernetes the agent tells its peers of these itself.
  const unlisted = settings.kubernetes ? [] : unlistedAddresses(view, host);
  return [
    ...absent.map(
      (address) => `node ${self.name} is listed with ${address}, which no interface has. Its peers cannot reach it.`,
    ),
    ...unlisted.map(
      (address) =>
        `node ${self.name} has ${address}, and is not listed with it. Other nodes take it for an outside address, and do not encrypt what their pods send there.`,
    ),
  ];
}
