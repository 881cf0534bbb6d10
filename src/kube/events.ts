/** Turns the node's problems into Events on its Node, where `kubectl describe` shows them. */
import type { ApiClient } from "./client.ts";
import { MAX_MESSAGE } from "./condition.ts";

/** The API server forgets an Event after an hour, so a problem that lasts is told again. */
const REPEAT_MS = 30 * 60_000;
/** So many Events may be sent at once, and then one for each pause. */
const BURST = 10;
const PAUSE_MS = 30_000;

export class ProblemEvents {
  readonly #node: string;
  /** When each problem was last told. The rate limit bounds its size. */
  readonly #told = new Map<string, number>();
  #allowance = BURST;
  #countedAt = performance.now();

  constructor(node: string) {
    this.#node = node;
  }

  /** Sends those of the problems that are new. What the rate limit or a failure holds back, a later call sends. */
  async tell(client: ApiClient, problems: readonly string[]): Promise<void> {
    const now = performance.now();
    this.#allowance = Math.min(BURST, this.#allowance + (now - this.#countedAt) / PAUSE_MS);
    this.#countedAt = now;
    for (const [problem, time] of this.#told) if (now - time > REPEAT_MS) this.#told.delete(problem);
    for (const problem of problems) {
      if (this.#told.has(problem) || this.#allowance < 1) continue;
      await client.write("POST", "/api/v1/namespaces/default/events", this.#eventFor(problem));
      this.#allowance--;
      this.#told.set(problem, now);
    }
  }

  #eventFor(problem: string): object {
    const [node, now] = [this.#node, new Date().toISOString()];
    return {
      metadata: { generateName: "tapwright-" },
      // The kubelet gives a Node's name as its uid, and kubectl looks Events up by that.
      involvedObject: { apiVersion: "v1", kind: "Node", name: node, uid: node },
      type: "Warning",
      reason: "NetworkProblem",
      message: problem.slice(0, MAX_MESSAGE),
      source: { component: "tapwright", host: node },
      firstTimestamp: now,
      lastTimestamp: now,
      count: 1,
    };
  }
}
