#!/usr/bin/env node
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Command, Option } from "commander";
import { generate, generateRetvals } from "./generate.ts";
import { modulesInFolder, modulesOfRunningVpp, select } from "./sources.ts";

interface Flags {
  input: string;
  socket?: string;
  output: string;
  modules?: string;
  retvals?: string;
  runtime: string;
  extension: string;
}

const flags = new Command("binapi-gen")
  .description("Generate TypeScript bindings for VPP's binary API.")
  .option("-i, --input <folder>", "read .api.json files under this folder", "/usr/share/vpp/api")
  .addOption(new Option("-s, --socket <path>", "ask a running VPP instead").conflicts("input"))
  .requiredOption("-o, --output <folder>", "write one file per module, and types.ts, here")
  .option("-m, --modules <names>", "only these modules, comma-separated")
  .option("--retvals <header>", "also write retvals.ts from VPP's vnet/error.h")
  .option("--runtime <specifier>", "where the bindings import descriptors from", "tapwright/vpp-api")
  .addOption(new Option("--extension <ending>", "ending of relative imports").choices([".js", ".ts"]).default(".js"))
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .parse()
  .opts<Flags>();

try {
  const found = flags.socket ? await modulesOfRunningVpp(flags.socket) : modulesInFolder(flags.input);
  const files = generate(flags.modules ? select(found, flags.modules.split(/\s*,\s*/)) : found, flags);
  if (flags.retvals) files.set("retvals.ts", generateRetvals(readFileSync(flags.retvals, "utf8")));
  mkdirSync(flags.output, { recursive: true });
  for (const [name, source] of files) writeFileSync(join(flags.output, name), source);
  console.log(`wrote ${files.size} files to ${flags.output}`);
} catch (error) {
  console.error(`binapi-gen: ${(error as Error).message}`);
  process.exitCode = 1;
}
