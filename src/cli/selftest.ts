import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { Namespace } from "../linux/namespace.ts";
import { ask } from "../linux/unix-socket.ts";
import { familyOf, ofFamily } from "../model/address.ts";
import { packaged, type RunPaths } from "../model/paths.ts";
import { attempt, checkTraffic, type Result, type Target } from "../selftest/traffic.ts";
import { survey } from "./config.ts";
import { withProgress } from "./progress.ts";
import { compare } from "./verify.ts";

const POD_MS = 60_000;

interface Status {
  readonly ready: boolean;
  readonly dataplane: string;
  readonly uplinks?: readonly { name: string; driver: string; mtu: number }[];
}

/** Connects a namespace that lasts as long as this process, so that the agent forgets the pod even after a kill. */
async function checkFromPod({ cni }: RunPaths, target: Target): Promise<Result[]> {
  const namespace = Namespace.create();
  const call = async (command: string): Promise<string> => {
    const variables = {
      COMMAND: command,
      CONTAINERID: `selftest-${process.pid}`,
      IFNAME: "eth0",
      NETNS: namespace.path,
    };
    const environment = Object.entries(variables).map(([name, value]) => `CNI_${name}=${value}\0`);
    const answer = await ask(cni, `${environment.join("")}\0{"cniVersion":"1.1.0","name":"selftest"}`, POD_MS);
    if (!answer?.startsWith("0")) throw new Error(answer?.slice(1).trim() ?? "the agent is not running");
    return answer.slice(1);
  };
  let results: Result[] = [];
  const life = await attempt("added and removed", async () => {
    const { interfaces } = JSON.parse(await call("ADD")) as { interfaces: [{ mtu: number }] };
    const argv = [packaged("dist/src/cli/selftest-in-pod.js"), JSON.stringify({ ...target, mtu: interfaces[0].mtu })];
    try {
      results = JSON.parse((await namespace.run(() => promisify(execFile)(process.execPath, argv))).stdout) as Result[];
    } finally {
      await call("DEL");
    }
    return `MTU ${interfaces[0].mtu}`;
  });
  namespace.close();
  return [life, ...results];
}

export async function selftest(file: string, given: Omit<Target, "mtu">, json: boolean): Promise<number> {
  const surveyed = await survey(file);
  const { paths } = surveyed.local;
  const { ready, dataplane, uplinks = [] } = JSON.parse((await ask(paths.control, "status")) ?? "{}") as Status;
  if (!ready) throw new Error(`no agent is ready at ${paths.control}. See tapwright status.`);
  const target = { ...given, mtu: Math.min(...uplinks.map(({ mtu }) => mtu)) };
  const from = (source: string, results: Result[]): Result[] =>
    results.map((result) => ({ ...result, check: `${source}: ${result.check}` }));
  const hasPods = ofFamily(surveyed.model.view.self.podCidrs, familyOf(target.peer)).length > 0;
  const checks = [
    await attempt("verify", async () => {
      const differences = (await compare(surveyed)).rows.flatMap((row) => row.differences.map(({ what }) => what));
      if (differences.length > 0) throw new Error(differences.slice(0, 5).join("; "));
      return `${dataplane}: ${uplinks.map(({ name, driver }) => `${name} by ${driver}`).join(", ")}`;
    }),
    ...from("host", await withProgress("sending from the host", () => checkTraffic(target))),
    ...(hasPods ? from("pod", await withProgress("sending from a pod", () => checkFromPod(paths, target))) : []),
  ];
  const ok = checks.every((check) => check.ok);
  if (json) console.log(JSON.stringify({ ok, checks }));
  else for (const each of checks) console.log(`${each.ok ? "ok  " : "FAIL"}  ${each.check}: ${each.detail}`);
  if (checks.some(({ detail }) => detail.includes("ECONNREFUSED")))
    console.error(`tapwright: run tapwright selftest --listen on ${target.peer} first`);
  return ok ? 0 : 1;
}
