/** Everything that an eBPF node should hold. */

import { hook } from "../../ebpf/hook-kind.ts";
import { type HostRecord, sysctl } from "../../ebpf/host-record.ts";
import {
  frontendEntry,
  nodeEntry,
  peerEntry,
  podEntry,
  policyEntry,
  settingsEntry,
  tailCallEntry,
  unmasqueradedEntry,
  uplinkEntry,
} from "../../ebpf/map-kind.ts";
import { TAIL_CALLS } from "../../ebpf/object.ts";
import type { Host } from "../../linux/host.ts";
import { linuxNeighbour, linuxRoute } from "../../linux/kinds.ts";
import { ETHERNET, type Link } from "../../linux/link.ts";
import { podLink } from "../../linux/pod-link.ts";
import { PROTOCOL } from "../../linux/route.ts";
import { readSysctl } from "../../linux/sysctl.ts";
import {
  addressOf,
  defaultPrefix,
  type Family,
  familyOf,
  hostPrefix,
  isLinkLocal6,
  ofFamily,
} from "../../model/address.ts";
import { type Tunnel, tunnelAddress, tunnelOverhead } from "../../model/cluster.ts";
import type { Pod } from "../../model/pod.ts";
import { flatRules } from "../../model/policy.ts";
import type { Frontend } from "../../model/service.ts";
import { type Config, translates } from "../../model/settings.ts";
import { MAX_MTU, TUNNEL, vxlanAddress, vxlanDevice, vxlanLink } from "../../peer/ebpf-device.ts";
import { podVeth, podVethUp, vethName } from "../../pod/ebpf-veth.ts";
import type { Resource } from "../../reconcile/kind.ts";
import { listOf } from "../../service/ebpf.ts";
import { MASQUERADE } from "../../service/ebpf-masquerade.ts";

export class EbpfDesign {
  readonly podMtu: number;
  readonly addresses: readonly string[];
  readonly uplinks: readonly Link[];
  readonly #config: Config;
  readonly #host: Host;
  readonly #record: HostRecord;
  readonly #fragments: boolean;
  readonly #uplinkMtu: number;
  readonly #tunnelAddresses: string[];

  constructor(config: Config, host: Host, record: HostRecord, fragments: boolean) {
    this.uplinks = config.uplinks.map(({ name }) => {
      const link = host.link(name);
      if (!link) throw new Error(`${name}: no such interface`);
      return link;
    });
    this.#config = config;
    this.#host = host;
    this.#record = record;
    this.#fragments = fragments;
    this.#uplinkMtu = Math.min(...this.uplinks.map(({ mtu }) => mtu));
    this.#tunnelAddresses = config.self.podCidrs.map(tunnelAddress);
    const held = this.uplinks.flatMap(({ index }) => host.addressesOf(index).map(({ prefix }) => addressOf(prefix)));
    this.addresses = held.filter((address) => !isLinkLocal6(address));
    this.podMtu = this.#uplinkMtu - config.overhead;
  }

  node(): Resource[] {
    const { self, overlay, fragments, policy, failsafes, masquerade, serviceCidrs } = this.#config;
    const [main] = this.uplinks;
    const tunnel = (family: Family): string | undefined => ofFamily(this.#tunnelAddresses, family)[0];
    const source = (link: Link | undefined, family: Family): string =>
      this.#sourceOn(link, family) ?? tunnel(family) ?? "::";
    const settings = {
      tunnel_link: TUNNEL,
      main_uplink: main?.index ?? 0,
      vni: overlay.vni,
      port: overlay.port,
      mac: self.mac,
      pod_mtu: this.podMtu,
      fragment_seconds: fragments.timeoutSeconds ?? Math.max(1, Number(readSysctl("ipv4/ipfrag_time"))),
      tunnel4: tunnel(4) ?? "::",
      tunnel6: tunnel(6) ?? "::",
      node4: source(main, 4),
      node6: source(main, 6),
      overlay_failsafe: Number(failsafes.includes("overlay")),
      translates: Number(translates(this.#config)),
      masquerades: Number(masquerade.enabled),
    };
    const hostPrefixes = [...this.#host.localPrefixes(), ...this.#tunnelAddresses.map(hostPrefix)];
    return [
      ...this.#sysctls(),
      vxlanDevice({ name: TUNNEL, port: overlay.port, conforms: true }),
      settingsEntry({ key: "0", value: settings }),
      policyEntry({ key: "0", value: policy.length > 0 ? flatRules(this.#config, hostPrefixes) : [] }),
      ...TAIL_CALLS.flatMap((program, slot) =>
        program !== "fragment" || this.#fragments ? tailCallEntry({ key: String(slot), value: { program } }) : [],
      ),
      hook({ link: TUNNEL, direction: "ingress", program: "from_tunnel" }),
      hook({ link: TUNNEL, direction: "egress", program: "to_tunnel" }),
      ...this.uplinks.flatMap((link) => [
        uplinkEntry({ key: String(link.index), value: { source4: source(link, 4), source6: source(link, 6) } }),
        hook({ link: link.name, direction: "egress", program: "to_uplink" }),
        hook({ link: link.name, direction: "ingress", program: "from_uplink" }),
      ]),
      vxlanLink({ mac: self.mac, mtu: MAX_MTU, offload: overlay.offload, up: true }),
      ...this.#tunnelAddresses.map((address) => vxlanAddress({ prefix: hostPrefix(address) })),
      ...masquerade.except.map((key) => unmasqueradedEntry({ key, value: true })),
      // The host's requests reach the programs on the tunnel's device.
      ...serviceCidrs.flatMap((prefix) => {
        const from = this.#sourceOn(main, familyOf(prefix));
        return from
          ? linuxRoute({ prefix, link: TUNNEL, gateway: undefined, onlink: false, source: from, mtu: this.podMtu })
          : [];
      }),
      // Without it, a packet for an address that no pod holds would follow the default route out of the node.
      ...self.podCidrs.map((prefix) =>
        linuxRoute({ prefix, link: undefined, gateway: undefined, onlink: false, source: undefined, mtu: undefined }),
      ),
    ];
  }

  /** A kernel without nftables still has a cluster. */
  extras(): Resource[] {
    return this.#config.masquerade.enabled ? [MASQUERADE] : [];
  }

  frontend(frontend: Frontend): Resource[] {
    const { list, entry } = listOf(frontend);
    return [...list, frontendEntry(entry)];
  }

  peer({ peer, local, remote }: Tunnel): Resource[] {
    const mtu = this.#uplinkMtu - tunnelOverhead(familyOf(remote));
    const value = { local, remote, mtu, mac: peer.mac };
    return [
      ...peer.addresses.map((key) => nodeEntry({ key, value })),
      ...peer.podCidrs.flatMap((prefix) => {
        const gateway = tunnelAddress(prefix);
        // From the tunnel address, so that the answer comes back by the tunnel too.
        const [source] = ofFamily(this.#tunnelAddresses, familyOf(prefix));
        return [
          peerEntry({ key: prefix, value }),
          linuxNeighbour({ link: TUNNEL, address: gateway, mac: peer.mac }),
          linuxRoute({ prefix, link: TUNNEL, gateway, onlink: true, source, mtu }),
        ];
      }),
    ];
  }

  pod(pod: Pod): Resource[] {
    const link = vethName(pod);
    const mtu = this.podMtu;
    return [
      podVeth({ name: link, pod }),
      hook({ link, direction: "ingress", program: "from_pod" }),
      ...(translates(this.#config) ? [hook({ link, direction: "egress", program: "host_to_pod" })] : []),
      podVethUp({ name: link }),
      ...pod.addresses.flatMap((key) => [
        podEntry({ key, value: { link } }),
        linuxRoute({
          prefix: hostPrefix(key),
          link,
          gateway: undefined,
          onlink: false,
          source: this.#sourceOn(this.uplinks[0], familyOf(key)),
          mtu,
        }),
      ]),
      podLink({ pod, mtu, configured: true }),
    ];
  }

  /** The address that the cluster knows the node by, if the link has it, or else the link's first. */
  #sourceOn(link: Link | undefined, family: Family): string | undefined {
    const usable = this.#host.usableAddressesOf(link?.index ?? 0).map(({ prefix }) => addressOf(prefix));
    const held = ofFamily(usable, family).filter((address) => !isLinkLocal6(address));
    return held.find((address) => this.#config.self.addresses.includes(address)) ?? held[0];
  }

  #sysctls(): Resource[] {
    const families = new Set(this.#config.self.podCidrs.map(familyOf));
    const number = (name: string): number => Number(readSysctl(name) ?? 0);
    const wanted: [string, string][] = [];
    if (families.has(4)) {
      // A peer's pod reaches our address over the wire, while our route to it is the tunnel.
      const filters = this.uplinks.map(({ name }) => `ipv4/conf/${name}/rp_filter`);
      const strict = (name: string): boolean =>
        this.#record.changed(name) || Math.max(number(name), number("ipv4/conf/all/rp_filter")) === 1;
      wanted.push(...filters.filter(strict).map((name): [string, string] => [name, "2"]), ["ipv4/ip_forward", "1"]);
    }
    if (families.has(6)) {
      // Before forwarding: turning that on drops the advertised default routes of every link where this is 1.
      const advertised = (this.#host.routes.get(defaultPrefix(6)) ?? []).filter(
        ({ protocol }) => protocol === PROTOCOL.RA,
      );
      const listening = [...this.#host.links.values()].filter(
        (link) =>
          link.type === ETHERNET &&
          (this.uplinks.includes(link) || advertised.some(({ hops }) => hops[0]?.link === link.index)),
      );
      for (const { name } of listening) {
        const setting = `ipv6/conf/${name}/accept_ra`;
        if (this.#record.changed(setting) || (number(setting) === 1 && number(`ipv6/conf/${name}/forwarding`) === 0))
          wanted.push([setting, "2"]);
      }
      wanted.push(["ipv6/conf/all/forwarding", "1"]);
    }
    return wanted.map(([name, value]) => sysctl({ name, value }));
  }
}
