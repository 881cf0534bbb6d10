import { namespaces } from "../rig/fixtures.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { tunnelRoutingSuite } from "../suites/tunnel-routing.js";

describeInOrder("the routing of IPv6 tunnels on an eBPF node", () =>
  tunnelRoutingSuite(namespaces, "ebpf", { family: 1 }),
);
describeWithVpp("the routing of IPv6 tunnels", () =>
  describeInOrder("on a VPP node", () => tunnelRoutingSuite(namespaces, "vpp", { family: 1 })),
);
