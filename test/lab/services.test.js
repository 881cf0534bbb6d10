import { describe, expect, it } from "vitest";
import { labPerTest, namespaces } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { describeWithVpp } from "../rig/requirements.js";
import { serviceSuite } from "../suites/services.js";

describe("services on eBPF nodes", () => serviceSuite(namespaces, ["ebpf", "ebpf"]));
describeWithVpp("services on VPP nodes", () => serviceSuite(namespaces, ["vpp", "vpp"]));

describe("a full map of services", () => {
  const build = labPerTest();

  it("is named and counted, and what did not fit leads nowhere", async () => {
    const lab = await build();
    const { a } = lab;
    await cluster(lab, ["ebpf"]);
    await lab.backend(a.pod.name, 8080);
    const service = (n, ports) => ({
      name: `s${n}`,
      clusterIPs: Array.from({ length: 8 }, (_, ip) => `10.96.${n}.${ip + 1}`),
      ports,
    });
    const web = [{ port: 80, backends: [`${a.pod.addresses[0]}:8080`] }];
    const thousand = Array.from({ length: 1000 }, (_, port) => ({ port: port + 1 }));
    const filling = Array.from({ length: 17 }, (_, n) => service(n + 1, thousand));
    await a.configure({ ...a.config, services: [service(0, web), ...filling, service(99, web)] });
    await a.ready(
      ({ problems }) => problems[0]?.includes("the map frontends is full, at 131072 entries") ?? false,
      120,
    );
    expect((await a.get("/metrics")).body).toMatch(/^tapwright_reconcile_errors_total [1-9]/m);
    expect(await lab.visit("a", "10.96.0.1", 80)).toMatchObject({ backend: a.pod.name });
    const drops = await a.dropsDuring(async () =>
      expect(await lab.visit("a", "10.96.99.1", 80, { timeout: 0.3 })).toEqual({ error: "timeout" }),
    );
    expect(drops).toEqual({ no_peer: 1 });
  });
});
