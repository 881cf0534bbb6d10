/** What every benchmark does alike: a lab of its own, turns, and rows. */
import { Lab } from "../test/rig/lab.js";
import { Machine } from "../test/rig/machine.js";

export const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

/** A row that does not turn masquerade on again is measured without it, as docs/performance.md says. */
const WITHOUT_MASQUERADE = { masquerade: { enabled: false } };

export async function inLab(options, work) {
  const machine = Machine.namespaces(options);
  try {
    return await work(await Lab.build(machine, { settings: WITHOUT_MASQUERADE, ...options }));
  } finally {
    await machine.stop();
  }
}

/** Gives each contender's samples. They take turns, and a first round that warms them up is not counted. */
export async function inTurns(rounds, ...contenders) {
  const samples = contenders.map(() => []);
  for (let round = -1; round < rounds; round++) {
    for (const [position, contender] of contenders.entries()) {
      const sample = await contender();
      if (round >= 0) samples[position].push(sample);
    }
  }
  return samples;
}

export async function timed(action) {
  const start = performance.now();
  await action();
  return (performance.now() - start) / 1000;
}

const brief = (samples) => Number(median(samples).toPrecision(3));

/** `target` has `atMost` or `atLeast`. */
export const ratio = (work, [ours, theirs], unit, target) => ({
  work,
  unit: "x",
  samples: ours.map((sample, round) => sample / theirs[round]),
  note: `${brief(ours)} and ${brief(theirs)} ${unit}`,
  ...target,
});

async function iperf(lab, source, sink, address, flags) {
  const report = await lab.machine.sh(`
    ip netns exec ${sink} timeout 30 iperf3 -s -1 >/dev/null &
    until ip netns exec ${sink} ss -Hltn | grep -q 5201; do sleep 0.02; done
    ip netns exec ${source} timeout 20 iperf3 -J -t 1 ${flags} -c ${address}; wait`);
  return JSON.parse(report).end.sum_received;
}

/** Of one TCP stream, in Gbit/s. */
export const throughput = async (...ends) => (await iperf(...ends, "")).bits_per_second / 1e9;

/** Of 64-byte datagrams that arrive, in thousands a second. */
export const packetRate = async (...ends) => (await iperf(...ends, "-u -b 0 -l 64")).bits_per_second / 8 / 64 / 1000;
