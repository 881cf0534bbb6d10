import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { afterEach, beforeEach, expect, it } from "vitest";
import { parseConfig } from "../../src/config/load.ts";
import { startupConfig } from "../../src/vpp/startup.ts";
import { service as interfaces } from "../../vpp-api/generated/interface.ts";
import { service as ip } from "../../vpp-api/generated/ip.ts";
import { VppClient, VppStats, VppTimeoutError } from "../../vpp-api/index.ts";
import { Machine, ROOT } from "../rig/machine.js";
import { describeWithVpp } from "../rig/requirements.js";

describeWithVpp("the API client on real VPP", () => {
  let machine, folder, pid, client, api;
  const startVpp = async () => {
    pid = await machine.call("spawn", { argv: ["vpp", "-c", `${folder}/startup.conf`], log: `${folder}/log` });
  };

  beforeEach(async () => {
    machine = Machine.namespaces();
    folder = mkdtempSync(`${tmpdir()}/tapwright-vpp-`);
    const { settings } = parseConfig("{ node: a, uplinks: [{ name: eth0 }], maxPods: 1 }");
    writeFileSync(`${folder}/startup.conf`, startupConfig(settings, { vpp: folder, instance: "test" }));
    await startVpp();
    client = await VppClient.connect({ path: `${folder}/api.sock`, waitMs: 30_000, reconnect: true });
    api = client.service({ ...interfaces, ...ip });
  });
  afterEach(async () => {
    client?.close();
    await machine.stop();
    rmSync(folder, { recursive: true, force: true });
  });

  const address = (n) => ({ un: { ip4: Uint8Array.of(10, n >> 16, (n >> 8) & 255, n & 255) } });
  const addRoute = (n) =>
    api.ip_route_add_del({ route: { prefix: { address: address(n), len: 32 }, paths: [{ type: 2 }] } });
  const addRoutes = (length) => Promise.all(Array.from({ length }, (_, n) => addRoute(n)));

  it("loses none of 100,000 routes to a reader that pauses and makes calls of its own", async () => {
    await addRoutes(100_000);
    const seen = [];
    for await (const { route } of api.ip_route_dump()) {
      if (route.prefix.address.un.ip4[0] !== 10) continue;
      if (seen.push(route.prefix.address.un.ip4.join()) % 25_000 === 1)
        await Promise.all([sleep(100), api.sw_interface_dump().toArray()]);
    }
    expect([seen.length, new Set(seen).size]).toEqual([100_000, 100_000]);
  });

  it("goes on after a dump is abandoned", async () => {
    await addRoutes(100_000);
    for await (const row of api.ip_route_dump()) if (row) break;
    expect((await api.sw_interface_dump().toArray()).map((row) => row.interface_name)).toEqual(["local0"]);
  });

  it("reads a cursor stream to its end", async () => {
    // Without a route each, all the entries would hang on the default route, which VPP walks for every new one.
    await addRoutes(5000);
    const { sw_if_index } = await api.create_loopback();
    expect(await api.ip_path_mtu_get().toArray()).toEqual([]);
    await Promise.all(
      Array.from({ length: 5000 }, (_, n) => api.ip_path_mtu_update({ pmtu: { nh: address(n), path_mtu: 1300 } })),
    );
    expect(new Set((await api.ip_path_mtu_get().toArray()).map(({ pmtu }) => pmtu.nh.un.ip4.join())).size).toBe(5000);
    await api.delete_loopback({ sw_if_index });
  });

  it("gives VPP's name for an error", async () => {
    await expect(api.sw_interface_set_flags({ sw_if_index: 999 })).rejects.toMatchObject({
      code: "INVALID_SW_IF_INDEX",
    });
  });

  it("generates from the running VPP what it generates from its files", () => {
    const flags = ["-m", "ip,interface,tapv2", "--runtime", "../schema.ts", "--extension", ".ts"];
    execFileSync("node", [
      `${ROOT}dist/binapi-gen/main.js`,
      "-s",
      `${folder}/api.sock`,
      "-o",
      `${folder}/out`,
      ...flags,
    ]);
    for (const name of ["ip.ts", "interface.ts", "tapv2.ts"]) {
      expect(readFileSync(`${folder}/out/${name}`, "utf8")).toBe(
        readFileSync(`${ROOT}vpp-api/generated/${name}`, "utf8"),
      );
    }
  });

  it("stays flat through a million calls and abandoned dumps, while statistics are read and interfaces come and go", async () => {
    setFlagsFromString("--expose-gc");
    const collect = runInNewContext("gc");
    const stats = await VppStats.connect({ path: `${folder}/stats.sock` });
    async function round() {
      const added = Promise.all(Array.from({ length: 20 }, () => api.create_loopback()));
      const fresh = await VppStats.connect({ path: `${folder}/stats.sock` });
      await Promise.all([added, fresh.read(/^\/(if|err)\//).finally(() => fresh.close())]);
      const [names, loopbacks] = [(await stats.read(/^\/if\/names$/)).get("/if/names"), await added];
      for (const { sw_if_index } of loopbacks) expect(names[sw_if_index]).toMatch(/^loop/);
      for await (const row of api.sw_interface_dump()) if (row) break;
      const { signal } = new AbortController();
      await Promise.all(
        Array.from({ length: 10_000 }, (_, n) =>
          api.sw_interface_get_table({}, n % 10 ? {} : { signal, timeoutMs: 60_000 }),
        ),
      );
      await Promise.all(loopbacks.map(({ sw_if_index }) => api.delete_loopback({ sw_if_index })));
    }
    async function after(rounds) {
      for (let count = 0; count < rounds; count++) await round();
      collect();
      const { heapUsed, arrayBuffers } = process.memoryUsage();
      return { bytes: heapUsed + arrayBuffers, descriptors: readdirSync("/proc/self/fd").length };
    }
    const [warm, last] = [await after(10), await after(100)];
    stats.close();
    expect(last.descriptors).toBe(warm.descriptors);
    expect(last.bytes - warm.bytes).toBeLessThan(2_000_000);
  });

  it("does not hang on a stopped VPP, and gets events again from a restarted one", async () => {
    const events = [];
    api.sw_interface_event((event) => events.push(event));
    await api.want_interface_events({ enable_disable: 1 });
    await machine.call("kill", { pid, signal: "STOP" });
    await expect(api.create_loopback({}, { timeoutMs: 200 })).rejects.toThrow(VppTimeoutError);
    const back = once(client, "connect");
    await machine.call("kill", { pid, signal: "KILL" });
    await machine.call("wait", { pid, timeout: 30 });
    await startVpp();
    await back;
    const { sw_if_index } = await api.create_loopback();
    await api.sw_interface_set_flags({ sw_if_index, flags: 1 });
    await expect.poll(() => events.at(-1), { timeout: 5000 }).toMatchObject({ sw_if_index, deleted: false });
  });
});
