/** What the reconciler knows of one kind between passes: the objects that exist, and the keys that are not yet right. */
import { isDeepStrictEqual } from "node:util";
import { forEachInSlices } from "../model/slices.ts";
import type { Changes, DesiredState } from "./desired-state.ts";
import type { Handler } from "./kind.ts";
import type { Failure, Step } from "./outcome.ts";

const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 16_000;

/** A failure, and when to try again. The pause doubles with each attempt. */
export interface Retry {
  readonly failure: Failure;
  /** The step that failed. This is absent when the kind could not be read. */
  readonly step: Step | undefined;
  readonly pauseMs: number;
  readonly at: number;
}

export function nextRetry(failure: Failure, step: Step | undefined, before: Retry | undefined): Retry {
  const pauseMs = before ? Math.min(before.pauseMs * 2, LAST_RETRY_MS) : FIRST_RETRY_MS;
  return { failure, step, pauseMs, at: performance.now() + pauseMs };
}

export class KindState {
  readonly handler: Handler;
  /** The keys that a pass has yet to settle, each with the owners that used to want it. */
  pending: Changes = new Map();
  /** A step that failed may be half done, so its key is read again before it is retried. */
  readonly retries = new Map<string, Retry>();
  /** This is set while the kind cannot be read. */
  unreadable: Retry | undefined;
  readonly #desired: DesiredState;
  #observed: Map<string, unknown> | undefined;
  #fingerprint: string | undefined;

  constructor(handler: Handler, desired: DesiredState) {
    this.handler = handler;
    this.#desired = desired;
  }

  get hasBeenRead(): boolean {
    return this.#observed !== undefined;
  }

  /** Adds the latest changes of the desired state to the pending keys. */
  takeChanges(): void {
    const changes = this.#desired.takeChanges(this.handler.kind);
    if (!changes) return;
    for (const [key, formerOwners] of this.pending) {
      const later = changes.get(key);
      changes.set(key, formerOwners && later ? new Set([...formerOwners, ...later]) : (formerOwners ?? later));
    }
    this.pending = changes;
  }

  /**
   * Reads the whole kind, and returns the keys that differ from the desired state. With `trustFingerprint` it returns
   * `undefined` instead if the system is as it was at the last reading.
   */
  async read(trustFingerprint: boolean): Promise<string[] | undefined> {
    const { handler } = this;
    // The fingerprint is taken first, so that a change during the reading shows in the next one.
    const fingerprint = await handler.fingerprint?.();
    if (trustFingerprint && fingerprint !== undefined && fingerprint === this.#fingerprint) return undefined;
    const observed = new Map<string, unknown>();
    const unwanted: string[] = [];
    await forEachInSlices(await handler.list(this.#desired.specs(handler.kind)), (found) => {
      const key = handler.key(found);
      const claim = this.#desired.get(handler.kind, key);
      // An object that is as wanted shares the claim's key and spec, so that it costs no memory of its own.
      if (claim && isDeepStrictEqual(claim.spec, found)) observed.set(claim.key, claim.spec);
      else observed.set(key, found);
      if (!claim) unwanted.push(key);
    });
    this.#observed = observed;
    this.#fingerprint = fingerprint;
    const isWrong = (key: string): boolean => observed.get(key) !== this.#desired.get(handler.kind, key)?.spec;
    return [...[...this.#desired.keys(handler.kind)].filter(isWrong), ...unwanted];
  }

  /** Records what the system now has under `key`. */
  observe(key: string, found: unknown): void {
    this.#fingerprint = undefined;
    if (found === undefined) this.#observed?.delete(key);
    else this.#observed?.set(key, found);
  }

  /** Notes that the system may have changed in a way that only a reading would show. */
  doubt(): void {
    this.#fingerprint = undefined;
  }

  /** Returns the step that would make `key` as it is wanted, if it needs one. */
  stepFor(key: string): Step | undefined {
    const { kind } = this.handler;
    const claim = this.#desired.get(kind, key);
    const found = this.#observed?.get(key);
    if (!claim) return found === undefined ? undefined : { action: "remove", kind, key, found };
    if (!isDeepStrictEqual(claim.spec, found)) {
      const action = found === undefined ? "create" : "update";
      return { action, kind, key, owner: claim.owner, wanted: claim.spec, found };
    }
    this.#observed?.set(key, claim.spec);
    return undefined;
  }
}
