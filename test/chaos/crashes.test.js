import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { describeWithVpp } from "../rig/requirements.js";
import { killVpp } from "../suites/crashes.js";

describeWithVpp("crashes", () => {
  const build = labPerTest();

  async function running(changes, nodes = ["a"]) {
    const lab = await build({ nodes });
    const before = await lab.a.state();
    const [a] = await cluster(lab, ["vpp", "kernel"], changes);
    const restored = () => lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    return { lab, a, restored, vpp: (await a.status()).vpp.pid };
  }

  it("loses no packet while the agent is killed and adopts VPP again, and refuses a second agent", async () => {
    const { lab, a, vpp } = await running({}, ["a", "b"]);
    const flows = [
      ["ext", "a", a.addresses[1]],
      [lab.b.pod.name, a.pod.name, a.pod.addresses[0]],
      [a.pod.name, "ext", Lab.EXT[0]],
    ];
    for (const flow of flows) await lab.tcp(...flow, 1000);
    const stops = await Promise.all(flows.map((flow) => lab.stream(...flow)));
    for (let round = 0; round < 5; round++) {
      await a.stop("KILL");
      expect((await a.start()).vpp.pid).toBe(vpp);
    }
    expect(await a.cli("run")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`tapwright run (pid ${a.pid})`),
    });
    for (const stop of stops) expect(await stop()).toMatchObject({ lost: 0 });
  });

  it("restores the first state each time that agent and VPP are both killed, without its own routes", async () => {
    const { lab, a, restored } = await running();
    await a.cli("release");
    await a.sh("ip route add 10.96.0.0/12 via 169.254.0.1 dev eth0 onlink proto 119");
    for (let round = 0; round < 20; round++) {
      const { pid } = (await a.start()).vpp;
      await lab.until(() => lab.delivers("ext", a.pod.name, a.pod.addresses[0]));
      await a.stop("KILL");
      await a.signal("KILL", pid);
      if (round % 4 === 0) continue;
      expect((await a.cli("release")).code).toBe(0);
      await restored();
    }
    expect(await lab.machine.sh(`ls /dev/shm; grep ${a.runDir} /proc/mounts || true`)).toBe("");
  });

  it("replaces a VPP that someone's command keeps from forwarding, and one that is suspended", async () => {
    const { lab, a, vpp } = await running();
    // This holds the main thread, working, for minutes.
    await lab.machine.sh(
      `for n in $(seq 400); do echo "ip route add count 20000 11.0.0.0/32 via drop"; echo "ip route del count 20000 11.0.0.0/32 via drop"; done >/run/lab/busy`,
    );
    await lab.machine.run(["timeout", "20", "vppctl", "-s", `${a.runDir}/vpp/cli.sock`, "exec /run/lab/busy"]);
    await a.ready((status) => status.vpp.pid !== vpp);
    expect(await a.log()).toContain("and uses CPU");
    await (await killVpp(a, "STOP"))(40);
    expect(await a.log()).toContain("and uses no CPU");
    await lab.tcp("ext", a.pod.name, a.pod.addresses[0]);
  });

  it.each(["vpp", "auto"])("gives the NIC back when VPP keeps dying in %s", async (dataplane) => {
    const { lab, a, restored } = await running({ dataplane });
    for (let round = 0; round < 4; round++) await (await killVpp(a))();
    const next = await killVpp(a);
    if (dataplane === "auto") {
      expect(await next()).toMatchObject({ dataplane: "ebpf", reason: expect.stringContaining("lost 5 times") });
      await lab.tcp("ext", a.pod.name, a.pod.addresses[1]);
      await a.stop();
      expect(await a.start()).toMatchObject({ dataplane: "ebpf" });
      await a.cli("release");
    } else expect(await a.exit()).toBe(1);
    await restored();
  });

  it("changes dataplane either way when the config asks, with its pods", async () => {
    const { lab, a, restored } = await running();
    const connection = await lab.connect("ext", a.pod.name, a.pod.addresses[0]);
    for (const dataplane of ["ebpf", "vpp"]) {
      await a.stop("KILL");
      await a.configure({ ...a.config, dataplane });
      expect(await a.start()).toMatchObject({ dataplane });
      await connection.exchange();
    }
    await a.stop();
    await restored();
  });

  it("rolls back when the gateway stops answering, and leaves the reason on disk", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const before = await a.state();
    await a.configure({ logDir: "/run/lab/kept", vpp: { gatewaySeconds: 1 } });
    // The wire goes dead as the NIC leaves the host.
    const cut = "ip monitor link | { grep -q Deleted; ip -n wire link set to-a nomaster; }";
    await lab.daemon("a", ["sh", "-c", cut], "/dev/null");
    await a.spawn();
    expect(await a.exit(15)).toBe(1);
    expect(await machine.sh("cat /run/lab/kept/tapwright.log")).toMatch(
      /gateway .*192\.168\.0\.254.* answered before the takeover, but not/,
    );
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    await lab.sh("wire", "ip link set to-a master lan");
    await lab.until(() => lab.delivers("a", "ext", Lab.EXT[0]));
  });

  it("gets the NIC back by the manual's script when the record is lost", async () => {
    const { lab, a } = await running();
    await a.stop("KILL");
    const script = /swap the two[^]*?```sh\n([^]*?)```/.exec(readFileSync(`${ROOT}docs/failures.md`, "utf8"))[1];
    const here = script
      .replaceAll("/run/tapwright", a.runDir)
      .replace("tapwright release", `${a.command.join(" ")} release -c ${a.file}`);
    await lab.machine.call("write", { path: "/run/lab/by-hand", text: here });
    expect(await lab.machine.run([...a.enter, "sh", "/run/lab/by-hand"])).toMatchObject({ code: 0 });
    for (const address of Lab.EXT) await lab.until(() => lab.tcp("a", "ext", address));
    expect(await a.vppPids()).toEqual([]);
    expect(await a.sh("ip route; ip -6 route")).not.toContain("proto 119");
  });

  it("leaves a forwarding node alone when the next agent's config is wrong", async () => {
    const { lab, a, vpp } = await running();
    await a.stop("KILL");
    await a.configure({ uplinks: [{ name: "eth7" }] });
    expect((await a.cli("run")).code).toBe(1);
    expect(await a.vppPids()).toEqual([vpp]);
    await lab.tcp("ext", "a", a.addresses[0]);
  });

  it("takes nothing on a full disk, and gives back on one", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const before = await a.state();
    await a.configure();
    const fill = `cat /dev/zero >${a.runDir}/filler || true`;
    await machine.sh(`mkdir ${a.runDir}; mount -t tmpfs -o size=1m small ${a.runDir}; ${fill}`);
    expect(await a.cli("run")).toMatchObject({ code: 1, stderr: expect.stringContaining("ENOSPC") });
    expect(await a.state()).toBe(before);
    await machine.sh(`rm ${a.runDir}/filler`);
    await a.start();
    await machine.sh(`${fill}; ip netns add pod`);
    expect((await a.cni("ADD", "pod")).output.msg).toContain("ENOSPC");
    expect(await a.stop()).toBe(0);
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
    await machine.sh(`umount ${a.runDir}`);
  });

  it("is whole again after SIGTERM at any moment of its start", async () => {
    const lab = await build();
    const { a } = lab;
    const before = await a.state();
    await a.configure();
    for (let delay = 250; delay < 1300; delay += 150) {
      await a.spawn();
      await sleep(delay);
      // Before Node has loaded the agent, the signal ends it the default way.
      expect([0, -15]).toContain(await a.stop());
      await lab.eventually(async () => expect([await a.state(), await a.vppPids()]).toEqual([before, []]), 3);
    }
  });
});
