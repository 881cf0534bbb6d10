import { DIRECTIONS, detachPinned } from "../../ebpf/hook-kind.ts";
import { Pins } from "../../ebpf/pins.ts";
import { Namespace } from "../../linux/namespace.ts";
import { removeOpenings } from "../../linux/netfilter/firewall-openings.ts";
import { removeMasquerade } from "../../linux/netfilter/masquerade.ts";
import { removeSourceCheck } from "../../linux/netfilter/source-rules.ts";
import { deleteLink, listLinks } from "../../linux/netlink/link.ts";
import { deleteRoute, listRoutes, PROTOCOL } from "../../linux/netlink/route.ts";
import { deleteFilter, filterProgram } from "../../linux/netlink/tc.ts";
import type { Log } from "../../model/log.ts";
import { endPromiscuity, isNetworkVeth } from "../../network/ebpf.ts";
import { isOurTunnel } from "../../peer/ebpf-device.ts";
import { WIREGUARD } from "../../peer/ebpf-wireguard.ts";
import { isPodVeth } from "../../pod/ebpf-veth.ts";
import { removeHandovers } from "../../service/handover.ts";
import type { LocalNode } from "../local-node.ts";
import { notePodDevices } from "../recorded-pods.ts";

/** Removes every link, pin, route and device, and restores the host's settings. */
export async function releaseEbpf({ paths, records, ebpfRecord: record }: LocalNode, log: Log): Promise<void> {
  const { netlink } = Namespace.own;
  const pins = Pins.find(paths);
  if (record.reason === undefined) return;
  await notePodDevices(records, log);
  // The devices first: without their programs they would let anything through.
  for (const link of listLinks(netlink))
    if (isPodVeth(link) || isNetworkVeth(link) || isOurTunnel(link) || link.name === WIREGUARD)
      deleteLink(netlink, link.index);
  for (const name of pins?.names() ?? []) if (pins && name.startsWith("link_")) detachPinned(pins, name);
  for (const { index } of listLinks(netlink)) {
    for (const direction of DIRECTIONS)
      if (filterProgram(netlink, index, direction) !== undefined) deleteFilter(netlink, index, direction);
  }
  for (const route of listRoutes(netlink, PROTOCOL.OURS)) deleteRoute(netlink, route);
  endPromiscuity(records);
  removeMasquerade();
  removeHandovers();
  removeSourceCheck();
  await removeOpenings().catch(({ message }: Error) => log.warn(`our rules remain in iptables: ${message}`));
  Pins.remove(paths);
  if (record.lost)
    log.warn("the eBPF record was lost, so forwarding, rp_filter and accept_ra keep their present values");
  record.restore();
  log.info("removed the eBPF datapath");
}
