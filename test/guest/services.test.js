import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { serviceSuite } from "../suites/services.js";

describeWithVpp("services on real tuns", () => serviceSuite(bootGuest, ["vpp", "ebpf"], { bulk: 300_000, core: true }));
