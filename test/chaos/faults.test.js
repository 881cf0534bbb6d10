import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { describeWithVpp } from "../rig/requirements.js";

const fault = (spec) => ({ NODE_OPTIONS: `--import ${ROOT}test/rig/fault.js`, FAULT: spec });
/** Every step gets one of the recoveries, in turn. With TAPWRIGHT_THOROUGH=1, every step gets each. */
const chosen = (ways, step) => (process.env.TAPWRIGHT_THOROUGH === "1" ? ways : [ways[step % ways.length]]);

function faultSuite(dataplane, fewest) {
  const build = labPerTest();
  const hit = async (node, spec) => (await node.log()).includes(`FAULT ${spec} after`);

  it("recovers from a kill or an error after each step of its start", { timeout: 1_800_000 }, async () => {
    const lab = await build();
    const { a } = lab;
    await a.sh(
      "ip route add 172.16.0.0/24 via 192.168.0.254 mtu 1300; ip neigh add 192.168.0.9 lladdr 02:00:00:00:00:09 dev eth0",
    );
    const before = await a.state();
    await a.configure({ dataplane });
    for (let step = 1; ; step++) {
      for (const way of chosen(["kill and release", "kill and run", "fail"], step)) {
        const spec = `${way.slice(0, 4)}:${step}`;
        await lab.machine.sh(`: >${a.logFile}`);
        await a.spawn(fault(spec));
        await lab.until(async () => (await a.exit(0.02)) !== null || (await a.status()).ready);
        if (!(await hit(a, spec))) return expect(step).toBeGreaterThan(fewest);
        if (way === "fail") {
          // The first error is the one reported, and the agent has rolled back by itself, unless it could do without that step.
          if ((await a.exit(0.2)) !== null)
            await lab.eventually(async () => expect([await a.exit(), await a.state()], spec).toEqual([1, before]), 3);
          expect(await a.log()).toContain(`injected fault ${step}`);
        }
        if (way === "kill and run") {
          await a.exit();
          await a.start();
          for (const address of Lab.EXT) await lab.until(() => lab.delivers("a", "ext", address));
          expect(await a.json("plan"), spec).toMatchObject({ steps: [] });
          await a.stop("KILL");
        }
        expect(await a.cli("release"), spec).toMatchObject({ code: 0 });
        await lab.eventually(async () => expect(await a.state(), spec).toBe(before), 3);
        expect(await a.vppPids()).toEqual([]);
      }
    }
  });

  it("recovers from a kill or an error after each step of adding a pod", { timeout: 900_000 }, async () => {
    const lab = await build();
    const { a, machine } = lab;
    const before = await a.state();
    await a.configure({ dataplane });
    await a.start();
    const bystander = await a.addPod("bystander");
    await machine.sh("ip netns add pod");
    for (let step = 1, hits = 2; hits > 0; step++) {
      hits = 0;
      for (const mode of ["kill", "fail"]) {
        await a.stop("KILL");
        await machine.sh("rm -f /run/lab/armed");
        await a.start(fault(`${mode}:${step}:/run/lab/armed`));
        await machine.sh("touch /run/lab/armed");
        const first = await a.cni("ADD", "pod");
        await machine.sh("rm /run/lab/armed");
        if (await hit(a, `${mode}:${step}`)) {
          hits++;
          expect(first.code).toBe(1);
          if (mode === "kill") await a.exit().then(() => a.start());
          else
            expect([(await a.status()).pods.length, (await lab.ip("pod", "link")).length], `step ${step}`).toEqual([
              1, 1,
            ]);
        } else expect(step).toBeGreaterThan(8);
        const { output } = await a.cni("ADD", "pod");
        await lab.tcp(bystander.name, "pod", output.ips[1].address.split("/")[0], 1000);
        expect((await a.cni("DEL", "pod")).code).toBe(0);
      }
    }
    expect(await a.json("plan")).toMatchObject({ steps: [] });
    await a.cli("release");
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });
}

describe("an eBPF agent", () => faultSuite("ebpf", 20));
describeWithVpp("a VPP agent", () => faultSuite("vpp", 40));
