import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { core, VppClient } from "../vpp-api/index.ts";
import { type ApiModule, parseModule } from "./parse.ts";

function readJson(path: string): unknown {
  try {
    return JSON.parse(new TextDecoder().decode(readFileSync(path)));
  } catch (cause) {
    throw new Error(`${path}: ${(cause as Error).message}`, { cause });
  }
}

export function modulesInFolder(folder: string): ApiModule[] {
  const names = readdirSync(folder, { recursive: true, encoding: "utf8" }).filter((name) => name.endsWith(".api.json"));
  if (names.length === 0) throw new Error(`${folder} holds no .api.json file`);
  return names.map((name) => parseModule(readJson(join(folder, name)), join(folder, name)));
}

export async function modulesOfRunningVpp(path: string): Promise<ApiModule[]> {
  const client = await VppClient.connect({ path, name: "binapi-gen" });
  try {
    const { json } = await client.call(core.get_api_json);
    return (JSON.parse(json) as unknown[]).map((document) => parseModule(document, path));
  } finally {
    client.close();
  }
}

export function select(modules: ApiModule[], names: string[]): ApiModule[] {
  const absent = names.filter((name) => !modules.some((module) => module.name === name));
  if (absent.length > 0) throw new Error(`no such module: ${absent.join(", ")}`);
  return modules.filter(({ name }) => names.includes(name));
}
