import { VPP_BINARY } from "../rig/announce.js";
import { describeWithCluster } from "../rig/requirements.js";
import { firstHourSuite } from "../suites/first-hour.js";

const dataplanes = [VPP_BINARY ? "vpp" : "ebpf", "ebpf"];

describeWithCluster(`a dual-stack cluster of ${dataplanes.join(" and ")}`, () =>
  firstHourSuite({ dataplanes, dualStack: true }, { short: true }),
);
