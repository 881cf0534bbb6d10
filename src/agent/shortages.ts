/** Names it as a problem when new flows have lately been turned away for lack of room. */
import type { Dataplane } from "../dataplane/contract.ts";

const READ_EVERY_MS = 10_000;
/** A shortage stays a problem for this long after it was last seen. */
const LASTS_MS = 60_000;

/** By the drop reason that shows each. */
const SHORTAGES = {
  no_source_port: "new flows have been dropped in the last minute, since no source port was free to translate them to.",
  translation_table_full:
    "the table of translated flows has been full in the last minute, so new flows were dropped. Raise maxFlows.",
};

export class Shortages {
  readonly #seenAt = new Map<string, number>();
  #timer: NodeJS.Timeout | undefined;

  get problems(): string[] {
    return [...this.#seenAt].flatMap(([problem, time]) => (performance.now() - time < LASTS_MS ? problem : []));
  }

  /** Reads this dataplane's counters from now on or, given none, stops. */
  watch(dataplane: Dataplane | undefined): void {
    clearInterval(this.#timer);
    if (!dataplane) return;
    let before: Readonly<Record<string, number>> | undefined;
    const read = async (): Promise<void> => {
      const now = (await dataplane.drops?.()) ?? dataplane.status().drops;
      for (const [reason, problem] of Object.entries(SHORTAGES))
        if (before && (now[reason] ?? 0) > (before[reason] ?? 0)) this.#seenAt.set(problem, performance.now());
      before = now;
      if (await dataplane.isFullOfFlows?.()) this.#seenAt.set(SHORTAGES.translation_table_full, performance.now());
    };
    // A dataplane that does not answer is the supervisor's concern.
    const attempt = (): void => void read().catch(() => {});
    this.#timer = setInterval(attempt, READ_EVERY_MS).unref();
    attempt();
  }
}
