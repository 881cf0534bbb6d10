/** One boot of the distribution's kernel, for what namespaces cannot show. `npm run test:guest` has the whole of it. */
import { expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const VIPS = ["10.96.0.1", "fd10:96::1"];

describeInOrder("in a guest", () => {
  const shared = sharedLab(bootGuest, { nodes: ["a", "b"] }, async (lab) => ({ before: await lab.a.state() }));

  it("passes that kernel's verifier with the whole eBPF datapath", async () => {
    const { a } = shared.lab;
    await a.configure({ dataplane: "ebpf" });
    expect(await a.json("check")).toMatchObject({ ok: true, warnings: [] });
  });

  describeWithVpp("a VPP node", () => {
    it("carries TCP, datagrams in pieces and a service on a real tap and tun, and gives the NIC back", async () => {
      const { lab, before } = shared;
      const backends = ["10.244.2.2:8080", "[fd10:244:0:2::2]:8080"];
      const [a, b] = await cluster(lab, ["vpp", "kernel"], {
        cluster: { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/12", "fd10:96::/108"] },
        services: [
          {
            name: "web",
            clusterIPs: VIPS,
            ports: ["tcp", "udp"].map((protocol) => ({ protocol, port: 80, backends })),
          },
        ],
      });
      await lab.backend(b.pod.name, 8080);
      const status = await a.status();
      expect(status).toMatchObject({ vpp: { ports: "tap", hostPort: "tap" }, problems: [] });
      expect(status.warnings.join()).not.toContain("cannot be filtered");
      const ext = { name: "ext", addresses: Lab.EXT };
      for (const family of [0, 1]) {
        for (const [source, sink] of [
          [ext, a],
          [a.pod, ext],
          [a.pod, a],
          [b.pod, a.pod],
        ]) {
          const flow = [source.name, sink.name, sink.addresses[family]];
          await lab.tcp(...flow, 1_000_000);
          expect(await lab.delivers(...flow, [100, 4000]), flow.join()).toBe(true);
        }
        for (const how of [{ size: 300_000 }, { udp: true, size: 4000 }])
          expect(await lab.visit(a.pod.name, VIPS[family], 80, how)).toMatchObject({
            backend: b.pod.name,
            intact: true,
          });
      }
      expect(await a.stop()).toBe(0);
      await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    });
  });
});
