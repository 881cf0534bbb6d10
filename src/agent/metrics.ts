import { Counter, Gauge, Histogram, Registry } from "prom-client";
import type { Sample } from "../model/sample.ts";
import type { Outcome } from "../reconcile/reconciler.ts";

const PREFIX = "tapwright_";

export class Metrics {
  readonly #registry = new Registry();
  readonly #passes = new Histogram({
    name: `${PREFIX}reconcile_seconds`,
    help: "How long a pass took",
    labelNames: ["scope"],
    buckets: [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10],
    registers: [this.#registry],
  });
  readonly #errors = new Counter({
    name: `${PREFIX}reconcile_errors_total`,
    help: "Steps that failed",
    registers: [this.#registry],
  });

  get contentType(): string {
    return this.#registry.contentType;
  }

  notePass(full: boolean, seconds: number, { failures }: Outcome): void {
    this.#passes.observe({ scope: full ? "full" : "changes" }, seconds);
    this.#errors.inc(failures.length);
  }

  /** With `samples`, which last for this scrape only. */
  text(samples: readonly Sample[]): Promise<string> {
    const registry = Registry.merge([this.#registry]);
    for (const { name, help, labels, value } of samples) {
      const settings = { name: PREFIX + name, help, labelNames: Object.keys(labels), registers: [registry] };
      const metric =
        registry.getSingleMetric(settings.name) ?? new (name.endsWith("_total") ? Counter : Gauge)(settings);
      (metric as Counter).inc(labels, value);
    }
    return registry.metrics();
  }
}
