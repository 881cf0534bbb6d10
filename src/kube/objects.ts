/** The little that tapwright keeps of Kubernetes' objects, and how that becomes the model. */
import type { V1ConfigMap, V1EndpointSlice, V1Node, V1Service, V1ServiceCIDR } from "@kubernetes/client-node";
import { familyOf, networkOf, parseAddress, parsePrefix } from "../model/address.ts";
import { type ClusterNode, derivedMac } from "../model/cluster.ts";
import { type Endpoint, MAX_BACKENDS, type Service } from "../model/service.ts";

export interface KubeNode extends ClusterNode {
  readonly created: number;
  /** These three are kept of this node only. */
  readonly annotations?: Readonly<Record<string, string>>;
  readonly labels?: Readonly<Record<string, string>>;
  readonly networkCondition?: NetworkCondition | undefined;
}

/** What a Node's condition NetworkUnavailable says. */
export interface NetworkCondition {
  readonly status: string;
  readonly reason?: string | undefined;
  readonly message?: string | undefined;
}

/** The ranges that one object states for the whole cluster. */
export interface KubeRanges {
  readonly pods: readonly string[];
  readonly services: readonly string[];
}

export interface KubeService extends Omit<Service, "ports"> {
  readonly ports: readonly { name: string; protocol: number; port: number; nodePort?: number | undefined }[];
}

export interface KubeSlice {
  readonly service: string;
  /** By name. */
  readonly ports: Readonly<Record<string, number>>;
  readonly ready: readonly string[];
  /** Terminating, and still serving. */
  readonly leaving: readonly string[];
}

const PROTOCOLS: Readonly<Record<string, number>> = { TCP: 6, UDP: 17 };
/** kube-proxy leaves alone a Service that has one of these labels, whatever its value. */
const NOT_OURS = ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];
const DEFAULT_AFFINITY_SECONDS = 10_800;

const addressesIn = (texts: readonly (string | undefined)[]): string[] => [
  ...new Set(texts.flatMap((text) => parseAddress(text ?? "") ?? [])),
];

const rangesIn = (texts: readonly string[] = []): string[] =>
  texts.flatMap((text) => parsePrefix(text.trim()) ?? []).map(networkOf);

function ownParts({ metadata, status }: V1Node): Partial<KubeNode> {
  const found = status?.conditions?.find(({ type }) => type === "NetworkUnavailable");
  return {
    annotations: metadata?.annotations ?? {},
    labels: metadata?.labels ?? {},
    ...(found && { networkCondition: { status: found.status, reason: found.reason, message: found.message } }),
  };
}

export const slimServiceCidr = ({ spec }: V1ServiceCIDR): KubeRanges => ({ pods: [], services: rangesIn(spec?.cidrs) });

/** kubeadm writes this ConfigMap itself, with one key on each line. */
export function slimKubeadmConfig({ data }: V1ConfigMap): KubeRanges {
  const subnets = (key: string): string[] =>
    rangesIn(new RegExp(`^ +${key}: *["']?([\\w.:/, ]+)`, "m").exec(data?.ClusterConfiguration ?? "")?.[1]?.split(","));
  return { pods: subnets("podSubnet"), services: subnets("serviceSubnet") };
}

export function slimNode({ metadata, spec, status }: V1Node, self: string): KubeNode {
  const name = metadata?.name ?? "";
  const ofType = (wanted: string): string[] =>
    addressesIn(status?.addresses?.flatMap(({ type, address }) => (type === wanted ? address : [])) ?? []);
  return {
    name,
    addresses: ofType("InternalIP").length > 0 ? ofType("InternalIP") : ofType("ExternalIP"),
    podCidrs: rangesIn(spec?.podCIDRs),
    mac: derivedMac(name),
    created: new Date(metadata?.creationTimestamp ?? 0).getTime(),
    ...(name === self && ownParts({ metadata: metadata ?? {}, status: status ?? {} })),
  };
}

/** Absent for one that has no address, or that is marked as headless or as another proxy's. */
export function slimService({ metadata, spec, status }: V1Service): KubeService | undefined {
  const clusterIPs = addressesIn(spec?.clusterIPs ?? []);
  if (clusterIPs.length === 0 || NOT_OURS.some((label) => metadata?.labels?.[label] !== undefined)) return undefined;
  // Translating these here would let everyone past the balancer's own filter or proxy.
  const direct = spec?.loadBalancerSourceRanges?.length ? [] : status?.loadBalancer?.ingress;
  const balanced = direct?.flatMap(({ ip, ipMode }) => (ipMode === "Proxy" ? [] : ip)) ?? [];
  const families = clusterIPs.map(familyOf);
  const seconds = spec?.sessionAffinityConfig?.clientIP?.timeoutSeconds ?? DEFAULT_AFFINITY_SECONDS;
  return {
    name: `${metadata?.namespace}/${metadata?.name}`,
    clusterIPs,
    externalIPs: addressesIn([...(spec?.externalIPs ?? []), ...balanced]).filter((each) =>
      families.includes(familyOf(each)),
    ),
    affinitySeconds: spec?.sessionAffinity === "ClientIP" ? seconds : 0,
    externalTrafficPolicy: spec?.externalTrafficPolicy === "Local" ? "local" : "cluster",
    internalTrafficPolicy: spec?.internalTrafficPolicy === "Local" ? "local" : "cluster",
    ports: (spec?.ports ?? []).map(({ name = "", protocol = "TCP", port, nodePort }) => ({
      name,
      protocol: PROTOCOLS[protocol] ?? 0,
      port,
      ...(nodePort && { nodePort }),
    })),
  };
}

export function slimSlice({ metadata, ports, endpoints }: Partial<V1EndpointSlice>): KubeSlice | undefined {
  const service = metadata?.labels?.["kubernetes.io/service-name"];
  const where = (
    test: (conditions: { ready?: boolean; serving?: boolean; terminating?: boolean }) => boolean,
  ): string[] =>
    addressesIn((endpoints ?? []).flatMap(({ addresses, conditions }) => (test(conditions ?? {}) ? addresses[0] : [])));
  if (!service) return undefined;
  return {
    service: `${metadata?.namespace}/${service}`,
    ports: Object.fromEntries((ports ?? []).flatMap(({ name = "", port }) => (port ? [[name, port] as const] : []))),
    ready: where(({ ready }) => ready !== false),
    leaving: where(({ ready, serving, terminating }) => ready === false && serving === true && terminating === true),
  };
}

/** Backends that are leaving serve only where none is ready. */
export function joinService(service: KubeService, slices: readonly KubeSlice[]): Service {
  const families = service.clusterIPs.map(familyOf);
  const backends = (name: string, state: "ready" | "leaving"): Endpoint[] => {
    const found = slices.flatMap((slice) => {
      const port = slice.ports[name];
      return typeof port === "number" ? slice[state].map((address) => ({ address, port })) : [];
    });
    const usable = found.filter(({ address }) => families.includes(familyOf(address)));
    const sorted = [...new Map(usable.map((each) => [`${each.address} ${each.port}`, each]))].sort(([a], [b]) =>
      a < b ? -1 : 1,
    );
    return sorted.slice(0, MAX_BACKENDS).map(([, each]) => each);
  };
  const ports = service.ports
    .filter(({ protocol }) => protocol !== 0)
    .map(({ name, protocol, port, nodePort }) => {
      const ready = backends(name, "ready");
      return { protocol, port, nodePort, backends: ready.length > 0 ? ready : backends(name, "leaving") };
    });
  return { ...service, ports };
}
