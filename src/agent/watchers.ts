/**
 * Shares the dataplane's one recorder among any number of commands. They ask again and again for what is new, and the
 * recorder is closed once none does, so a command that is killed leaves nothing running.
 */

import { setTimeout as sleep } from "node:timers/promises";
import type { WatchAnswer, WatchRequest } from "../control/requests.ts";
import type { Dataplane } from "../dataplane/contract/lifecycle.ts";
import type { DescribedDrop, Drop, Recorder, Recording } from "../model/flow.ts";

const ROUND_MS = 50;
const LEASE_MS = 1000;
/** A command that lags by more rounds than these has missed some. */
const ROUNDS_KEPT = 10;

interface Watch {
  readonly port: string | undefined;
  readonly rounds: (Recording<object> & { readonly number: number })[];
  askedAt: number;
  state: "opening" | "recording" | "ending";
}

const paused = (why: string): WatchAnswer<never> => ({ items: [], overflowed: false, paused: why });

export class Watchers {
  readonly #describe: (drop: Drop) => DescribedDrop;
  readonly #dataplane: () => Dataplane | undefined;
  #watch: Watch | undefined;
  #failure: string | undefined;
  #round = 0;

  constructor(describe: (drop: Drop) => DescribedDrop, dataplane: () => Dataplane | undefined) {
    this.#describe = describe;
    this.#dataplane = dataplane;
  }

  answer({ port, after }: WatchRequest): WatchAnswer<object> {
    const dataplane = this.#dataplane();
    if (!dataplane) return paused("no dataplane is running");
    if (!this.#watch) void this.#record(dataplane, port);
    const watch = this.#watch as Watch;
    if (watch.port !== port) {
      // A capture is short and wanted now, so it goes before the drops.
      if (watch.port === undefined) watch.state = "ending";
      return paused(watch.port ? `VPP has one packet recorder, which is capturing ${watch.port}` : "");
    }
    watch.askedAt = performance.now();
    if (watch.state !== "recording") return paused(this.#failure ?? "");
    const rounds = watch.rounds.filter(({ number }) => number > (after ?? this.#round));
    const hasLagged = after !== undefined && (rounds[0]?.number ?? 0) > after + 1;
    return {
      items: rounds.flatMap(({ items }) => items),
      overflowed: hasLagged || rounds.some(({ overflowed }) => overflowed),
      cursor: this.#round,
    };
  }

  async #record(dataplane: Dataplane, port: string | undefined): Promise<void> {
    const watch: Watch = { port, rounds: [], askedAt: performance.now(), state: "opening" };
    const isWanted = (): boolean =>
      watch.state !== "ending" && performance.now() - watch.askedAt < LEASE_MS && this.#dataplane() === dataplane;
    this.#watch = watch;
    try {
      const recorder = await this.#open(dataplane, port);
      if (watch.state === "opening") watch.state = "recording";
      this.#failure = undefined;
      try {
        while (isWanted()) {
          await sleep(ROUND_MS, undefined, { ref: false });
          const recording = await recorder.take();
          watch.rounds.push({ ...recording, number: ++this.#round });
          watch.rounds.splice(0, watch.rounds.length - ROUNDS_KEPT);
        }
      } finally {
        await recorder.close();
      }
    } catch (error) {
      this.#failure = (error as Error).message;
    } finally {
      this.#watch = undefined;
    }
  }

  /** The items of this recorder are ready to be sent as JSON. */
  async #open(dataplane: Dataplane, port: string | undefined): Promise<Recorder<object>> {
    if (port !== undefined)
      return converting(await dataplane.diagnosis.recordPort(port), (packets) =>
        packets.map((packet) => ({ ...packet, bytes: packet.bytes.toString("base64") })),
      );
    return converting(await dataplane.diagnosis.recordDrops(), (drops) => drops.map(this.#describe));
  }
}

function converting<Item>(recorder: Recorder<Item>, convert: (items: readonly Item[]) => object[]): Recorder<object> {
  return {
    async take() {
      const { items, overflowed } = await recorder.take();
      return { items: convert(items), overflowed };
    },
    close: () => recorder.close(),
  };
}
