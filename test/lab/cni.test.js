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
