/** What a service or a host port means on this node. This module is pure, and both dataplanes only carry out its result. */
import { familyOf } from "../model/address.ts";
import type { Endpoint, HostPort, Service } from "../model/service.ts";

export interface Backend extends Endpoint {
  /** Where on this node the backend is. This is absent for one on another machine. */
  readonly here: "pod" | "host" | undefined;
}

/** One address and port that the node translates. */
export interface Frontend extends Endpoint {
  readonly protocol: number;
  readonly backends: readonly Backend[];
  readonly affinitySeconds: number;
  /** Whether the frontend is for clients outside the cluster. */
  readonly external: boolean;
}

/** The node's addresses, as far as services depend on them. */
export interface LocalAddresses {
  /** The uplinks' addresses, on which NodePorts and host ports are served. */
  readonly addresses: readonly string[];
  locate(address: string): Backend["here"];
}

export function frontendsOf(service: Service, node: LocalAddresses): Frontend[] {
  const { clusterIPs, externalIPs, affinitySeconds, externalTrafficPolicy, internalTrafficPolicy } = service;
  const families = new Set(clusterIPs.map(familyOf));
  return service.ports.flatMap(({ protocol, port, nodePort, backends }) => {
    const located = backends.map(
      ({ address, port: to }): Backend => ({ address, port: to, here: node.locate(address) }),
    );
    const at = (address: string, own: number, external: boolean): Frontend => {
      const local = (external ? externalTrafficPolicy : internalTrafficPolicy) === "local";
      const chosen = located.filter((each) => familyOf(each.address) === familyOf(address) && (each.here || !local));
      return { address, port: own, protocol, backends: chosen, affinitySeconds, external };
    };
    const nodeAddresses = nodePort ? node.addresses.filter((address) => families.has(familyOf(address))) : [];
    return [
      ...clusterIPs.map((address) => at(address, port, false)),
      ...externalIPs.map((address) => at(address, port, true)),
      ...nodeAddresses.map((address) => at(address, nodePort ?? 0, true)),
    ];
  });
}

export function hostPortFrontends(
  { addresses, hostPorts = [] }: { addresses: readonly string[]; hostPorts?: readonly HostPort[] | undefined },
  node: LocalAddresses,
): Frontend[] {
  return hostPorts.flatMap(({ protocol, hostPort, containerPort, hostIP }) =>
    (hostIP ? [hostIP] : node.addresses).flatMap((address) =>
      addresses
        .filter((own) => familyOf(own) === familyOf(address))
        .map((own) => {
          const backends = [{ address: own, port: containerPort, here: "pod" as const }];
          return { address, port: hostPort, protocol, backends, affinitySeconds: 0, external: true };
        }),
    ),
  );
}

/** The frontends that concern the node as a whole: those open to the outside or with a backend here, with only such backends. */
export function exposedOf(frontends: readonly Frontend[]): Frontend[] {
  return frontends
    .filter(({ external, backends }) => external || backends.some(({ here }) => here))
    .map((frontend) => ({ ...frontend, backends: frontend.backends.filter(({ here }) => here) }));
}
