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

export const MAX_BACKENDS = 1000;

export const endpointText = ({ address, port }: Endpoint): string =>
  familyOf(address) === 4 ? `${address}:${port}` : `[${address}]:${port}`;

export const frontendKey = (frontend: Endpoint & { protocol: number }): string =>
  `${frontend.protocol === 6 ? "tcp" : "udp"} ${endpointText(frontend)}`;
