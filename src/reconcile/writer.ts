/** The one writer: jobs that change the system run one after another. */
export class Writer {
  #tail: Promise<unknown> = Promise.resolve();
  readonly #marked = new Set<() => Promise<unknown>>();
  readonly #onError: (error: Error) => void;

  constructor(onError: (error: Error) => void) {
    this.#onError = onError;
  }

  run<T>(job: () => Promise<T>): Promise<T> {
    const result = this.#tail.then(job);
    this.#tail = result.catch(() => {});
    return result;
  }

  /** Notes that `job` is due. However often it is marked while it waits, it runs once. */
  mark(job: () => Promise<unknown>): void {
    if (this.#marked.has(job)) return;
    this.#marked.add(job);
    this.run(() => {
      this.#marked.delete(job);
      return job();
    }).catch(this.#onError);
  }
}
