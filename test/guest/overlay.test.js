import { bootGuest } from "../rig/guest.js";
import { describeWithVpp } from "../rig/requirements.js";
import { overlaySuite } from "../suites/overlay.js";

describeWithVpp("the overlay on real tuns", () =>
  overlaySuite(bootGuest, ["vpp", "vpp", "ebpf", "kernel"], { bulk: 2_000_000 }),
);
