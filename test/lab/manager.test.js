import { describeWithVpp } from "../rig/requirements.js";
import { managerSuite } from "../suites/manager.js";

describeWithVpp("a node with a VPP manager", () => managerSuite());
