/** The host has its network within 10 s of VPP's end, whatever else has been killed or frozen. */
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { ROOT } from "../rig/machine.js";
import { managedNode } from "../rig/managed.js";
import { describeWithVpp } from "../rig/requirements.js";

/** This is longer than the guard takes to act. */
const GUARD_MS = 8000;
const SIGNALS = ["KILL", "STOP"];

describeWithVpp("the guard", () => {
  const build = labPerTest();

  async function plainNode() {
    const lab = await build();
    const { a } = lab;
    const before = await a.state();
    const expectRestored = async () => {
      await lab.eventually(async () => expect([await a.vppPids(), await a.state()]).toEqual([[], before]), 10);
      await lab.tcp("ext", "a", a.addresses[0]);
      await lab.eventually(async () => expect(await a.guardPids()).toEqual([]), 2);
    };
    await a.configure();
    return { lab, a, expectRestored };
  }

  it.each(SIGNALS.flatMap((agent) => SIGNALS.map((vpp) => [agent, vpp])))(
    "gives the NIC back after SIG%s to the agent and SIG%s to its VPP",
    async (toAgent, toVpp) => {
      const { a, expectRestored } = await plainNode();
      const { vpp } = await a.start();
      await a.sh("ip route add 198.51.100.0/24 via 192.168.0.254");
      await a.signal(toAgent);
      // The tap is the authority on the host's configuration, also when no agent has seen it change.
      await a.sh("ip route delete 198.51.100.0/24");
      await a.signal(toVpp, vpp.pid);
      await expectRestored();
    },
  );

  // A VPP that runs but never answers the guard is given up after a minute, so one wait is longer than that.
  it.each([
    ["KILL", 60_000 + GUARD_MS],
    ["STOP", GUARD_MS],
  ])("leaves a VPP that serves alone after SIG%s to the agent", async (signal, ms) => {
    const { lab, a } = await plainNode();
    const { vpp } = await a.start();
    const stop = await lab.stream("ext", "a", a.addresses[0], 100);
    await a.signal(signal);
    await sleep(ms);
    expect([await stop(), await a.vppPids(), await a.exit(0)]).toMatchObject([
      { lost: 0 },
      [vpp.pid],
      signal === "KILL" ? -9 : null,
    ]);
  });

  it("leaves the NIC to an agent that is slow, and not frozen", async () => {
    const { lab, a } = await plainNode();
    const text = `process.on("SIGWINCH", () => { for (const end = Date.now() + ${GUARD_MS}; Date.now() < end; ); });`;
    await lab.machine.call("write", { path: "/run/lab/slow.mjs", text });
    const { vpp } = await a.start({ NODE_OPTIONS: "--import /run/lab/slow.mjs" });
    await a.signal("WINCH");
    await a.signal("KILL", vpp.pid);
    await a.ready((status) => status.vpp.pid !== vpp.pid);
    expect(await a.log()).not.toContain("back to Linux");
    await lab.tcp("ext", "a", a.addresses[0]);
  });

  it.each([12, 20, 30])("undoes a takeover whose agent is killed at step %i, though VPP answers", async (step) => {
    const { a, expectRestored } = await plainNode();
    await a.spawn({ NODE_OPTIONS: `--import ${ROOT}test/rig/fault.js`, FAULT: `kill:${step}` });
    expect([await a.exit(), await a.vppPids()]).toMatchObject([-9, { length: 1 }]);
    await expectRestored();
  });

  it("is started again if it is killed, and there is one for each node", async () => {
    const { lab, a, expectRestored } = await plainNode();
    await a.start();
    await a.stop("KILL");
    const { vpp } = await a.start();
    const [guard, ...others] = await a.guardPids();
    expect(others).toEqual([]);
    await a.signal("KILL", guard);
    await lab.until(async () => (await a.guardPids()).some((pid) => pid !== guard));
    for (const pid of [a.pid, vpp.pid]) await a.signal("KILL", pid);
    await expectRestored();
  });

  it("is stood in for by the manager, if it is killed together with the agent", async () => {
    const { a, expectRestored } = await managedNode(await build());
    for (const pid of [a.pid, ...(await a.guardPids()), ...(await a.vppPids())]) await a.signal("KILL", pid);
    await expectRestored(10);
  });

  it.each(["the guard", "a person"])("needs nothing of the agent's files for %s to release the node", async (who) => {
    const { lab, a, expectRestored } = await plainNode();
    // Only the agent's own mount namespace has this Node.js, as only a container would.
    const hidden = `mount -t tmpfs image /run/lab/image; cp ${process.execPath} /run/lab/image/node; exec /run/lab/image/node "$@"`;
    const { command } = a;
    await lab.machine.sh("mkdir /run/lab/image");
    a.command = ["sh", "-ec", hidden, "sh", command[1]];
    const { vpp, warnings } = await a.start();
    a.command = command;
    expect(warnings.join()).not.toContain("guard");
    expect(await lab.machine.sh(`cat ${a.runDir}/rescue/release`)).not.toMatch(new RegExp(`${ROOT}|image|'/usr|'/lib`));
    if (who === "a person") await a.sh(`env -i /bin/sh ${a.runDir}/rescue/release`);
    else for (const pid of [a.pid, vpp.pid]) await a.signal("KILL", pid);
    await expectRestored();
    expect(await lab.machine.sh("cat /proc/self/mounts")).not.toContain(a.runDir);
  });
});

describeWithVpp("the VPP manager", () => {
  const build = labPerTest();

  it("is succeeded after its own crash without a restart of VPP", async () => {
    const { a, manager, expectServed, expectRestored } = await managedNode(await build());
    const vpp = await a.vppPids();
    await a.stop("KILL", manager);
    await a.ready(({ warnings }) => warnings.join().includes("no VPP manager runs"));
    const successor = await a.startManager();
    await expectServed();
    expect(await a.vppPids()).toEqual(vpp);
    expect(await a.stop("TERM", successor)).toBe(0);
    await expectRestored(0);
  });

  it("starts no VPP for a request that it slept through", async () => {
    const { a, manager, expectServed, expectRestored } = await managedNode(await build());
    await a.signal("STOP", manager);
    await a.signal("KILL", (await a.vppPids())[0]);
    await expectRestored(10);
    await a.signal("CONT", manager);
    const { vpp } = await a.ready();
    await expectServed();
    expect(await a.vppPids()).toEqual([vpp.pid]);
  });

  it("gives the NIC back at its stop while the agent is frozen", async () => {
    const { a, manager, expectRestored } = await managedNode(await build());
    await a.signal("STOP");
    expect(await a.stop("TERM", manager)).toBe(0);
    await expectRestored(0);
  });

  it("does not count its replacements as crashes", async () => {
    const { a, expectServed } = await managedNode(await build());
    for (let round = 0; round < 6; round++) {
      await a.startManager();
      await a.stop("TERM", a.managers.at(-2));
      await a.ready();
    }
    await expectServed();
    expect((await a.get("/metrics")).body).toContain("tapwright_dataplane_losses_total 0");
  });

  it("refuses to stand by with a VPP that does not run", async () => {
    const lab = await build();
    await lab.machine.sh(`mkdir -p /run/lab; ln -s "$(command -v vpp)" /run/lab/vpp`);
    const { a, expectServed } = await managedNode(lab, { vpp: { binary: "/run/lab/vpp" } });
    await lab.machine.sh("ln -sf /bin/false /run/lab/vpp");
    expect(await a.cli("vpp")).toMatchObject({ code: 1, stderr: expect.stringContaining("its VPP does not run") });
    await expectServed();
  });

  it("is asked by check for its trial, and is missed by name", async () => {
    const { a } = await build();
    await a.configure({ vpp: { manager: "external" } });
    expect(await a.json("check")).toMatchObject({ ok: false, problems: [expect.stringContaining("no VPP manager")] });
    await a.startManager();
    expect(await a.json("check")).toMatchObject({ ok: true, dataplane: "vpp" });
    await a.configure({ vpp: { manager: "external", binary: "/nowhere/vpp" }, dataplane: "auto" });
    expect(await a.start()).toMatchObject({ dataplane: "ebpf", reason: expect.stringContaining("/nowhere/vpp") });
  });
});
