import { expect, it } from "vitest";
import { STOCK_ENVIRONMENT } from "../rig/calico.js";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

const HOOKS = ["BEFORE_IF_READ", "BEFORE_VPP_RUN", "VPP_RUNNING", "VPP_DONE_OK", "VPP_ERRORED"];
const NOTING = Object.fromEntries(
  HOOKS.map((name) => [`CALICOVPP_HOOK_${name}`, 'echo "$0 $1 __VPP_DATAPLANE_IF__" >>/run/lab/hooks; false']),
);

describeWithVpp("with Calico VPP's environment", () => {
  const build = labPerTest();

  async function node(environment) {
    const lab = await build();
    const { a, machine } = lab;
    await machine.sh("mkdir -p /run/lab/a");
    Object.assign(a, {
      config: {},
      runDir: "/var/run/vpp/tapwright",
      environment: { ...STOCK_ENVIRONMENT, ...environment },
    });
    const read = (path) => machine.call("read", { path });
    const hooks = async () => (await read("/run/lab/hooks")).trim().split("\n");
    return { lab, a, read, hooks, before: await a.state() };
  }

  it("starts from the stock values with no file, and serves its sockets and its info file", async () => {
    const { lab, a, read, before } = await node();
    const pattern = await read("/proc/sys/kernel/core_pattern");
    const { warnings, vpp } = await a.start();
    for (const address of Lab.EXT) await lab.tcp("a", "ext", address, 5_000_000);
    expect(warnings.join("\n")).toMatch(/corePattern is left[^]*maxPodIfSpec is not implemented/);
    expect(await read("/proc/sys/kernel/core_pattern")).toBe(pattern);
    expect(await a.sh("ip route show 10.96.0.0/12")).toContain("mtu 1440");
    expect(await a.json("verify")).toMatchObject({ ok: true });

    const shown = await a.sh(
      "vppctl -s /var/run/vpp/cli.sock show interface; test -S /var/run/vpp/vpp-api.sock -a -S /var/run/vpp/stats.sock",
    );
    const indexOf = (name) => Number(new RegExp(`^${name} +(\\d+)`, "m").exec(shown)[1]);
    const info = async () => JSON.parse(await read("/var/run/vpp/vppmanagerinfofile"));
    expect(await info()).toMatchObject({
      Status: "ready",
      UplinkStatuses: {
        eth0: {
          SwIfIndex: indexOf("host-eth0"),
          TapSwIfIndex: indexOf("tap0"),
          LinkIndex: (await a.ip("link show eth0"))[0].ifindex,
          FakeNextHopIP4: Lab.RTR[0],
          UplinkAddresses: [{ IP: "192.168.0.1", Mask: "////AA==" }, { IP: "fd00::1" }],
        },
      },
    });
    expect(Number(await read("/var/run/vpp/vpp.pid"))).toBe(vpp.pid);
    expect(await a.get("/readiness", 9090)).toMatchObject({ status: 200 });
    expect([await a.stop(), (await info()).Status]).toEqual([0, "starting"]);
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it("runs the hooks and the exec template, with their placeholders filled", async () => {
    const { a, hooks } = await node({
      ...NOTING,
      CALICOVPP_CONFIG_EXEC_TEMPLATE: "ip table add 77 name for-__VPP_DATAPLANE_IF_0__",
    });
    await a.start();
    // VPP waits two seconds before it runs the script.
    await a.lab.eventually(async () => expect(await a.vppctl("show ip table")).toContain("for-eth0"));
    await a.stop();
    expect(await hooks()).toEqual(HOOKS.slice(0, 4).map((name) => `${name} eth0 eth0`));
  });

  it("runs the error hook when VPP refuses the template, and leaves the NIC alone", async () => {
    const { a, hooks, before } = await node({ ...NOTING, CALICOVPP_CONFIG_TEMPLATE: "nonsense { on }" });
    expect(await a.cli("run")).toMatchObject({ code: 1, stderr: expect.stringContaining("nonsense") });
    expect([(await hooks()).at(-1), await a.state()]).toEqual(["VPP_ERRORED eth0 eth0", before]);
  });
});
