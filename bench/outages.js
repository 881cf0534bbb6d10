import { setTimeout as sleep } from "node:timers/promises";
import { Lab } from "../test/rig/lab.js";
import { Machine } from "../test/rig/machine.js";

const ROUNDS = 7;

/** The longest silence, in either direction, between the host and a machine behind its gateway. */
async function outage(lab, action) {
  const stops = [await lab.stream("ext", "a", lab.a.addresses[0]), await lab.stream("a", "ext", Lab.EXT[0])];
  await sleep(200);
  const result = await action();
  await lab.until(() => lab.delivers("ext", "a", lab.a.addresses[0]));
  await sleep(300);
  const gaps = await Promise.all(stops.map(async (stop) => (await stop()).longestGap));
  return { seconds: Math.max(...gaps), result };
}

export async function outages() {
  const machine = Machine.namespaces();
  try {
    const lab = await Lab.build(machine);
    const { a } = lab;
    await a.configure({ maxPods: 110 });
    const [takeover, crash, release] = [[], [], []];
    let vpp;
    for (let round = 0; round < ROUNDS; round++) {
      const started = await outage(lab, () => a.start());
      ({ vpp } = started.result);
      takeover.push(started.seconds);
      const { pid } = vpp;
      crash.push(
        (await outage(lab, () => a.signal("KILL", pid).then(() => a.ready((status) => status.vpp.pid !== pid))))
          .seconds,
      );
      release.push((await outage(lab, () => a.stop())).seconds);
    }
    const common = { unit: " s", note: `af_packet, ${vpp.ports} ports, VPP ${vpp.version}` };
    return [
      { work: "Outage at takeover", samples: takeover, atMost: 0.3, ...common },
      { work: "Outage at release", samples: release, atMost: 0.3, ...common },
      { work: "Outage after a VPP crash", samples: crash, atMost: 2, ...common },
    ];
  } finally {
    await machine.stop();
  }
}
