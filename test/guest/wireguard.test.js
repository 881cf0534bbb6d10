import { describe } from "vitest";
import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { wireguardSuite } from "../suites/wireguard.js";

describe("between two eBPF nodes", () => wireguardSuite(bootGuest, ["ebpf", "ebpf"], { bulk: 500_000 }));
describeWithVpp("between VPP and the kernel, over IPv6", () =>
  wireguardSuite(bootGuest, ["vpp", "ebpf"], { bulk: 500_000, underlay: 1 }),
);
