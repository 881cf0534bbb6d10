/** A VPP node whose kernel has no taps. */

import { withoutTaps } from "../rig/fixtures.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { busyPortsSuite } from "../suites/busy-ports.js";
import { hostileSuite } from "../suites/hostile.js";
import { policyRoutingSuite } from "../suites/policy-routing.js";
import { vppNodeSuite } from "../suites/vpp-node.js";

describeWithVpp("a VPP node on veths", () => vppNodeSuite(withoutTaps, { ports: "veth", bulk: 20_000_000 }));
describeWithVpp("hostile packets on veths", () => hostileSuite(withoutTaps, { seeds: [5], count: 2000 }));
describeWithVpp("policy routing", () => describeInOrder("on veths", () => policyRoutingSuite(withoutTaps, "vpp")));
describeWithVpp("busy veths", () => busyPortsSuite(withoutTaps, 40));
