import { namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { serviceSuite } from "../suites/services.js";

describeWithVpp("services from an eBPF node to a VPP one", () => serviceSuite(namespaces, ["ebpf", "vpp"]));
describeWithVpp("services from a VPP node to an eBPF one", () => serviceSuite(namespaces, ["vpp", "ebpf"]));
