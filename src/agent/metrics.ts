import { Counter, Histogram, Registry } from "prom-client";
import type { Sample } from "../model/sample.ts";
import { forEachInSlices } from "../model/slices.ts";
import type { Outcome } from "../reconcile/outcome.ts";

const PREFIX = "tapwright_";

const escapeLabel = (text: string): string => text.replace(/[\\"\n]/g, (each) => (each === "\n" ? "\\n" : `\\${each}`));

function lineOf({ name, labels, value }: Sample): string {
  const pairs = Object.entries(labels).map(([label, text]) => `${label}="${escapeLabel(text)}"`);
  return `${PREFIX}${name}${pairs.length > 0 ? `{${pairs.join()}}` : ""} ${value}\n`;
}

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

  notePass(full: boolean, seconds: number, { attempted }: Outcome): void {
    this.#passes.observe({ scope: full ? "full" : "changes" }, seconds);
    this.#errors.inc(attempted.length);
  }

  /** Adds samples that last for this scrape only. A large node has 40,000, which the registry would format in one go. */
  async text(...sources: Iterable<Sample>[]): Promise<string> {
    const families = new Map<string, string[]>();
    for (const samples of sources) {
      await forEachInSlices(samples, (sample) => {
        const name = PREFIX + sample.name;
        const type = name.endsWith("_total") ? "counter" : "gauge";
        if (!families.has(name)) families.set(name, [`\n# HELP ${name} ${sample.help}\n# TYPE ${name} ${type}\n`]);
        families.get(name)?.push(lineOf(sample));
      });
    }
    return (await this.#registry.metrics()) + [...families.values()].map((lines) => lines.join("")).join("");
  }
}
