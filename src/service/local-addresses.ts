/** Where on this node services are served, and where their backends can be. */
import { within } from "../model/address.ts";
import type { NodeView } from "../model/node.ts";
import type { LocalAddresses } from "./compile.ts";

/** Every address costs a frontend for each NodePort, so a host with very many gets them on the first of these only. */
const MAX_OTHER_ADDRESSES = 32;

/** `own` has all of the host's addresses, and `onUplinks` those of the uplinks. */
export function localAddresses(node: NodeView, own: ReadonlySet<string>, onUplinks: readonly string[]): LocalAddresses {
  const isPod = within(node.self.podCidrs);
  const isService = within(node.settings.serviceCidrs);
  const others = [...own].filter((address) => !onUplinks.includes(address) && !isPod(address) && !isService(address));
  return {
    addresses: [...onUplinks, ...others.slice(0, MAX_OTHER_ADDRESSES)],
    locate: (address) => (own.has(address) ? "host" : isPod(address) ? "pod" : undefined),
  };
}
