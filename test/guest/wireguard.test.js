import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { cluster } from "../rig/kernel-node.js";
import { giveKey, keyFileOf } from "../rig/keys.js";
import { carriagesDuring, RANGES } from "../rig/paths.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";
import { tunnelRoutingSuite } from "../suites/tunnel-routing.js";
import { wireguardSuite } from "../suites/wireguard.js";

describe("between two eBPF nodes", () => wireguardSuite(bootGuest, ["ebpf", "ebpf"], { bulk: 500_000 }));
describeWithVpp("between VPP and the kernel, over IPv6", () =>
  wireguardSuite(bootGuest, ["vpp", "ebpf"], { bulk: 500_000, underlay: 1 }),
);

describeInOrder("the routing of an eBPF node's tunnels", () =>
  tunnelRoutingSuite(bootGuest, "ebpf", { canEncrypt: true }),
);

describeWithVpp("a node that changes its dataplane", () => {
  const build = labPerTest(bootGuest);

  it("sends nothing in the clear meanwhile", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    for (const node of lab.nodes) await giveKey(node);
    const own = (node) => ({ wireguard: { enabled: true, privateKeyFile: keyFileOf(node) } });
    const [a, b] = await cluster(lab, ["ebpf", "ebpf"], { own, cluster: RANGES });
    const seen = await carriagesDuring(lab, [a], async () => {
      const stops = [];
      for (const source of [a.name, a.pod.name])
        stops.push(await lab.stream(source, b.pod.name, b.pod.addresses[0], 50));
      for (const dataplane of ["vpp", "ebpf"]) {
        await a.stop();
        await a.configure({ ...a.config, dataplane });
        await a.start();
        await lab.until(() => lab.pings(a.pod.name, b.pod.addresses[0]), 40);
      }
      for (const stop of stops) await stop();
    });
    expect(seen).toEqual(["wireguard"]);
  });
});
