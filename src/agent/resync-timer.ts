import { returnMemory } from "./memory.ts";

/** A full pass runs this often. What it costs beyond `CHEAP_MS` of CPU gets 1 part in `IDLE_SHARE` of a core. */
const SWEEP_MS = 3000;
const CHEAP_MS = 100;
const IDLE_SHARE = 170;
/** A first pass, or one that repairs, is dear even on a small node. This pays for those, and cheap passes refill it. */
const RESERVE_MS = 1000;
const MAX_SWEEP_MS = 600_000;
/** A pass would hold up a routing daemon that is loading its table, so it waits while routes change this much. */
const BURST = 1000;
/** After a pass, memory is given back if the process has grown by this much. */
const SLACK_BYTES = 24 * 2 ** 20;

/** When the periodic full pass is due. */
export class Sweeps {
  readonly #due: () => void;
  #timer: NodeJS.Timeout | undefined;
  #routeChanges = 0;
  #reserveMs = RESERVE_MS;
  #settledBytes = process.memoryUsage.rss();
  #stopped = false;

  constructor(due: () => void) {
    this.#due = due;
  }

  noteRouteChanges(count: number): void {
    this.#routeChanges += count;
  }

  /** Runs a pass, and sets the time of the next by its cost. */
  async pace(pass: () => Promise<void>): Promise<void> {
    const before = process.cpuUsage();
    try {
      await pass();
    } finally {
      if (process.memoryUsage.rss() > this.#settledBytes + SLACK_BYTES) {
        await returnMemory();
        this.#settledBytes = process.memoryUsage.rss();
      }
      const { user, system } = process.cpuUsage(before);
      const balance = this.#reserveMs + CHEAP_MS - (user + system) / 1000;
      this.#reserveMs = Math.max(0, Math.min(RESERVE_MS, balance));
      this.schedule(Math.min(MAX_SWEEP_MS, SWEEP_MS + Math.max(0, -balance) * IDLE_SHARE));
    }
  }

  schedule(delay = SWEEP_MS, waited = 0): void {
    clearTimeout(this.#timer);
    if (this.#stopped) return;
    this.#routeChanges = 0;
    const busy = (): boolean => this.#routeChanges > BURST && waited < MAX_SWEEP_MS;
    this.#timer = setTimeout(() => (busy() ? this.schedule(SWEEP_MS, waited + delay) : this.#due()), delay);
  }

  stop(): void {
    this.#stopped = true;
    clearTimeout(this.#timer);
  }
}
