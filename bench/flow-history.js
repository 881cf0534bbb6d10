/**
 * What the history of flows costs. It cannot be turned off, so the peer is the same node with its agent frozen: the
 * dataplane then still writes its log, and nobody reads it.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { LAYOUTS, LOG_ENTRIES } from "../dist/src/flow/generated/layouts.js";
import { cluster } from "../test/rig/kernel-node.js";
import { inLab, inTurns, memoryOf, ratio } from "./measure.js";

const ROUNDS = 61;

export const flowHistory = (dataplane) =>
  inLab({ periodicPass: false }, async (lab) => {
    const [a] = await cluster(lab, [dataplane]);
    const { name: sink, addresses } = await a.addPod("server");
    const ends = { source: a.pod.name, sink, address: addresses[0], port: 7002, backend_port: 7002 };
    const rate = () => lab.machine.call("connection_rate", { ...ends, seconds: 0.5 });
    const unread = async () => {
      await a.signal("STOP");
      const result = await rate();
      await a.signal("CONT");
      await sleep(600);
      return result;
    };
    const before = await memoryOf(a);
    const samples = await inTurns(ROUNDS, rate, unread);
    const ring = (LAYOUTS.log_entry.size * LOG_ENTRIES) / 2 ** 20;
    return [
      ratio(`${dataplane}: new connections while flows are named / while not`, samples, "/s", { atLeast: 0.95 }),
      {
        work: `${dataplane}: the log, and the agent's growth meanwhile`,
        unit: " MB",
        samples: [ring + (await memoryOf(a)) - before],
        atMost: 20,
      },
    ];
  });
