/** Waiting for work that may never end. */

/** Work whose signal has aborted gets this long to wind up, so that it does not run on beside what comes next. */
export const WIND_UP_MS = 3000;

export interface Bounds {
  readonly signal?: AbortSignal;
  /** The work is given up after this long, with an error that names it. */
  readonly limit?: { readonly what: string; readonly ms: number };
}

/** Settles as `work` does, unless that outlasts its bounds. It is then left behind, and this rejects. */
export async function bounded<T>(work: Promise<T>, { signal, limit }: Bounds): Promise<T> {
  const timers: NodeJS.Timeout[] = [];
  let windUp = (): void => {};
  const overdue = new Promise<never>((_, reject) => {
    const rejectAfter = (ms: number, error: () => unknown): void =>
      void timers.push(setTimeout(() => reject(error()), ms));
    windUp = () => rejectAfter(WIND_UP_MS, () => signal?.reason);
    if (limit) rejectAfter(limit.ms, () => new Error(`${limit.what} has not ended after ${limit.ms / 1000} s`));
  });
  if (signal?.aborted) windUp();
  signal?.addEventListener("abort", windUp);
  try {
    return await Promise.race([work, overdue]);
  } finally {
    signal?.removeEventListener("abort", windUp);
    for (const timer of timers) clearTimeout(timer);
  }
}
