/** Everything that an eBPF node should hold, put together from its features. */

import { hook } from "../../ebpf/hook-kind.ts";
import type { HostRecord } from "../../ebpf/host-record.ts";
import { MIGRATION } from "../../ebpf/migration.ts";
import { TAIL_CALLS } from "../../ebpf/object.ts";
import { connectionsOf, openConnections } from "../../flow/adoption.ts";
import { forwarding, sysctl, TRANSLATES_STRAY_SEGMENTS } from "../../linux/forwarding.ts";
import type { Host } from "../../linux/host.ts";
import { deadEnd, type LinuxRoute, linuxRoute } from "../../linux/kinds.ts";
import { firewallOpenings } from "../../linux/netfilter/firewall-openings.ts";
import { MASQUERADE } from "../../linux/netfilter/masquerade.ts";
import { sourceCheck } from "../../linux/netfilter/source-rules.ts";
import type { Link } from "../../linux/netlink/link.ts";
import { readSysctl } from "../../linux/sysctl.ts";
import { addressOf, FAMILIES, type Family, familyOf, hostPrefix, isLinkLocal6, ofFamily } from "../../model/address.ts";
import { tunnelAddress } from "../../model/cluster.ts";
import type { NodeView } from "../../model/node.ts";
import { pathMtu } from "../../model/node.ts";
import type { CompiledPolicy } from "../../model/policy.ts";
import { wireReachOf } from "../../model/sources.ts";
import { ebpfNetworkPorts } from "../../network/ebpf.ts";
import type { NetworkPorts } from "../../network/resources.ts";
import type { CompiledPeer } from "../../peer/compile.ts";
import { peerResources, tunnelResources } from "../../peer/ebpf.ts";
import { TUNNEL } from "../../peer/ebpf-device.ts";
import { shortcutResource } from "../../peer/ebpf-shortcut.ts";
import { wireguardResources } from "../../peer/ebpf-wireguard.ts";
import { fenceGate, fenceResources } from "../../peer/fence.ts";
import { unownedSource } from "../../peer/tables.ts";
import type { CompiledPod } from "../../pod/compile.ts";
import { podResources } from "../../pod/ebpf.ts";
import { POD_VETHS, vethName } from "../../pod/ebpf-veth.ts";
import type { Resource } from "../../reconcile/kind.ts";
import type { NodeResources, ResourceBuilder } from "../contract/resources.ts";
import { nodeRows, rowsOfPod } from "../core.ts";
import { devicesRow, tailCallRow } from "./node-maps.ts";

export interface EbpfSite {
  readonly host: Host;
  readonly record: HostRecord;
  /** Whether the fragment program is loaded. */
  readonly fragments: boolean;
  /** This is given if WireGuard is on. */
  readonly publicKey?: string | undefined;
}

/** Linux takes no IPv6 route on a host that has IPv6 turned off. */
const hasFamilyOf = (prefix: string): boolean =>
  familyOf(prefix) === 4 || readSysctl("ipv6/conf/lo/disable_ipv6") === "0";

export class EbpfResourceBuilder implements ResourceBuilder {
  readonly tunnelsNeedUplinks = false;
  readonly uplinkMtu: number;
  readonly addresses: readonly string[];
  readonly basis: unknown;
  readonly uplinks: readonly Link[];
  readonly #node: NodeView;
  readonly #policy: CompiledPolicy;
  readonly #host: Host;
  readonly #record: HostRecord;
  readonly #fragments: boolean;
  readonly #publicKey: string | undefined;
  readonly #tunnelAddresses: string[];

  constructor(node: NodeView, policy: CompiledPolicy, { host, record, fragments, publicKey }: EbpfSite) {
    this.uplinks = node.settings.uplinks.map(({ name }) => {
      const link = host.link(name);
      if (!link) throw new Error(`${name}: no such interface`);
      return link;
    });
    this.#node = node;
    this.#policy = policy;
    this.#host = host;
    this.#record = record;
    this.#fragments = fragments;
    this.#publicKey = publicKey;
    this.#tunnelAddresses = node.self.podCidrs.map(tunnelAddress);
    const held = this.uplinks.flatMap(({ index }) => host.addressesOf(index).map(({ prefix }) => addressOf(prefix)));
    this.uplinkMtu = pathMtu(node, Math.min(...this.uplinks.map(({ mtu }) => mtu)));
    this.addresses = [
      ...new Set([...held.filter((each) => !isLinkLocal6(each)), ...host.floating(node.self.addresses)]),
    ];
    this.basis = [
      this.uplinkMtu,
      this.uplinks.map(({ index, mtu }) => [index, mtu]),
      this.addresses,
      FAMILIES.map((family) => this.#sourceOn(this.uplinks[0], family)),
    ];
  }

  get uplinkIndexes(): number[] {
    return this.uplinks.map(({ index }) => index);
  }

  get networkPorts(): NetworkPorts {
    return ebpfNetworkPorts(this.uplinks);
  }

  node(): NodeResources {
    return {
      sysctls: this.#sysctls(),
      // These are one part, so that no program is attached and no device comes up without what it reads.
      datapath: [
        ...this.#rows(),
        ...MIGRATION,
        openConnections(connectionsOf(this.#node)),
        ...tunnelResources(this.#node),
        ...this.uplinks.flatMap(({ name: link }) => [
          hook({ link, direction: "egress", program: "to_uplink" }),
          hook({ link, direction: "ingress", program: "from_uplink" }),
        ]),
      ],
      wireguard: this.#publicKey
        ? wireguardResources(this.#publicKey, this.#node.settings.wireguard.port, this.#podMtu)
        : [],
      routes: this.#routes(),
      fence: this.#fence(),
    };
  }

  /** Linux has the NIC, so a program on the host that answers for an address is heard. */
  exposure(): Resource[] {
    return [];
  }

  /** A kernel without nftables still has a cluster. */
  extras(): Resource[] {
    const { self, settings } = this.#node;
    return [
      ...(settings.masquerade.enabled ? [MASQUERADE, TRANSLATES_STRAY_SEGMENTS] : []),
      ...firewallOpenings([...self.podCidrs, ...settings.serviceCidrs]),
    ];
  }

  sourceCheck(): Resource[] {
    const { self, settings, podCidrs } = this.#node;
    const site = {
      pods: podCidrs,
      services: settings.serviceCidrs,
      uplinks: this.uplinkIndexes,
      byUplinks: wireReachOf(this.#node) === "pods" ? podCidrs : [],
      checked: [POD_VETHS, TUNNEL],
      tunnel: { port: settings.overlay.port, addresses: self.addresses },
    };
    return podCidrs.length > 0 ? [sourceCheck(site)] : [];
  }

  refusal(range: string): Resource[] {
    return [unownedSource(range), ...(hasFamilyOf(range) ? [linuxRoute(deadEnd(range, "refuse"))] : [])];
  }

  peer(peer: CompiledPeer): Resource[] {
    return peerResources(peer, {
      sources: this.#tunnelAddresses,
      wireguardPort: this.#node.settings.wireguard.port,
      nameOf: (link) => this.#host.links.get(link)?.name,
    });
  }

  pod(pod: CompiledPod): Resource[] {
    const sourceFor = (family: Family): string | undefined => this.#sourceOn(this.uplinks[0], family);
    return [
      ...rowsOfPod(pod, vethName(pod.pod)),
      openConnections(connectionsOf(this.#node, pod.pod)),
      ...podResources(pod, sourceFor),
    ];
  }

  get #podMtu(): number {
    return this.uplinkMtu - this.#node.overhead;
  }

  #rows(): Resource[] {
    const { self, settings } = this.#node;
    const site = {
      uplinks: this.uplinks.map((link) => ({
        link: link.index,
        sourceOf: (family: Family) => this.#sourceOn(link, family),
      })),
      uplinkMtu: this.uplinkMtu,
      hostPrefixes: [...this.#host.localPrefixes(), ...this.#tunnelAddresses.map(hostPrefix)],
      hostHasTunnelAddresses: true,
    };
    return [
      ...nodeRows(this.#node, this.#policy, site),
      devicesRow({ key: "0", value: { tunnel: TUNNEL, main_uplink: this.uplinks[0]?.index ?? 0, mac: self.mac } }),
      shortcutResource(settings, this.#policy),
      ...TAIL_CALLS.flatMap((program, slot) =>
        program !== "fragment" || this.#fragments ? tailCallRow({ key: String(slot), value: { program } }) : [],
      ),
    ];
  }

  /** The host's requests reach the programs on the tunnel's device. */
  #serviceRoutes(): LinuxRoute[] {
    return this.#node.settings.serviceCidrs.flatMap((prefix) => {
      const source = this.#sourceOn(this.uplinks[0], familyOf(prefix));
      return source ? { prefix, link: TUNNEL, gateway: undefined, onlink: false, source, mtu: this.#podMtu } : [];
    });
  }

  #routes(): Resource[] {
    // Without these, a packet for an address that no pod holds would follow the default route out of the node.
    const vacant = this.#node.self.podCidrs.map((prefix) => deadEnd(prefix, "drop"));
    return [...this.#serviceRoutes(), ...vacant].map(linuxRoute);
  }

  /** The main table has the routes to this node's own pods. Each peer brings the gates to its own. */
  #fence(): Resource[] {
    const { self, encryption } = this.#node;
    if (!encryption) return [];
    const services = this.#serviceRoutes();
    return [
      ...[...services, ...self.podCidrs.map((prefix) => deadEnd(prefix, "throw"))].map(fenceGate),
      ...fenceResources([...encryption.fenced, ...services.map(({ prefix }) => prefix)].filter(hasFamilyOf)),
    ];
  }

  /** The address that the cluster knows the node by, if the link or the loopback has it, or else the link's first. */
  #sourceOn(link: Link | undefined, family: Family): string | undefined {
    const usable = this.#host.usableAddressesOf(link?.index ?? 0).map(({ prefix }) => addressOf(prefix));
    const held = ofFamily(usable, family).filter((address) => !isLinkLocal6(address));
    const { addresses } = this.#node.self;
    const floating = link === this.uplinks[0] ? ofFamily(this.#host.floating(addresses), family) : [];
    return held.find((address) => addresses.includes(address)) ?? floating[0] ?? held[0];
  }

  #sysctls(): Resource[] {
    const families = new Set(this.#node.self.podCidrs.map(familyOf));
    const changed = (name: string): boolean => this.#record.changed(name);
    const number = (name: string): number => Number(readSysctl(name) ?? 0);
    // A peer's pod reaches our address over the wire, while our route to it is the tunnel.
    const filters = families.has(4) ? this.uplinks.map(({ name }) => `ipv4/conf/${name}/rp_filter`) : [];
    const isStrict = (name: string): boolean =>
      changed(name) || Math.max(number(name), number("ipv4/conf/all/rp_filter")) === 1;
    return [
      ...filters.filter(isStrict).map((name) => sysctl({ name, value: "2" })),
      ...forwarding(this.#host, families, this.uplinks, changed),
    ];
  }
}
