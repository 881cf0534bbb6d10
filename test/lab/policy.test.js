import { describe } from "vitest";
import { describeWithVpp } from "../rig/requirements.js";
import { policySuite } from "../suites/policy.js";

describe("policy on an eBPF node", () => policySuite("ebpf"));
describeWithVpp("policy on a VPP node", () => policySuite("vpp"));
