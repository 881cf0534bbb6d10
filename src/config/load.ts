import { existsSync, readFileSync, statSync } from "node:fs";
import type { z } from "zod";
import { realFolder } from "../model/paths.ts";
import { ConfigProblems } from "../model/problems.ts";
import { type Environment, fromEnvironment, isCalico } from "./calico.ts";
import { type Config, resolveConfig } from "./resolve.ts";
import { configSchema } from "./schema.ts";
import { parseYaml } from "./yaml.ts";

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

type Mapping = Record<string, unknown>;

const isMapping = (value: unknown): value is Mapping =>
  typeof value === "object" && value !== null && !Array.isArray(value);

/** The file's keys win, in whatever case they are written. */
function overlay(under: unknown, over: unknown): unknown {
  if (!isMapping(under) || !isMapping(over)) return over ?? under;
  const written = new Map(Object.keys(over).map((key) => [key.toLowerCase(), key]));
  const merged = Object.entries(under).map(([key, value]) => {
    const theirs = written.get(key.toLowerCase()) ?? key;
    return [theirs, overlay(value, over[theirs])];
  });
  return { ...over, ...Object.fromEntries(merged) };
}

export function parseConfig(source: string, environment: Environment = {}): Config {
  const file = parseYaml(source) ?? {};
  const { settings, notices } = fromEnvironment(
    environment,
    isMapping(file) && Object.keys(file).some((key) => /^nodes$/i.test(key)),
  );
  const result = configSchema.safeParse(overlay(settings, file), { error: wording });
  if (!result.success) throw new ConfigProblems(result.error.issues.map(describe));
  return resolveConfig(result.data, notices);
}

function withRealFolders(config: Config): Config {
  const { runDir, calicoDir } = config.settings;
  const folders = { runDir: realFolder(runDir), calicoDir: calicoDir && realFolder(calicoDir) };
  return { ...config, settings: { ...config.settings, ...folders } };
}

/** With Calico VPP's variables in the environment, the file may be absent. */
export function loadConfig(path: string, environment: Environment = process.env): Config {
  const absent = isCalico(environment) && !existsSync(path);
  try {
    if (absent) return withRealFolders(parseConfig("", environment));
    const stat = statSync(path);
    if (!stat.isFile()) throw new Error("not a regular file");
    if (stat.size > MAX_BYTES) throw new Error(`larger than ${MAX_BYTES / 2 ** 20} MiB`);
    return withRealFolders(
      parseConfig(new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(path)), environment),
    );
  } catch (error) {
    const problems = error instanceof ConfigProblems ? error.problems : [(error as Error).message];
    throw new ConfigProblems(
      problems.slice(0, MAX_PROBLEMS).map((problem) => `${absent ? "the environment" : path}: ${problem}`),
    );
  }
}
