/** Tells from TCP's closing segments which connections only one end has closed. This module is pure. */

export interface Closing {
  /** This names the sender's direction of the connection. */
  readonly key: string;
  readonly isReset: boolean;
  /** The sequence number that follows the segment's data. A FIN has this number itself. */
  readonly end: number;
  readonly acknowledged: number | undefined;
}

interface Entry<Segment> {
  readonly fin: Segment;
  readonly since: number;
  remindedAt: number;
}

/** cnat forgets a connection that has been silent for 5 s after a FIN. It counts in whole seconds. */
const [REMIND_AFTER_MS, FORGOTTEN_AFTER_MS] = [1500, 5000];
/** This is what kube-proxy gives Linux's connection tracking. */
const LIFETIME_MS = 3_600_000;
const MAX_CONNECTIONS = 4096;

const before = (sequence: number): number => (sequence - 1) >>> 0;

/**
 * Translation gives the two directions of a connection different addresses and ports, but leaves their sequence numbers
 * alone. So a FIN is paired with the other end's by those.
 */
export class HalfClosed<Segment extends Closing> {
  /** These are by the number of their FIN, the oldest first. */
  readonly #byEnd = new Map<number, Entry<Segment>>();
  /** These are the same, by the number that their sender expected next. */
  readonly #byExpected = new Map<number, Entry<Segment>>();

  note(segment: Segment, now: number): void {
    const { isReset, end, acknowledged, key } = segment;
    // The other end has seen the first FIN, or has sent its own at the same moment.
    const answered = acknowledged === undefined ? [] : [before(acknowledged), acknowledged];
    const others = [...answered.map((number) => this.#byEnd.get(number)), this.#byExpected.get(end)];
    const own = isReset ? [before(end), end].map((number) => this.#byEnd.get(number)) : [];
    const ended = [...others.filter((entry) => entry?.fin.key !== key), ...own].find(Boolean);
    if (ended) this.#forget(ended);
    else if (!isReset && !this.#byEnd.has(end)) this.#add({ fin: segment, since: now, remindedAt: now });
  }

  /** Call this when segments have been missed. The newest FINs may have been answered by those. */
  forgetNewest(now: number): void {
    for (const entry of this.#byEnd.values()) if (now - entry.since < REMIND_AFTER_MS) this.#forget(entry);
  }

  /** Returns the FINs of the connections that cnat must now be reminded of. */
  takeDue(now: number): Segment[] {
    const due: Segment[] = [];
    let surplus = this.#byEnd.size - MAX_CONNECTIONS;
    // Most of the newest are about to be paired, and must not push the older ones out.
    for (const { since } of surplus > 0 ? this.#byEnd.values() : []) if (now - since < REMIND_AFTER_MS) surplus--;
    for (const entry of this.#byEnd.values()) {
      if (surplus-- > 0 || now - entry.since > LIFETIME_MS || now - entry.remindedAt > FORGOTTEN_AFTER_MS) {
        this.#forget(entry);
      } else if (now - entry.remindedAt >= REMIND_AFTER_MS) {
        entry.remindedAt = now;
        due.push(entry.fin);
      }
    }
    return due;
  }

  #add(entry: Entry<Segment>): void {
    this.#byEnd.set(entry.fin.end, entry);
    if (entry.fin.acknowledged !== undefined) this.#byExpected.set(entry.fin.acknowledged, entry);
  }

  #forget({ fin: { end, acknowledged } }: Entry<Segment>): void {
    this.#byEnd.delete(end);
    if (acknowledged !== undefined) this.#byExpected.delete(acknowledged);
  }
}
