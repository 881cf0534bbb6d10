import { describe } from "vitest";
import { bootGuest } from "../rig/guest.js";
import { guestHasTcx } from "../rig/requirements.js";
import { ebpfNodeSuite } from "../suites/ebpf-node.js";

describe("an eBPF node on the distribution's kernel", () =>
  ebpfNodeSuite(bootGuest, { attachment: guestHasTcx() ? "tcx" : "clsact", restarts: 2 }));
