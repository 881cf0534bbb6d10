import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { hostileSuite } from "../suites/hostile.js";

describeWithVpp("hostile packets on real tuns", () => hostileSuite(bootGuest, { seeds: [4], count: 6000 }));
