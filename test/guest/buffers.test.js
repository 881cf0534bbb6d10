import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("VPP's buffer pool", () => {
  const build = labPerTest(bootGuest);

  it("serves the default 110 tuns with room to spare, and one more is refused", async () => {
    const lab = await build();
    const { a } = lab;
    await a.configure({ maxPods: undefined });
    expect((await a.start()).vpp.ports).toBe("tap");
    const pods = [];
    for (let n = 0; n < 110; n++) pods.push(await a.addPod(`pod${n}`));
    await expect(a.addPod("extra")).rejects.toThrow("the node is full");
    for (const [n, { name }] of pods.entries()) {
      const next = pods[(n + 1) % pods.length];
      await lab.tcp(name, next.name, next.addresses[n % 2], 50_000);
    }
    await lab.tcp("a", "ext", Lab.EXT[0]);
    const [total, available] = /numa-0(?: +\d+){4} +(\d+) +(\d+)/
      .exec(await a.vppctl("show buffers"))
      .slice(1)
      .map(Number);
    expect(total - available).toBeGreaterThan(110 * 200);
    expect(available).toBeGreaterThan(8192);
    expect(await a.vppctl("show errors")).not.toMatch(/buffer/i);
  });
});
