import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { vppNodeSuite } from "../suites/vpp-node.js";

describeWithVpp("a VPP node on a real tap and tuns", () => vppNodeSuite(bootGuest, { ports: "tap", bulk: 3_000_000 }));
