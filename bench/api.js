import { execFile, spawn } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { promisify } from "node:util";
import { parseConfig } from "../dist/src/config/load.js";
import { startupConfig } from "../dist/src/vpp/startup.js";
import { service as ip } from "../dist/vpp-api/generated/ip.js";
import { core, VppClient } from "../dist/vpp-api/index.js";
import { Machine, ROOT } from "../test/rig/machine.js";
import { cpuOf, inTurns, ratio, timed } from "./measure.js";

const [ROUNDS, ROUTES, PINGS, WINDOW, DROP] = [7, 100_000, 20_000, 512, 2];
const run = promisify(execFile);

async function startGovpp(folder) {
  await run("go", ["build", "-o", `${folder}/govpp`, "."], { cwd: `${ROOT}bench/govpp` });
  const child = spawn(`${folder}/govpp`, [`${folder}/api.sock`], { stdio: ["pipe", "pipe", "inherit"] });
  const answers = createInterface(child.stdout)[Symbol.asyncIterator]();
  const job = (line) => async () => {
    child.stdin.write(`${line}\n`);
    return Number((await answers.next()).value);
  };
  return { job, stop: () => child.kill() };
}

function ourJobs(api) {
  const change = (is_add) => async () => {
    let next = 0;
    const lane = async () => {
      while (next < ROUTES) {
        const n = next++;
        const address = { un: { ip4: Uint8Array.of(10, n >> 16, n >> 8, n) } };
        await api.ip_route_add_del({ is_add, route: { prefix: { address, len: 32 }, paths: [{ type: DROP }] } });
      }
    };
    return ROUTES / (await timed(() => Promise.all(Array.from({ length: WINDOW }, lane))));
  };
  const ping = async () => {
    for (let count = 0; count < PINGS; count++) await api.control_ping();
  };
  let rows;
  const dump = async () => {
    rows = 0;
    for await (const { route } of api.ip_route_dump()) rows += route.paths.length;
  };
  return {
    add: change(true),
    remove: change(false),
    ping: async () => PINGS / (await timed(ping)),
    dump: () => timed(dump).then((seconds) => rows / seconds),
  };
}

async function compare(folder, ours, vpp) {
  const papi = async () => {
    const env = { ...process.env, PYTHONPATH: `${ROOT}node_modules/.cache/python` };
    return Number(
      (await run("/usr/bin/python3", [`${ROOT}bench/papi.py`, `${folder}/api.sock`, PINGS], { env })).stdout,
    );
  };
  const skipped = (work) => (error) => ({ work, skipped: error.message.trim().split("\n").at(-1) });
  const [toPapi, toGovpp] = ["API, one call at a time / vpp-papi", "API / govpp"];
  const rows = [await inTurns(3, ours.ping, papi).then((samples) => ratio(toPapi, samples, "/s"), skipped(toPapi))];
  const govpp = await startGovpp(folder).catch(skipped(toGovpp));
  if (govpp.skipped) return [...rows, govpp];
  try {
    const afresh = (add) => () => ours.remove().then(add);
    const pings = await inTurns(ROUNDS, ours.ping, govpp.job(`ping ${PINGS}`));
    // No client can add routes faster than VPP would if it never had to wait.
    const limit = async () => {
      const before = await cpuOf(vpp);
      await ours.add();
      return (1000 * ROUTES) / ((await cpuOf(vpp)) - before);
    };
    const [adds, theirs, limits] = await inTurns(ROUNDS, ...[ours.add, govpp.job(`add ${ROUTES}`), limit].map(afresh));
    const dumps = await inTurns(ROUNDS, ours.dump, govpp.job("dump 0"));
    return [
      ratio("API, pipelined route adds / govpp", [adds, theirs], "/s", { atLeast: 1.5 }),
      ratio("API, route adds for each second of VPP's own CPU time / govpp", [limits, theirs], "/s"),
      ratio("API, one call at a time / govpp", pings, "/s", { atLeast: 1.5 }),
      ...rows,
      ratio("API, dump of 100,000 routes / govpp", dumps, "rows/s", { atLeast: 0.95 }),
    ];
  } finally {
    govpp.stop();
  }
}

export async function api() {
  const machine = Machine.namespaces();
  const folder = mkdtempSync(`${tmpdir()}/tapwright-bench-`);
  let client;
  try {
    const { settings } = parseConfig("{ node: a, uplinks: [{ name: eth0 }], maxPods: 1 }");
    writeFileSync(`${folder}/startup.conf`, startupConfig(settings, { vpp: folder, instance: "bench" }));
    const pid = await machine.call("spawn", { argv: ["vpp", "-c", `${folder}/startup.conf`], log: `${folder}/log` });
    client = await VppClient.connect({ path: `${folder}/api.sock`, waitMs: 30_000 });
    return await compare(folder, ourJobs(client.service({ ...core, ...ip })), { machine, pid });
  } finally {
    client?.close();
    await machine.stop();
    rmSync(folder, { recursive: true, force: true });
  }
}
