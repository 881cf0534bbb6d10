import { isDeepStrictEqual } from "node:util";
import { DesiredState } from "./desired-state.ts";
import type { Handler } from "./kind.ts";

export interface Step {
  readonly action: "create" | "update" | "remove";
  readonly kind: string;
  readonly key: string;
  readonly owner?: string | undefined;
  readonly wanted?: unknown;
  readonly found?: unknown;
  /** In a pass: the system was found to differ where the intent had not changed. */
  readonly repair?: boolean;
}

export interface Failure {
  readonly kind: string;
  /** Absent when the kind could not be read. */
  readonly key?: string;
  readonly owner?: string | undefined;
  readonly error: Error;
}

export interface Outcome {
  readonly steps: Step[];
  readonly failures: Failure[];
}

export interface PassOptions {
  /** Read every kind afresh. Otherwise only what intent changed is looked at. */
  readonly full: boolean;
  /** A failure after which no later kind may be touched. */
  readonly fatal?: (failure: Failure) => boolean;
  /** Called after each step that succeeds. */
  readonly onStep?: (step: Step) => void;
}

const PIPELINE = 2048;

export const describeFailure = ({ kind, key, error }: Failure): string =>
  `${key === undefined ? `reading ${kind}` : `${kind} ${key}`}: ${error.message}`;

/** Makes the system match an intent. Kinds are created in the order of `handlers` and removed against it. */
export class Reconciler {
  readonly intent = new DesiredState();
  readonly #handlers: readonly Handler[];
  readonly #observed = new Map<Handler, Map<string, unknown>>();

  constructor(handlers: readonly Handler[]) {
    this.#handlers = handlers;
  }

  showCommand({ kind, wanted, found }: Step): string {
    return this.#handlers.find((handler) => handler.kind === kind)?.showCommand(wanted ?? found) ?? "";
  }

  /** The steps that a full pass would take. Changes nothing. */
  async plan(): Promise<Step[]> {
    const additions: Step[][] = [];
    const removals: Step[][] = [];
    for (const handler of this.#handlers) {
      const observed = await this.#read(handler);
      const steps = this.#diff(handler, observed, this.#allKeys(handler, observed));
      additions.push(steps.filter(({ action }) => action !== "remove"));
      removals.unshift(steps.filter(({ action }) => action === "remove"));
    }
    return [...additions, ...removals].flat();
  }

  async pass(options: PassOptions): Promise<Outcome> {
    const outcome: Outcome = { steps: [], failures: [] };
    const removals: [Handler, Step[]][] = [];
    let { full } = options;
    for (const handler of this.#handlers) {
      const steps = await this.#stepsOf(handler, full, outcome);
      const additions = steps.filter(({ action }) => action !== "remove");
      const unwanted = steps.filter(({ action }) => action === "remove");
      if (handler.removeFirst) await this.#apply(handler, unwanted, outcome, options);
      else removals.unshift([handler, unwanted]);
      // An object made anew loses all that hung on it, so later kinds must be read again.
      full ||= !handler.update && additions.some(({ action }) => action === "update");
      await this.#apply(handler, additions, outcome, options);
      // Later kinds stand on this one. Without a reading of it, nothing more is changed and nothing is pruned.
      if (outcome.failures.some((failure) => failure.key === undefined || options.fatal?.(failure))) {
        this.#observed.clear();
        return outcome;
      }
    }
    for (const [handler, steps] of removals) await this.#apply(handler, steps, outcome, options);
    return outcome;
  }

  /** Each kind is read just before it is changed, so that the reading shows what earlier kinds did to it. */
  async #stepsOf(handler: Handler, full: boolean, outcome: Outcome): Promise<Step[]> {
    const changed = this.intent.takeChanged(handler.kind);
    const known = full ? undefined : this.#observed.get(handler);
    if (known) return this.#diff(handler, known, changed);
    this.#observed.delete(handler);
    try {
      const observed = await this.#read(handler);
      this.#observed.set(handler, observed);
      const steps = this.#diff(handler, observed, this.#allKeys(handler, observed));
      return steps.map((step) => (changed.has(step.key) ? step : { ...step, repair: true }));
    } catch (error) {
      outcome.failures.push({ kind: handler.kind, error: error as Error });
      return [];
    }
  }

  async #read(handler: Handler): Promise<Map<string, unknown>> {
    const specs = await handler.list(this.intent.specs(handler.kind));
    return new Map(specs.map((spec) => [handler.key(spec), spec]));
  }

  #allKeys(handler: Handler, observed: Map<string, unknown>): Set<string> {
    return new Set([...this.intent.keys(handler.kind), ...observed.keys()]);
  }

  #diff({ kind }: Handler, observed: Map<string, unknown>, keys: Iterable<string>): Step[] {
    const steps: Step[] = [];
    for (const key of keys) {
      const claim = this.intent.get(kind, key);
      const found = observed.get(key);
      if (!claim) {
        if (found !== undefined) steps.push({ action: "remove", kind, key, found });
      } else if (found === undefined || !isDeepStrictEqual(claim.spec, found)) {
        const action = found === undefined ? "create" : "update";
        steps.push({ action, kind, key, owner: claim.owner, wanted: claim.spec, found });
      } else observed.set(key, claim.spec);
    }
    return steps;
  }

  async #apply(handler: Handler, steps: Step[], outcome: Outcome, options: PassOptions): Promise<void> {
    const observed = this.#observed.get(handler);
    const take = async (step: Step): Promise<void> => {
      const { action, kind, key, owner, wanted, found } = step;
      try {
        if (action === "update" && handler.update) await handler.update(wanted, found);
        else {
          if (action !== "create") await handler.remove(found);
          observed?.delete(key);
          if (action !== "remove") await handler.create(wanted);
        }
        if (action !== "remove") observed?.set(key, wanted);
        outcome.steps.push(step);
        options.onStep?.(step);
      } catch (error) {
        outcome.failures.push({ kind, key, owner, error: error as Error });
        // It may be half done: read the kind again rather than guess.
        this.#observed.delete(handler);
      }
    };
    const width = handler.serial ? 1 : PIPELINE;
    for (let at = 0; at < steps.length; at += width) await Promise.all(steps.slice(at, at + width).map(take));
  }
}
