/** What must be true of the host before anything on it is touched. Each problem comes with its remedy. */
import { readFileSync } from "node:fs";
import { release } from "node:os";
import { dependents } from "../linux/dependents.ts";
import type { Host } from "../linux/host.ts";
import { ETHERNET, isUp, type Link } from "../linux/link.ts";
import { leaseProblems, leaseWarnings } from "../linux/network-managers.ts";
import { packetSocketOwners } from "../linux/packet-sockets.ts";
import { takeSnapshot } from "../linux/snapshot.ts";
import { addressOf, familyOf, ofFamily, overlaps } from "../model/address.ts";
import { hostRouteMtu, MIN_IPV6_MTU } from "../model/cluster.ts";
import type { Config } from "../model/settings.ts";
import { podsFor } from "../vpp/startup.ts";

const CAPABILITIES = { CAP_NET_ADMIN: 12n, CAP_NET_RAW: 13n, CAP_IPC_LOCK: 14n, CAP_SYS_ADMIN: 21n } as const;
/** For choosing a link's index as it changes namespace, for namespace cookies, and for BPF timers. */
const OLDEST_KERNEL = [5, 15] as const;

export function machineProblems(): string[] {
  const held = BigInt(`0x${/^CapEff:\s+(\w+)/m.exec(readFileSync("/proc/self/status", "utf8"))?.[1] ?? 0}`);
  const lacking = Object.entries(CAPABILITIES).flatMap(([name, bit]) => ((held >> bit) & 1n ? [] : name));
  const [major = 0, minor = 0] = release()
    .split(".")
    .map((part) => Number.parseInt(part, 10));
  const old = major < OLDEST_KERNEL[0] || (major === OLDEST_KERNEL[0] && minor < OLDEST_KERNEL[1]);
  return [
    ...(lacking.length > 0
      ? [`missing privilege: ${lacking.join(", ")}. Run as root, or in a privileged container.`]
      : []),
    ...(old ? [`Linux ${release()} is too old. tapwright needs ${OLDEST_KERNEL.join(".")} or later.`] : []),
  ];
}

/** What neither dataplane could work with. */
export function hostProblems(config: Config, host: Host): string[] {
  const ranges = [...config.podCidrs, ...config.serviceCidrs];
  const links = config.uplinks.map(({ name }) => host.link(name));
  return config.uplinks.flatMap(({ name }, position) => {
    const link = links[position];
    if (!link) {
      const present = [...host.links.values()].filter(({ type }) => type === ETHERNET).map((each) => each.name);
      return `${name}: no such interface. This namespace has: ${present.slice(0, 20).join(", ") || "no Ethernet interface"}.`;
    }
    if (links.indexOf(link) !== position) return `${name}: it is another name of an uplink that is already listed.`;
    if (link.type !== ETHERNET) return `${name}: not an Ethernet interface. Name the NIC itself.`;
    const small = ofFamily(ranges, 6).length > 0 && hostRouteMtu(link.mtu, config.overhead) < MIN_IPV6_MTU;
    const subnets = host.addressesOf(link.index).map(({ prefix }) => prefix);
    const clashes = subnets.flatMap((subnet) =>
      ranges.filter((range) => overlaps(range, subnet)).map((range) => [subnet, range]),
    );
    return [
      ...(small
        ? [`${name}: MTU ${link.mtu} leaves pods less than IPv6's ${MIN_IPV6_MTU}. Raise it, or drop the IPv6 ranges.`]
        : []),
      ...clashes.map(
        ([subnet, range]) =>
          `${name}: its address ${subnet} overlaps the pod or service range ${range}. Choose another range.`,
      ),
    ];
  });
}

const isLeased = ({ index }: Link, host: Host): boolean =>
  host.addressesOf(index).some(({ validUntil }) => validUntil !== undefined);

/** What keeps the NICs, as they stand in Linux, from being handed to VPP. */
export function takeoverProblems(config: Config, host: Host): string[] {
  const links = config.uplinks.flatMap(({ name }) => host.link(name) ?? []).filter(({ type }) => type === ETHERNET);
  const ours = (range: string): number => (familyOf(range) === 4 ? 0 : 1024);
  const taken = [...config.podCidrs, ...config.serviceCidrs].filter((range) =>
    host.routes.get(range)?.some(({ metric }) => metric === ours(range)),
  );
  return [
    ...links.flatMap((link) => [
      ...(isUp(link) ? [] : [`${link.name}: it is down. Bring it up first.`]),
      ...dependents(takeSnapshot(link)),
    ]),
    ...links.filter((link) => isLeased(link, host)).flatMap(leaseProblems),
    ...taken.map(
      (range) =>
        `the host already has a route to ${range}, where tapwright needs its own. Delete it, or raise its metric.`,
    ),
  ];
}

/** Programs that will not notice that the NIC has become a tap. */
export function takeoverWarnings(config: Config, host: Host): string[] {
  const cutOff =
    "has a packet socket on it, which Linux cuts off when the NIC leaves. Restart it after the takeover and after the release, unless it reopens the socket itself.";
  return config.uplinks
    .flatMap(({ name }) => host.link(name) ?? [])
    .flatMap((link) => [
      // These two start afresh on every new link.
      ...packetSocketOwners(link.index).flatMap((owner) =>
        /^(systemd-network|NetworkManager)/.test(owner) ? [] : `${link.name}: ${owner} ${cutOff}`,
      ),
      ...(isLeased(link, host) ? leaseWarnings(link) : []),
    ]);
}

export function bufferProblems({ vpp, uplinks, maxPods }: Config): string[] {
  const room = vpp.buffers === undefined ? maxPods : podsFor(vpp.buffers, uplinks.length);
  return room < maxPods
    ? [`vpp.buffers: ${vpp.buffers} buffers hold ${room} pods, but maxPods is ${maxPods}. Change one of them.`]
    : [];
}

/** Things that work, but probably not as the operator means. */
export function hostWarnings({ self, tunnels }: Config, host: Host): string[] {
  const held = new Set(host.addresses.map(({ prefix }) => addressOf(prefix)));
  const absent = [...new Set(tunnels.map(({ local }) => local))].filter((address) => !held.has(address));
  return absent.map(
    (address) => `node ${self.name} is listed with ${address}, which no interface has. Its peers cannot reach it.`,
  );
}
