import type { ClusterNode, Tunnel } from "./cluster.ts";
import type { Failsafe, Rule } from "./policy.ts";

export type DataplaneName = "vpp" | "ebpf";

export interface UplinkConfig {
  readonly name: string;
  readonly driver: "auto" | "af_packet";
}

/** A validated configuration, with defaults filled in and addresses canonical. */
export interface Config {
  readonly dataplane: DataplaneName | "auto";
  readonly runDir: string;
  readonly logDir?: string | undefined;
  readonly logLevel: string;
  readonly uplinks: readonly UplinkConfig[];
  readonly self: ClusterNode;
  readonly tunnels: readonly Tunnel[];
  /** Every range that holds pods. Without `cluster.podCidrs`, the nodes' own ranges. */
  readonly podCidrs: readonly string[];
  readonly serviceCidrs: readonly string[];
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
    readonly gatewaySeconds: number;
    readonly extraConfig: string;
  };
}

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
