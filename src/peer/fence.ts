/**
 * While a VPP node's NIC is back with Linux, the host's routes into the cluster are gone with the tap. What the host
 * then sends to a pod would follow the default route, unencrypted. A fence is an `unreachable` route behind the tap's,
 * which stays when that one goes.
 */
import { Namespace } from "../linux/namespace.ts";
import {
  addRoute,
  deleteRoute,
  dumpRoutes,
  isFence,
  ownRoute,
  parseRoute,
  ROUTE_TYPE,
  type Route,
  SCOPE,
} from "../linux/route.ts";
import { familyOf, ofFamily } from "../model/address.ts";
import type { NodeView } from "../model/node.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";

interface Fence {
  readonly prefix: string;
}

/** Any other route to the same range goes first, such as that of the next CNI on this node. */
const LAST_METRIC = 0xffff_fffe;

const fence = defineKind<Fence>("linux-fence", ({ prefix }) => prefix);

export function fenceResources({ podCidrs, settings, encryption }: NodeView, hasIpv6: boolean): Resource[] {
  const ranges = encryption ? [...podCidrs, ...settings.serviceCidrs] : [];
  return (hasIpv6 ? ranges : ofFamily(ranges, 4)).map((prefix) => fence({ prefix }));
}

const toRoute = ({ prefix }: Fence): Route => ({
  ...ownRoute(prefix, { link: 0, onlink: false }),
  type: ROUTE_TYPE.UNREACHABLE,
  scope: SCOPE.UNIVERSE,
  metric: LAST_METRIC,
  hops: [],
});

const readFences = (): Fence[] =>
  dumpRoutes(Namespace.own.netlink, isFence)
    .flatMap((body) => parseRoute(body) ?? [])
    .map(({ prefix }) => ({ prefix }));

const remove = (spec: Fence): void => deleteRoute(Namespace.own.netlink, toRoute(spec));

export function removeFences(): void {
  for (const spec of readFences()) remove(spec);
}

export function fences(): Handler {
  /** Reading them means reading all of the host's routes, which most nodes never need. */
  let mayExist = true;
  return handle(fence, {
    list(wanted) {
      const found = mayExist || [...wanted].length > 0 ? readFences() : [];
      mayExist = found.length > 0;
      return found;
    },
    create(spec) {
      mayExist = true;
      addRoute(Namespace.own.netlink, toRoute(spec), "exclusive");
    },
    remove,
    showCommand: ({ prefix }) => `ip -${familyOf(prefix)} route show ${prefix}`,
  });
}
