/** Where on this node services are served, and where their backends can be. */
import type { Host } from "../linux/host.ts";
import { addressOf, within } from "../model/address.ts";
import type { NodeView } from "../model/node.ts";
import type { LocalAddresses } from "./compile.ts";

/** Every address costs a frontend for each NodePort, so a host with very many gets them on the first of these only. */
const MAX_OTHER_ADDRESSES = 32;

/** kube-proxy in IPVS mode gives this device every cluster IP, and leaves them there when it is removed. */
const IPVS_DEVICE = "kube-ipvs0";

/** Returns the cluster IPs that the host has for a server of its own, such as a node-local DNS cache. */
export const cacheAddresses = ({ settings }: NodeView, host: Host): string[] =>
  host.addresses
    .filter(({ link }) => host.links.get(link)?.name !== IPVS_DEVICE)
    .map(({ prefix }) => addressOf(prefix))
    .filter(within(settings.serviceCidrs));

/** `own` has all of the host's addresses, and `onUplinks` those of the uplinks. */
export function localAddresses(
  node: NodeView,
  host: Host,
  own: ReadonlySet<string>,
  onUplinks: readonly string[],
): LocalAddresses {
  const isPod = within(node.self.podCidrs);
  const isService = within(node.settings.serviceCidrs);
  const others = [...own].filter((address) => !onUplinks.includes(address) && !isPod(address) && !isService(address));
  return {
    addresses: [...onUplinks, ...others.slice(0, MAX_OTHER_ADDRESSES)],
    caches: cacheAddresses(node, host),
    locate: (address) => (own.has(address) ? "host" : isPod(address) ? "pod" : undefined),
  };
}
