import { familyOf } from "./address.ts";

export interface Endpoint {
  readonly address: string;
  readonly port: number;
}

export interface ServicePort {
  readonly protocol: number;
  readonly port: number;
  readonly nodePort?: number | undefined;
  readonly backends: readonly Endpoint[];
}

export type TrafficPolicy = "cluster" | "local";

export interface Service {
  readonly name: string;
  readonly clusterIPs: readonly string[];
  /** With the load balancer's. */
  readonly externalIPs: readonly string[];
  /** How long an idle client keeps its backend. 0 without affinity. */
  readonly affinitySeconds: number;
  readonly externalTrafficPolicy: TrafficPolicy;
  readonly internalTrafficPolicy: TrafficPolicy;
  readonly ports: readonly ServicePort[];
}

export interface HostPort {
  readonly protocol: number;
  readonly hostPort: number;
  readonly containerPort: number;
  /** Absent for all of the node's. */
  readonly hostIP?: string | undefined;
}

export interface Backend extends Endpoint {
  /** Absent for one on another machine. */
  readonly here: "pod" | "host" | undefined;
}

/** One address and port that the node translates. */
export interface Frontend extends Endpoint {
  readonly protocol: number;
  readonly backends: readonly Backend[];
  readonly affinitySeconds: number;
  /** It is for clients outside the cluster. */
  readonly external: boolean;
}

/** The node, as far as services depend on it. */
export interface LocalAddresses {
  /** Those of its uplinks. */
  readonly addresses: readonly string[];
  locate(address: string): Backend["here"];
}

export const MAX_BACKENDS = 1000;

export const endpointText = ({ address, port }: Endpoint): string =>
  familyOf(address) === 4 ? `${address}:${port}` : `[${address}]:${port}`;

export const frontendKey = (frontend: Endpoint & { protocol: number }): string =>
  `${frontend.protocol === 6 ? "tcp" : "udp"} ${endpointText(frontend)}`;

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
