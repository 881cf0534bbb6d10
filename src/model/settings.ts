import type { ClusterNode, Tunnel } from "./cluster.ts";
import type { Failsafe, Rule } from "./policy.ts";
import type { Service } from "./service.ts";

export type DataplaneName = "vpp" | "ebpf";

/** In the order in which `auto` tries them. It never picks dpdk. */
export const DRIVERS = ["dpdk", "avf", "virtio", "vmxnet3", "rdma", "af_xdp", "af_packet"] as const;
export type DriverName = (typeof DRIVERS)[number];

export interface UplinkMatch {
  readonly mac?: string | undefined;
  readonly pci?: string | undefined;
  readonly cidr?: string | undefined;
  readonly defaultRoute?: boolean | undefined;
}

/** What is left out is the driver's to choose. */
export interface UplinkConfig {
  /** Empty until `match` has been looked up. */
  readonly name: string;
  readonly match?: UplinkMatch | undefined;
  readonly driver: DriverName | "auto";
  readonly rxQueues?: number | undefined;
  readonly txQueues?: number | undefined;
  readonly rxQueueSize?: number | undefined;
  readonly txQueueSize?: number | undefined;
  readonly rxMode?: "interrupt" | "polling" | "adaptive" | undefined;
  readonly offloads?: boolean | undefined;
  readonly pciDriver: string;
  readonly unsafeNoIommu: boolean;
  readonly vf: number;
}

export const HOOKS = ["beforeIfRead", "beforeVppRun", "vppRunning", "vppDoneOk", "vppErrored"] as const;
export type HookName = (typeof HOOKS)[number];

/** The names of the peers and services that differ between two configs. */
export interface ClusterChange {
  readonly peers: ReadonlySet<string>;
  readonly services: ReadonlySet<string>;
}

/** A validated configuration, with defaults filled in and addresses canonical. */
export interface Config {
  readonly dataplane: DataplaneName | "auto";
  readonly runDir: string;
  readonly logDir?: string | undefined;
  readonly logLevel: string;
  readonly http: { readonly address: string; readonly port: number };
  /** Present if nodes and services come from Kubernetes. `podCidrs` is the file's own `cluster.podCidrs`. */
  readonly kubernetes?:
    | {
        readonly kubeconfig?: string | undefined;
        readonly server?: string | undefined;
        readonly podCidrs?: readonly string[] | undefined;
      }
    | undefined;
  readonly hooks: { readonly [Name in HookName]?: string | undefined };
  readonly calicoDir?: string | undefined;
  /** Settings that have no effect, and objects that had to be passed over. */
  readonly notices: readonly string[];
  readonly uplinks: readonly UplinkConfig[];
  readonly self: ClusterNode;
  readonly tunnels: readonly Tunnel[];
  /** Every range that holds pods. Without `cluster.podCidrs`, the nodes' own ranges. */
  readonly podCidrs: readonly string[];
  readonly serviceCidrs: readonly string[];
  /** By name. */
  readonly services: ReadonlyMap<string, Service>;
  readonly masquerade: { readonly enabled: boolean; readonly except: readonly string[] };
  readonly maxPods: number;
  readonly overlay: { readonly vni: number; readonly port: number; readonly offload: boolean };
  readonly policy: readonly Rule[];
  readonly failsafes: readonly Failsafe[];
  readonly fragments: {
    readonly enabled: boolean;
    readonly entries: number;
    readonly timeoutSeconds?: number | undefined;
  };
  /** What the largest tunnel adds to a packet. */
  readonly overhead: number;
  readonly vpp: {
    readonly binary: string;
    readonly pluginPath?: string | undefined;
    readonly plugins: readonly string[];
    readonly workers: number;
    readonly buffers?: number | undefined;
    readonly hugepages: boolean;
    readonly gatewaySeconds: number;
    readonly extraConfig: string;
    readonly exec: string;
  };
}

/** Whether the dataplane looks at packets for addresses to translate. */
export const translates = ({ masquerade, serviceCidrs }: Config): boolean =>
  masquerade.enabled || serviceCidrs.length > 0;

/** Something that keeps the node from running, with its remedy. */
export class Problems extends Error {
  readonly problems: readonly string[];

  constructor(problems: readonly string[]) {
    super(problems.join("\n"));
    this.problems = problems;
  }
}

/** Problems in the config or the command line, as opposed to the host. */
export class ConfigProblems extends Problems {}
