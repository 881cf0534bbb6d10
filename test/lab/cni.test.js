import { describe } from "vitest";
import { describeWithVpp } from "../rig/requirements.js";
import { cniSuite } from "../suites/cni.js";

describeWithVpp("the CNI plugin on a VPP node", () =>
  cniSuite("vpp", async (node) => ({
    interfaces: (await node.vppctl("show interface address")).match(/^\S+/gm),
    routes: `${await node.vppctl("show ip fib")}${await node.vppctl("show ip6 fib")}`.match(/^(10\.244|fd10)\S+/gm),
    neighbours: (await node.vppctl("show ip neighbors")).match(/tun\d+/g),
    parked: (await node.machine.sh(`nsenter --net=${node.runDir}/netns ip -brief link`)).match(/^\w+/gm),
  })),
);

describe("the CNI plugin on an eBPF node", () =>
  cniSuite("ebpf", async (node) => ({
    links: (await node.ip("link")).map(({ ifname }) => ifname),
    routes: await node.sh("ip route; ip -6 route"),
    pins: await node.machine.sh(
      `ls ${node.runDir}/bpf; bpftool -j map dump pinned ${node.runDir}/bpf/map_pods_v1 | grep -o formatted`,
    ),
  })));
