import { createHash } from "node:crypto";

/** For the long seeded runs. TAPWRIGHT_CHAOS_SEED gives others, with commas between them. */
export const CHAOS_SEEDS = (process.env.TAPWRIGHT_CHAOS_SEED ?? "2606,2607,2609").split(",").map(Number);

/** A seeded source of choices, by the Lehmer generator of Park and Miller. */
export class Random {
  #state;

  constructor(seed) {
    // Hashing keeps neighbouring seeds from starting alike.
    this.#state = 1 + (createHash("sha256").update(String(seed)).digest().readUInt32BE() % 2147483646);
  }

  /** A whole number from 0 to `count` - 1. */
  below(count) {
    this.#state = (this.#state * 48271) % 2147483647;
    return this.#state % count;
  }

  oneIn(count) {
    return this.below(count) === 0;
  }

  pick(choices) {
    return choices[this.below(choices.length)];
  }

  shuffled(items) {
    const ranked = items.map((item) => ({ item, rank: this.below(1e9) }));
    return ranked.sort((a, b) => a.rank - b.rank).map(({ item }) => item);
  }
}
