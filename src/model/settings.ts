import type { Network } from "./network.ts";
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

/** These say which peers get a tunnel: all of them, those beyond the uplink's subnet, or none. */
export const OVERLAY_MODES = ["vxlan", "crossSubnet", "direct"] as const;

export const HOOKS = ["beforeIfRead", "beforeVppRun", "vppRunning", "vppDoneOk", "vppErrored"] as const;
export type HookName = (typeof HOOKS)[number];

/** One entry of a CNI network's list of plugins. */
export interface ChainedPlugin {
  readonly type: string;
  readonly [key: string]: unknown;
}

export interface KubernetesSettings {
  readonly kubeconfig?: string | undefined;
  readonly server?: string | undefined;
  readonly networkPolicy?: boolean | undefined;
  /** Rules by DNS name believe the answers from these addresses too, besides those of the cluster's DNS. */
  readonly dnsServers?: readonly string[] | undefined;
}

/** What the operator has chosen for this node, with defaults filled in and addresses canonical. */
export interface Settings {
  /** This node's name. */
  readonly node: string;
  readonly dataplane: DataplaneName | "auto";
  readonly runDir: string;
  readonly logDir?: string | undefined;
  readonly logLevel: string;
  readonly http: { readonly address: string; readonly port: number };
  /** This is present if the nodes and services come from Kubernetes. */
  readonly kubernetes?: KubernetesSettings | undefined;
  readonly hooks: { readonly [Name in HookName]?: string | undefined };
  readonly calicoDir?: string | undefined;
  /** Warnings about settings that have no effect. */
  readonly notices: readonly string[];
  readonly uplinks: readonly UplinkConfig[];
  /** The config's `cluster.podCidrs`. `NodeView` has the ranges that are in force. */
  readonly podCidrs?: readonly string[] | undefined;
  readonly serviceCidrs: readonly string[];
  readonly masquerade: { readonly enabled: boolean; readonly except: readonly string[] };
  readonly maxPods: number;
  /** The translated flows that the node has room for. Without it, that follows the node's memory. */
  readonly maxFlows?: number | undefined;
  readonly cni: { readonly chained?: readonly ChainedPlugin[] | undefined };
  readonly overlay: {
    readonly mode: (typeof OVERLAY_MODES)[number];
    /** Whether packets from other nodes' pods may come without a tunnel although `mode` is "vxlan". */
    readonly acceptDirect: boolean;
    readonly vni: number;
    readonly port: number;
    /** The pods' MTU is at most this. It is for a path that is narrower than the NIC. */
    readonly mtu?: number | undefined;
    readonly offload: boolean;
    /** Whether an eBPF node may wrap and unwrap packets without the kernel's VXLAN device. */
    readonly shortcut: boolean;
  };
  readonly wireguard: {
    readonly enabled: boolean;
    /** Without this the agent makes a key, and keeps it in runDir. */
    readonly privateKeyFile?: string | undefined;
    readonly port: number;
    /** Whether a peer that has no key is refused. */
    readonly strict: boolean;
  };
  readonly networks: readonly Network[];
  /** The route table in which the agent keeps the service addresses that the node can serve. */
  readonly announce?: { readonly table: number } | undefined;
  /** Only the pods of these namespaces may have a memif. "*" stands for all. */
  readonly memif: { readonly namespaces: readonly string[] };
  readonly fragments: {
    readonly enabled: boolean;
    readonly entries: number;
    readonly timeoutSeconds?: number | undefined;
  };
  readonly vpp: {
    /** This says whose child VPP is: the agent's, or that of `tapwright vpp`. */
    readonly manager: "agent" | "external";
    readonly binary: string;
    readonly pluginPath?: string | undefined;
    readonly plugins: readonly string[];
    readonly workers: number | "auto";
    readonly buffers?: number | undefined;
    readonly hugepages: boolean;
    /** Without this, the pages are of 2 MB. */
    readonly hugepageSize?: "2M" | "1G" | undefined;
    readonly gatewaySeconds: number;
    readonly extraConfig: string;
    readonly exec: string;
  };
}

/** Returns the UDP ports at which other nodes' tunnels end on this one. */
export const tunnelPorts = ({ overlay, wireguard }: Pick<Settings, "overlay" | "wireguard">): number[] =>
  wireguard.enabled ? [overlay.port, wireguard.port] : [overlay.port];
