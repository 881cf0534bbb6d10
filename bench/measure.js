/** What every benchmark does alike: a lab of its own, turns, and rows. */
import { Lab } from "../test/rig/lab.js";
import { Machine, ROOT } from "../test/rig/machine.js";

export const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

/** The interval that holds the true median with 95% confidence, by the sign test. Up to eight numbers give their whole range. */
export function intervalOfMedian(numbers) {
  const sorted = numbers.toSorted((a, b) => a - b);
  const outside = Math.max(0, Math.floor((numbers.length + 1) / 2 - 0.98 * Math.sqrt(numbers.length)) - 1);
  return { low: sorted[outside], high: sorted.at(-1 - outside) };
}

export async function inLab(options, work) {
  const machine = Machine.namespaces(options);
  try {
    return await work(await Lab.build(machine, options));
  } finally {
    await machine.stop();
  }
}

export const pairsOf = ({ nodes }) =>
  nodes.flatMap((node, position) => (position % 2 ? [] : [[node, nodes[position + 1]]]));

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

/** Gives what measures one round trip, in microseconds, between two pods. With `via`, the client asks that service. */
export async function roundTrips(lab, client, server, via) {
  const { handle, there } = await lab.converse(
    client.name,
    server.name,
    server.addresses[0],
    via?.backendPort,
    via && { via: [via.address, via.port], translated: true },
  );
  await lab.until(() => there());
  return () => lab.machine.call("round_trip", { handle, seconds: 0.1 });
}

/** Sends a PATCH to the API server. Gives the milliseconds until a new UDP flow from `pod` is answered by `backend`. */
export async function untilAnswered({ machine }, api, [path, body], { pod, address, port, backend }) {
  const argv = ["/usr/bin/python3", `${ROOT}bench/switch.py`, pod, address, String(port), backend];
  const { code, stdout, stderr } = await machine.run(argv, {
    name: "ext",
    stdin: JSON.stringify([...api.access, "PATCH", path, body]),
  });
  if (code !== 0) throw new Error(stderr);
  return Number(stdout);
}

/** In milliseconds, of all the agent's threads. */
export async function cpuOf({ machine, pid }) {
  const lines = (await machine.sh(`cat /proc/${pid}/task/*/schedstat`)).trim().split("\n");
  return lines.reduce((sum, line) => sum + Number(line.split(" ")[0]), 0) / 1e6;
}

export async function timed(action) {
  const start = performance.now();
  await action();
  return (performance.now() - start) / 1000;
}

/** Gives the seconds until a new agent is ready. The log is asked, since an answer to `status` would take the CPU from it. */
export async function timeStart(node, { environment, seconds = 600, pauseMs = 100 } = {}) {
  const { length } = await node.log();
  const isReady = async () => (await node.log()).includes("ready on", length);
  return timed(() => node.spawn(environment).then(() => node.machine.until(isReady, seconds, pauseMs)));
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

/** `port` is where the client goes. The server is always on 5201. */
async function iperf(flags, lab, source, sink, address, port = 5201) {
  const report = await lab.machine.sh(`
    ip netns exec ${sink} timeout 30 iperf3 -s -1 >/dev/null &
    until ip netns exec ${sink} ss -Hltn | grep -q 5201; do sleep 0.005; done
    ip netns exec ${source} timeout 20 iperf3 -J ${flags} -p ${port} -c ${address}; wait`);
  return JSON.parse(report).end;
}

/** Of one TCP stream, in Gbit/s. */
export const throughput = async (...ends) => (await iperf("-n 400M", ...ends)).sum_received.bits_per_second / 1e9;

/** Of 64-byte datagrams that arrive, in thousands a second. */
export async function packetRate(...ends) {
  const { sum_sent: sent, sum_received: received } = await iperf("-u -b 0 -l 64 -k 20000", ...ends);
  // The receiver's time includes its wait for the end of the test.
  return received.bytes / 64 / sent.seconds / 1000;
}

/** The agent's resident memory, in MB. */
export const memoryOf = async ({ machine, pid }) =>
  Number(/VmRSS:\s+(\d+)/.exec(await machine.sh(`cat /proc/${pid}/status`))[1]) / 1024;
