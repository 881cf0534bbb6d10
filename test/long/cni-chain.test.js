import { describe } from "vitest";
import { describeWithVpp } from "../rig/requirements.js";
import { cniChainSuite } from "../suites/cni-chain.js";

describe("the plugin on an eBPF node", () => cniChainSuite("ebpf"));
describeWithVpp("the plugin on a VPP node", () => cniChainSuite("vpp"));
