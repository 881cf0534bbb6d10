/** Measures a path with iperf3, whose server runs on the peer. */
import { spawnSync } from "node:child_process";

/** The payload of the shortest Ethernet frame. */
const SMALL = ["--udp", "--bitrate=0", "--length=18"];
const megabits = ({ sum_received }) => sum_received.bits_per_second / 1e6;
const packets = ({ sum_received }) => sum_received.bytes / 18 / sum_received.seconds;

/** Each figure is of what arrived, and not of what was sent. */
const MEASURES = {
  "TCP out, Mbit/s": [[], megabits],
  "TCP in, Mbit/s": [["--reverse"], megabits],
  "Small packets out, a second": [SMALL, packets],
  "Small packets in, a second": [[...SMALL, "--reverse"], packets],
};

/** Gives each figure by its name. `enter` is what runs a program in another network namespace. */
export function measureSpeed(peer, seconds, enter = []) {
  const measure = ([flags, figureOf]) => {
    const [program, ...args] = [...enter, "iperf3", "--json", "--connect-timeout=5000", "-c", peer, "-t", seconds];
    const { error, stdout } = spawnSync(program, [...args, ...flags], {
      encoding: "utf8",
      timeout: (Number(seconds) + 60) * 1000,
    });
    const result = error ? { error: error.message } : JSON.parse(stdout);
    if (result.error) throw new Error(`iperf3: ${result.error}`);
    return Math.round(figureOf(result.end));
  };
  return Object.fromEntries(Object.entries(MEASURES).map(([name, how]) => [name, measure(how)]));
}
