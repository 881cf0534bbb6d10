import { namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { crashSuite } from "../suites/crashes.js";

describeWithVpp("a VPP that crashes", () => crashSuite(namespaces));
