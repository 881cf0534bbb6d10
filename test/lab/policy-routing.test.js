import { namespaces } from "../rig/fixtures.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { policyRoutingSuite } from "../suites/policy-routing.js";

describeInOrder("policy routing on an eBPF node", () => policyRoutingSuite(namespaces, "ebpf"));
describeWithVpp("policy routing", () => describeInOrder("on a VPP node", () => policyRoutingSuite(namespaces, "vpp")));
