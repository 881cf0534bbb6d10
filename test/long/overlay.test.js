import { describe } from "vitest";
import { namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { overlaySuite } from "../suites/overlay.js";

describe("the overlay without VPP", () => overlaySuite(namespaces, ["ebpf", "ebpf", "kernel"]));
describe("the overlay without VPP, over IPv6", () =>
  overlaySuite(namespaces, ["ebpf", "ebpf", "kernel"], { underlay: 1, wire: "physical", bulk: 10_000_000 }));
describeWithVpp("the overlay on bare veths", () => overlaySuite(namespaces, ["vpp", "vpp", "ebpf", "kernel"]));
describeWithVpp("the overlay over IPv6, on a wire that finishes checksums", () =>
  overlaySuite(namespaces, ["vpp", "vpp", "ebpf", "kernel"], { underlay: 1, wire: "physical", bulk: 10_000_000 }),
);
