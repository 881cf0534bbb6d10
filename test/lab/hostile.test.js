import { namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { hostileSuite } from "../suites/hostile.js";

describeWithVpp("hostile packets at a VPP node", () => hostileSuite(namespaces, { seeds: [1, 2], count: 6000 }));
