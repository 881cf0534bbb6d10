import { isDeepStrictEqual } from "node:util";

/** Rows by key. The table remembers which keys have changed, so that its reader's work is as small as the change. */
export class Table<Row> {
  readonly #rows = new Map<string, Row>();
  #changed = new Set<string>();
  /** This goes up with each change. */
  revision = 0;

  get size(): number {
    return this.#rows.size;
  }

  get(key: string): Row | undefined {
    return this.#rows.get(key);
  }

  keys(): Iterable<string> {
    return this.#rows.keys();
  }

  values(): Iterable<Row> {
    return this.#rows.values();
  }

  /** Writes a row or, given `undefined`, deletes it. Writing an equal row is no change. */
  set(key: string, row: Row | undefined): void {
    if (isDeepStrictEqual(this.#rows.get(key), row)) return;
    if (row === undefined) this.#rows.delete(key);
    else this.#rows.set(key, row);
    this.#changed.add(key);
    this.revision++;
  }

  /** Returns the keys that were written or deleted since the last call. A table has one such reader. */
  takeChanged(): ReadonlySet<string> {
    const changed = this.#changed;
    this.#changed = new Set();
    return changed;
  }
}
