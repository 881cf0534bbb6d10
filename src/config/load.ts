import { readFileSync, statSync } from "node:fs";
import { parseDocument } from "yaml";
import type { z } from "zod";
import { type Config, ConfigProblems } from "../model/config.ts";
import { resolveConfig } from "./resolve.ts";
import { configSchema } from "./schema.ts";

const MAX_BYTES = 16 * 1024 * 1024;
const MAX_PROBLEMS = 100;

function describe({ path, message }: z.core.$ZodIssue): string {
  const where = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${String(part)}`)).join("");
  return where ? `${where.slice(1)}: ${message}` : message;
}

function wording(issue: z.core.$ZodRawIssue): string | undefined {
  if (issue.code !== "invalid_type") return undefined;
  if (issue.input === undefined) return "is required";
  return issue.expected === "object" ? "expected keys with values" : "expected a single value";
}

export function parseConfig(source: string): Config {
  // Scalars stay text until the schema reads them: a node named 1e3 or 007 keeps its name.
  const document = parseDocument(source.replace(/\r\n?/g, "\n"), { schema: "failsafe", customTags: ["null"] });
  if (document.errors.length > 0) {
    const unseen = source.split("\n").findIndex((line) => /^ *\t|\u00a0/.test(line));
    const hint = unseen < 0 ? [] : [`line ${unseen + 1} has a tab or a no-break space where YAML needs plain spaces`];
    throw new ConfigProblems([...hint, ...document.errors.map(({ message }) => message.replace(/:?\n[^]*/, ""))]);
  }
  const result = configSchema.safeParse(document.toJS() ?? {}, { error: wording });
  if (!result.success) throw new ConfigProblems(result.error.issues.map(describe));
  return resolveConfig(result.data);
}

export function loadConfig(path: string): Config {
  try {
    const stat = statSync(path);
    if (!stat.isFile()) throw new Error("not a regular file");
    if (stat.size > MAX_BYTES) throw new Error(`larger than ${MAX_BYTES / 2 ** 20} MiB`);
    return parseConfig(new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(path)));
  } catch (error) {
    const problems = error instanceof ConfigProblems ? error.problems : [(error as Error).message];
    throw new ConfigProblems(problems.slice(0, MAX_PROBLEMS).map((problem) => `${path}: ${problem}`));
  }
}
