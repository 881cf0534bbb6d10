/** What a node says and does when services are wrong, or have more flows than there is room for. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { RANGES, VIPS, WEB_ON_B } from "../rig/paths.js";
import { describeWithVpp } from "../rig/requirements.js";

const leadingTo = (name, address, backends) => ({ name, clusterIPs: [address], ports: [{ port: 80, backends }] });

function limitsSuite(dataplane) {
  const build = labPerTest();
  async function start(changes) {
    const lab = await build({ nodes: ["a", "b"] });
    await cluster(lab, [dataplane, "kernel"], { cluster: RANGES, services: [WEB_ON_B], ...changes });
    await lab.backend("b-pod", 8080);
    return lab;
  }
  /** Opens UDP flows from the pod, at a pace that the node keeps up with. */
  const flood = (lab, count, address) =>
    lab.sh(
      "a-pod",
      `/usr/bin/python3 -c 'import socket, time
for port in range(10000, ${10_000 + count}):
    with socket.socket(type=socket.SOCK_DGRAM) as each: each.bind(("", port)); each.sendto(b"x", ("${address}", 80))
    if port % 20 == 0: time.sleep(0.002)'`,
    );

  it("names services that are each other's backends, and serves the rest of them", async () => {
    const services = [
      leadingTo("one", "10.96.0.2", ["10.96.0.3:80", "10.244.2.2:8080"]),
      leadingTo("other", "10.96.0.3", ["10.96.0.2:80"]),
    ];
    const lab = await start({ services });
    expect(await lab.a.status()).toMatchObject({
      ready: true,
      problems: [expect.stringMatching(/one: .*10\.96\.0\.3/), expect.stringMatching(/other: /)],
    });
    for (let round = 0; round < 10; round++)
      expect(await lab.visit("a-pod", "10.96.0.2", 80)).toMatchObject({ backend: "b-pod" });
    expect(await lab.visit("a-pod", "10.96.0.3", 80)).toEqual({ error: "ECONNREFUSED" });
  });

  it.runIf(dataplane === "ebpf")("makes room for a new flow in a table of the size that was set", async () => {
    const lab = await start({ maxFlows: 1024 });
    await flood(lab, 3000, VIPS[0]);
    expect((await lab.a.get("/metrics")).body).toContain('bpf_map_capacity{map="translations"} 2048');
    expect(await lab.visit("a-pod", VIPS[0], 80)).toMatchObject({ intact: true });
  });

  it.runIf(dataplane === "vpp")("names a table of flows that is full", async () => {
    const lab = await start({ maxFlows: 1024 });
    await flood(lab, 3000, VIPS[0]);
    await lab.a.ready(({ problems }) => problems.join().includes("Raise maxFlows"));
  });

  it.runIf(dataplane === "vpp")("counts and names the flows that masquerade has no port for", async () => {
    const lab = await start({ maxFlows: 1_000_000 });
    expect((await lab.a.dropsDuring(() => flood(lab, 20_000, "203.0.113.2"))).no_source_port).toBeGreaterThan(0);
    await lab.a.ready(({ problems }) => problems.join().includes("no source port"));
    for (const port of [80, 81]) await lab.backend("ext", port);
    expect(await lab.visit("a-pod", "203.0.113.2", 80, { udp: true, timeout: 0.5 })).toEqual({ error: "timeout" });
    expect(await lab.visit("a-pod", "203.0.113.2", 81, { udp: true })).toMatchObject({ intact: true });
  });
}

describe("on eBPF", () => limitsSuite("ebpf"));
describeWithVpp("on VPP", () => limitsSuite("vpp"));
