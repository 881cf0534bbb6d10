/** A connection that opens in the very instant in which its backend leaves the service lives on like any other. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { RANGES, VIPS } from "../rig/paths.js";
import { describeWithVpp } from "../rig/requirements.js";

/** With so many, the updates of one translation are more than VPP reads from its socket at a time. */
const BACKENDS = 100;
const CONNECTIONS = 8000;
const PORTS = Array.from({ length: 2 * BACKENDS }, (_, n) => 8000 + n);
const SERVER = ["10.244.1.3", "[fd10:244:0:1::3]"];

function suite(dataplane) {
  const build = labPerTest();

  it.each([
    { family: 0, version: 4 },
    { family: 1, version: 6 },
  ])("keeps every connection while all backends are replaced over and over, in IPv$version", async ({ family }) => {
    const lab = await build({ nodes: ["a"] });
    const servedBy = (half) => {
      const backends = PORTS.slice(half * BACKENDS, (half + 1) * BACKENDS).map((port) => `${SERVER[family]}:${port}`);
      return [{ name: "web", clusterIPs: [VIPS[family]], ports: [{ port: 80, backends }] }];
    };
    const [a] = await cluster(lab, [dataplane], { cluster: RANGES, services: servedBy(0) });
    await a.addPod("server");
    let isDone = false;
    const way = { source: "a-pod", sink: "server", address: VIPS[family], port: 80, backend_ports: PORTS };
    const held = lab.machine.call("hold_connections", { ...way, count: CONNECTIONS }).finally(() => {
      isDone = true;
    });
    for (let round = 1; !isDone; round++) await a.reload({ services: servedBy(round % 2) });
    const { lost, backends } = await held;
    expect(lost).toBe(0);
    expect(backends, "both halves have served").toBeGreaterThan(BACKENDS);
    await lab.eventually(async () => expect((await a.json("verify")).ok).toBe(true));
  });
}

describe("draining on eBPF", () => suite("ebpf"));
describeWithVpp("draining on VPP", () => suite("vpp"));
