export interface RowSink<Row> {
  row(row: Row): void;
  end(): void;
  fail(error: unknown): void;
}

/**
 * The rows of a dump or stream. They wait in memory for a slow reader: pausing the socket would stall
 * every other call, and VPP would only queue them on its side. Leaving the loop discards the rest.
 */
export class Rows<Row> implements AsyncIterableIterator<Row> {
  #rows: (Row | undefined)[] = [];
  #head = 0;
  #outcome: { error: unknown } | "done" | undefined;
  #waiting: (() => void)[] = [];
  #cancel: () => void = () => {};

  /** `start` sends the request and returns what cancels it. */
  constructor(start: (sink: RowSink<Row>) => () => void) {
    try {
      this.#cancel = start({
        row: (row) => {
          this.#rows.push(row);
          this.#wake();
        },
        end: () => this.#finish("done"),
        fail: (error) => this.#finish({ error }),
      });
    } catch (error) {
      this.#finish({ error });
    }
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  next(): Promise<IteratorResult<Row, undefined>> {
    return this.#head < this.#rows.length ? Promise.resolve(this.#take()) : this.#await();
  }

  async #await(): Promise<IteratorResult<Row, undefined>> {
    while (this.#head === this.#rows.length) {
      this.#rows = [];
      this.#head = 0;
      if (this.#outcome === "done") return { done: true, value: undefined };
      if (this.#outcome) throw this.#outcome.error;
      await new Promise<void>((resolve) => this.#waiting.push(resolve));
    }
    return this.#take();
  }

  #take(): IteratorYieldResult<Row> {
    const value = this.#rows[this.#head] as Row;
    this.#rows[this.#head++] = undefined;
    return { done: false, value };
  }

  return(): Promise<IteratorResult<Row, undefined>> {
    if (!this.#outcome) this.#cancel();
    this.#head = this.#rows.length;
    this.#finish("done");
    return Promise.resolve({ done: true, value: undefined });
  }

  async toArray(): Promise<Row[]> {
    while (!this.#outcome) await new Promise<void>((resolve) => this.#waiting.push(resolve));
    if (this.#outcome !== "done") throw this.#outcome.error;
    const rows = this.#rows.slice(this.#head) as Row[];
    this.#head = this.#rows.length;
    return rows;
  }

  #finish(outcome: { error: unknown } | "done"): void {
    this.#outcome = outcome;
    this.#wake();
  }

  #wake(): void {
    if (this.#waiting.length > 0) for (const resolve of this.#waiting.splice(0)) resolve();
  }
}
