/** Nothing that is slow or stuck holds up the watch on VPP, or a probe's answer. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { describeWithVpp } from "../rig/requirements.js";
import { killVpp } from "../suites/crashes.js";

const build = labPerTest();
const python = (script) => ["/usr/bin/python3", "-c", script];

describeWithVpp("a VPP that is lost", () => {
  const served = (lab, seconds) => lab.until(() => lab.tcp("ext", "a", lab.a.addresses[0], 10_000), seconds);

  it("is replaced while one hook hangs, and without waiting for another", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const hangsWhile = (flag) => `while [ -e /run/lab/${flag} ]; do touch /run/lab/entered; sleep 0.1; done`;
    await a.configure({ hooks: { vppRunning: hangsWhile("first"), beforeVppRun: hangsWhile("second") } });
    await machine.sh("touch /run/lab/first");
    await a.spawn();
    await lab.until(() => machine.sh("ls /run/lab/entered"));
    const { vpp, ready, state } = await a.status();
    expect([ready, state]).toEqual([false, "running"]);
    await machine.sh("touch /run/lab/second");
    await a.signal("KILL", vpp.pid);
    await lab.until(async () => ((await a.status()).vpp?.pid ?? vpp.pid) !== vpp.pid);
    await served(lab);
    await machine.sh("rm /run/lab/first /run/lab/second");
    await a.ready();
  });

  it("is replaced while nobody reads the log, and the agent can still stop", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const before = await a.state();
    // A child that inherits the pipe, as a hook does, makes it blocking for the agent too.
    await a.configure({ hooks: { beforeIfRead: "true" } });
    await machine.sh("mkfifo /run/lab/pipe");
    const { enter } = a;
    a.enter = ["sh", "-c", 'exec 2<>/run/lab/pipe; exec "$@"', "sh", ...enter];
    await a.start();
    a.enter = enter;
    const fill = await machine.run(
      python(
        "import os\npipe = os.open('/run/lab/pipe', os.O_WRONLY | os.O_NONBLOCK)\nwhile True: os.write(pipe, b'.')",
      ),
    );
    expect(fill.stderr).toContain("BlockingIOError");
    await (await killVpp(a))();
    await served(lab);
    expect(await a.get("/readiness")).toMatchObject({ status: 200 });
    expect(await a.stop()).toBe(0);
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });

  it("is replaced by a new agent that finds it silent", async () => {
    const lab = await build();
    const { a } = lab;
    const { vpp } = await a.start();
    await a.stop("KILL");
    await a.signal("STOP", vpp.pid);
    await a.spawn();
    await a.ready((status) => status.vpp.pid !== vpp.pid, 20);
    await served(lab);
  });
});

describe("the probes", () => {
  it("answer beside 500 clients that send nothing", async () => {
    const lab = await build();
    const [a] = await cluster(lab, ["ebpf"]);
    const idle =
      "import socket, time\nheld = [socket.create_connection(('127.0.0.1', 9474)) for _ in range(500)]\nprint('held', flush=True)\ntime.sleep(60)";
    await lab.daemon("a", python(idle), "/run/lab/idle");
    await lab.until(() => lab.machine.sh("grep held /run/lab/idle"));
    for (const path of ["/liveness", "/readiness", "/metrics"])
      expect(await a.get(path)).toMatchObject({ status: 200 });
  });

  it("keep answering while 5,000 services are reloaded", async () => {
    const lab = await build();
    const [a] = await cluster(lab, ["ebpf"]);
    const services = Array.from({ length: 5000 }, (_, n) => ({
      name: `s${n}`,
      clusterIPs: [`10.96.${n >> 8}.${n & 255}`],
      ports: [{ port: 80, backends: [`10.244.9.2:${n + 1}`] }],
    }));
    // This counts answers and not time. An agent that does the work in one go gives a handful.
    let verdict;
    const reloading = a.reload({ services }).then((line) => {
      verdict = line;
    });
    let answers = 0;
    for (; !verdict; answers++) await a.status();
    await reloading;
    expect([verdict, answers > 50, (await a.status()).services.length]).toEqual([
      expect.stringContaining("reloaded"),
      true,
      5000,
    ]);
    expect((await a.get("/metrics")).body).toContain('bpf_map_entries{map="frontends"} 5000');
  });
});
