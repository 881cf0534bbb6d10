import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { afterAll, afterEach, beforeAll, expect, it } from "vitest";
import { NodeContainer } from "../rig/container.js";
import { labPerTest } from "../rig/fixtures.js";
import { tapwrightImage } from "../rig/images.js";
import { Lab } from "../rig/lab.js";
import { Machine } from "../rig/machine.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("the container", () => {
  let storage, archive, container;
  beforeAll(async () => {
    storage = mkdtempSync(`${tmpdir()}/tapwright-image-`);
    archive = await tapwrightImage({ vpp: true });
  }, 900_000);
  const build = labPerTest(() => Machine.namespaces({ cgroups: true }));
  afterEach(() => container.remove());
  afterAll(() => rmSync(storage, { recursive: true, force: true }));

  async function node(changes) {
    const lab = await build();
    const before = await lab.a.state();
    container = await NodeContainer.prepare(lab.a, { storage, archive }, changes);
    const restored = () => lab.eventually(async () => expect(await lab.a.state()).toBe(before), 5);
    return { lab, a: lab.a, restored };
  }

  it("takes the uplink, serves a pod, outlives its agent, and gives the NIC back on stop", async () => {
    const { lab, a, restored } = await node();
    const first = await container.start();
    const pod = await a.addPod("pod");
    for (const address of Lab.EXT) for (const source of ["a", "pod"]) await lab.tcp(source, "ext", address, 5_000_000);
    expect(await container.exec("vppctl show interface address")).toMatch(/tun1 \(up\):\s+unnumbered, use host-eth0/);
    expect(await container.exec("tapwright verify")).toContain("ok");
    expect(await lab.machine.sh("ls /run/lab/cni/*")).toMatch(/tapwright\n[^]*10-tapwright\.conflist/);

    const stop = await lab.stream("ext", "pod", pod.addresses[0]);
    await container.exec(`kill -KILL ${first.pid}`);
    const second = await container.ready(({ pid }) => pid !== first.pid);
    expect([await stop(), second.vpp.pid]).toMatchObject([{ lost: 0 }, first.vpp.pid]);
    // This VPP is an orphan now, and only the first process can reap it.
    await container.exec(`kill -KILL ${first.vpp.pid}`);
    await container.ready(({ vpp }) => vpp.pid !== first.vpp.pid);
    await lab.eventually(async () => expect(await container.exec("cat /proc/[0-9]*/stat")).not.toMatch(/\) Z /));

    expect(await container.end("stop")).toBe(0);
    await restored();
  });

  it.each(["stop", "kill"])("reconnects host and pod in the container that follows a %s", async (how) => {
    const { lab, a, restored } = await node();
    await container.start();
    const pod = await a.addPod("pod");
    const connections = [
      await lab.connect("ext", "pod", pod.addresses[1]),
      await lab.connect("ext", "a", a.addresses[0]),
    ];
    await container.end(how);
    await container.start();
    for (const connection of connections) await connection.exchange();
    await container.end("kill");
    await container.start("uninstall");
    await restored();
    const [plugin] = JSON.parse(await lab.machine.sh("cat /run/lab/cni/conf/*")).plugins;
    a.plugin = "/run/lab/cni/bin/tapwright";
    expect(await a.cni("DEL", "pod", plugin)).toMatchObject({ code: 0 });
    expect(await lab.machine.sh("find /run/lab/cni -type f")).toBe("");
  });

  it.each([
    [2, { maxPods: 0 }, "maxPods"],
    [1, { uplinks: [{ name: "eth9" }] }, "eth9: no such interface"],
  ])("exits with %i where it cannot run, and frees a NIC that a killed one left", async (code, changes, message) => {
    const { a, restored } = await node();
    await container.start();
    await container.end("kill");
    await container.configure(changes);
    await container.launch();
    expect([await container.end(), await container.log()]).toEqual([code, expect.stringContaining(message)]);
    await restored();
    expect(await a.vppPids()).toEqual([]);
  });
});
