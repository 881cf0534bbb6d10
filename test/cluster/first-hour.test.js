import { describe } from "vitest";
import { describeWithVpp } from "../rig/requirements.js";
import { firstHourSuite } from "../suites/first-hour.js";

// The last node is the one that is drained and rebooted.
describe("a dual-stack eBPF cluster", () => firstHourSuite({ dataplanes: ["ebpf", "ebpf"], dualStack: true }));
describeWithVpp("a dual-stack VPP cluster", () => firstHourSuite({ dataplanes: ["vpp", "vpp"], dualStack: true }));
describeWithVpp("a mixed IPv4 cluster of three, beside kube-proxy", () =>
  firstHourSuite({ dataplanes: ["ebpf", "ebpf", "vpp"], kubeProxy: "iptables" }),
);
