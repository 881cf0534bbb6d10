import { describe, expect, it } from "vitest";
import { DRIFT } from "../rig/drift.js";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { CHAOS_SEEDS, Random } from "../rig/random.js";
import { describeWithVpp } from "../rig/requirements.js";

const EVENTS = Number(process.env.TAPWRIGHT_CHAOS_EVENTS ?? 40);

function chaosSuite(dataplane) {
  const build = labPerTest();

  const timeout = 120_000 + EVENTS * 5000;

  it.each(CHAOS_SEEDS)(`is back at its baseline after ${EVENTS} events of seed %i`, { timeout }, async (seed) => {
    const source = new Random(seed);
    const random = (count) => source.below(count);
    const lab = await build({ nodes: ["a", "b"] });
    const { machine } = lab;
    const original = await lab.a.state();
    const [a, b] = await cluster(lab, [dataplane, "kernel"]);
    const { config } = a;
    const connection = await lab.connect(b.pod.name, a.pod.name, a.pod.addresses[0]);

    async function footprint() {
      const { pid, vpp } = await a.ready();
      const number = async (script) => Number(await machine.sh(script));
      const common = {
        descriptors: await number(`ls /proc/${pid}/fd | wc -l`),
        megabytes: await number(`awk '/VmRSS/ { print $2 / 1024 }' /proc/${pid}/status`),
        links: (await a.ip("link")).map(({ ifname }) => ifname).sort(),
      };
      if (!vpp) return { ...common, pins: await number(`ls ${a.runDir}/bpf | wc -l`) };
      const [, used] = /default-numa-0(?: +\d+){7} +(\d+)/.exec(await a.vppctl("show buffers"));
      return {
        ...common,
        buffers: Number(used),
        interfaces: (await a.vppctl("show interface address")).match(/^\S+/gm).sort(),
        tables: (await a.vppctl("show classify tables")).match(/^ +\d+ +\d+ +-?\d+ +-?\d+/gm).length,
        vppDescriptors: await number(`ls /proc/${vpp.pid}/fd | wc -l`),
      };
    }

    const baseline = await footprint();
    const pods = [];
    let vppKills = 0;
    const restart = async (signal) => {
      await a.stop(signal);
      vppKills = 0;
      await a.start();
    };
    const reload = async (changes) => expect(await a.reload(changes)).toMatch(/^reloaded the config/);
    const events = [
      () => restart("KILL"),
      () => restart("TERM"),
      async () => {
        const { vpp } = await a.ready();
        if (!vpp) return;
        await a.signal("KILL", vpp.pid);
        // Five in a minute would rightly end the agent, so it is killed along with some.
        if (++vppKills === 3) await restart("KILL");
        await a.ready((status) => status.vpp.pid !== vpp.pid);
      },
      () => {
        const extra = {
          name: "x",
          addresses: [`192.168.0.${10 + random(5)}`],
          podCidrs: [`10.244.${10 + random(5)}.0/24`],
        };
        const policy = random(2) ? [] : [{ action: "deny", ports: [9000 + random(9)] }];
        return reload({ nodes: [...config.nodes, ...(random(2) ? [extra] : [])], policy });
      },
      () => lab.sh("wire", "ip link set to-a down; sleep 0.05; ip link set to-a up"),
      async (n) =>
        pods.length < 6 &&
        pods.push(await lab.until(async () => (await a.ready()) && a.addPod(`pod${n}-${random(1e6)}`))),
      async () => pods.length > 0 && a.removePod(pods.splice(random(pods.length), 1)[0]),
      // Some find nothing to break, since an earlier event has broken it already.
      () => DRIFT[dataplane][random(DRIFT[dataplane].length)][1](a).catch(() => {}),
    ];
    // The agent's kills come early, so that what the rest leak stays in one process.
    for (let n = 0; n < EVENTS; n++)
      await events[n < EVENTS / 2 ? random(events.length) : 3 + random(events.length - 3)](n);

    for (const pod of pods) await lab.until(() => lab.delivers(b.pod.name, pod.name, pod.addresses[1]));
    for (const pod of pods) await a.removePod(pod);
    await reload({ ...config, policy: [] });
    await lab.eventually(async () => expect(await a.cli("verify")).toMatchObject({ code: 0 }));
    expect(await a.cli("plan")).toMatchObject({ code: 0, stdout: "" });
    await connection.exchange();
    await lab.eventually(async () => {
      const { megabytes, buffers = 0, ...counts } = await footprint();
      const { megabytes: megabytesBefore, buffers: buffersBefore = 0, ...countsBefore } = baseline;
      expect(counts).toEqual(countsBefore);
      // The heap grows to its working size, and af_packet keeps up to two vectors of buffers at hand.
      expect(megabytes).toBeLessThan(megabytesBefore + 60);
      expect(buffers).toBeLessThanOrEqual(buffersBefore + 512);
    });
    await a.cli("release");
    await lab.eventually(async () => expect(await a.state()).toBe(original), 3);
  });
}

describe("chaos on an eBPF node", () => chaosSuite("ebpf"));
describeWithVpp("chaos on a VPP node", () => chaosSuite("vpp"));
