import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { crashSuite } from "../suites/crashes.js";

describeWithVpp("crashes on real tuns", () => crashSuite(bootGuest));
