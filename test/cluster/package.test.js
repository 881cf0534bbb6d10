import { execFile } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";

const SCHEMA = {
  ...Object.fromEntries(
    ["types", "unions", "enums", "enumflags", "counters", "paths", "imports"].map((key) => [key, []]),
  ),
  aliases: {},
  services: { greet: { reply: "greet_reply" } },
  messages: [
    [
      "greet",
      ["u16", "_vl_msg_id"],
      ["u32", "client_index"],
      ["u32", "context"],
      ["u8", "times"],
      { crc: "0x00000001" },
    ],
    ["greet_reply", ["u16", "_vl_msg_id"], ["u32", "context"], ["i32", "retval"], { crc: "0x00000002" }],
  ],
};
const PROGRAM = `
import { VppClient } from "tapwright/vpp-api";
import { service } from "./bindings/hello.js";

const api = VppClient.disconnected().service(service);
// @ts-expect-error: times is a number
export const wrong = () => api.greet({ times: "two" });
console.log(typeof api.greet);
`;

let folder;
const sh = async (script, cwd = folder) =>
  (
    await promisify(execFile)("sh", ["-ec", script], { cwd }).catch((error) =>
      Promise.reject(new Error(error.message + error.stdout)),
    )
  ).stdout;

beforeAll(async () => {
  folder = mkdtempSync(`${tmpdir()}/tapwright-package-`);
  await sh(`
    mkdir source; tar -c -C ${ROOT} --exclude-from=${ROOT}.gitignore --exclude=./node_modules --exclude=./dist --exclude=./.git . | tar -x -C source
    cd source; git init -q; git add -A; git -c user.name=test -c user.email=test@example.invalid commit -qm source`);
});
const build = labPerTest();
afterAll(() => rmSync(folder, { recursive: true, force: true }));

it.each([
  [
    "a tarball, with no compiler",
    `(cd ../source; ln -s ${ROOT}node_modules .; npm pack; rm node_modules); CC=false CXX=false CLANG=false npm install ../source/*.tgz`,
  ],
  ["a git URL", 'npm install "git+file://$(realpath ../source)"'],
])(
  "installs from %s, and then serves a pod, generates bindings and imports with types",
  { timeout: 600_000 },
  async (_, install) => {
    const user = mkdtempSync(`${folder}/user-`);
    writeFileSync(`${user}/package.json`, '{ "type": "module" }');
    writeFileSync(`${user}/hello.api.json`, JSON.stringify(SCHEMA));
    writeFileSync(`${user}/program.ts`, PROGRAM);
    await sh(`export npm_config_prefer_offline=true npm_config_audit=false; ${install}`, user);

    const compile = `${ROOT}node_modules/.bin/tsc --strict --module nodenext --rewriteRelativeImportExtensions --typeRoots ${ROOT}node_modules/@types --types node`;
    const printed = await sh(
      `mkdir api; mv hello.api.json api; node_modules/.bin/binapi-gen --input api --output bindings >&2; ${compile} program.ts; node program.js`,
      user,
    );
    expect(printed).toBe("function\n");

    const lab = await build();
    const { a } = lab;
    a.command = [`${user}/node_modules/.bin/tapwright`];
    await a.configure({ dataplane: "auto" });
    await a.start();
    await a.cli("cni", "install", "--bin-dir", "/run/lab/cni", "--conf-dir", "/run/lab/cni");
    a.plugin = "/run/lab/cni/tapwright";
    await a.addPod("pod");
    for (const address of Lab.EXT) await lab.tcp("pod", "ext", address);
  },
);
