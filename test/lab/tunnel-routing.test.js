import { namespaces } from "../rig/fixtures.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { tunnelRoutingSuite } from "../suites/tunnel-routing.js";

describeInOrder("the routing of tunnels on an eBPF node", () => tunnelRoutingSuite(namespaces, "ebpf"));
describeWithVpp("the routing of tunnels", () =>
  describeInOrder("on a VPP node", () => tunnelRoutingSuite(namespaces, "vpp")),
);
