import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { CLI } from "../rig/node.js";

const PROBES = "127.0.0.1:9474";

const listening = async (node) => (await node.sh("ss -Hltn | awk '{ print $4 }'")).split("\n").filter(Boolean);

describe("a log rotator's signals", () => {
  const build = labPerTest();

  it("open Node's debugger in a program that does not guard against it", async () => {
    const lab = await build();
    const log = "/run/unguarded";
    const pid = await lab.daemon("a", [process.execPath, "-e", "console.log('up'); setTimeout(() => {}, 20000)"], log);
    await lab.until(() => lab.machine.call("read", { path: log }));
    await lab.a.signal("USR1", pid);
    await lab.eventually(async () => expect(await listening(lab.a)).toEqual(["127.0.0.1:9229"]));
  });

  describe.each([
    ["through node", [process.execPath, CLI]],
    ["as a program, as systemd and the container do", [CLI]],
  ])("to an agent that was started %s", (_, command) => {
    async function configured() {
      const { a } = await build();
      a.command = command;
      return a.configure({ dataplane: "ebpf" });
    }

    it("open no port, and do not end it", async () => {
      const a = await configured();
      await a.start();
      for (const signal of ["USR1", "USR2"]) await a.signal(signal);
      await sleep(500);
      expect([await listening(a), (await a.status()).ready]).toEqual([[PROBES], true]);
    });

    it("leave no port open when they come while Node is still starting", async () => {
      const a = await configured();
      // The signal goes as soon as Node has a handler for it, which is before any of our code runs.
      const caught = "until grep -Eq '^SigCgt:.*[2367abef]..$' /proc/$$/status; do :; done";
      a.command = ["sh", "-c", `(${caught}; kill -USR1 $$) & exec "$@"`, "sh", ...command];
      await a.start();
      a.command = command;
      await a.lab.eventually(async () => expect(await listening(a)).toEqual([PROBES]), 2);
    });
  });

  it("do not close a debugger that was asked for", async () => {
    const { a } = await build();
    await a.configure({ dataplane: "ebpf" });
    await a.start({ NODE_OPTIONS: "--inspect=127.0.0.1:9300" });
    expect((await listening(a)).sort()).toEqual(["127.0.0.1:9300", PROBES]);
  });

  it("open no port in a command that runs for long", async () => {
    const lab = await build();
    const log = "/run/echo";
    const pid = await lab.daemon("a", [process.execPath, CLI, "selftest", "--listen"], log);
    await lab.until(() => lab.machine.call("read", { path: log }));
    const before = await listening(lab.a);
    await lab.a.signal("USR1", pid);
    await sleep(500);
    expect([await listening(lab.a), before.length]).toEqual([before, 1]);
  });
});
