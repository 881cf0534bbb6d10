/** `tapwright check` says what would keep this config from running here, and what keeps traffic from passing. */
import { installedFolders } from "../cni/install.ts";
import { cniProblems } from "../cni/keeper.ts";
import { assess } from "../dataplane/assess.ts";
import { podRangeProblems, uplinkProblem } from "../dataplane/traffic-problems.ts";
import { ClusterFollower } from "../kube/follow.ts";
import { ClusterState } from "../kube/state.ts";
import { machineProblems } from "../linux/privileges.ts";
import { ask } from "../linux/unix-socket.ts";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";
import { type Survey, survey } from "./config.ts";
import { withProgress } from "./progress.ts";

const POLL_MS = 50;

/** Lists the cluster once. Returns why it cannot, at the first failure. */
async function listCluster(settings: Settings): Promise<ClusterState | string> {
  const follower = new ClusterFollower(new ClusterState(settings.node), undefined, { warn: () => {} });
  let timer: NodeJS.Timeout | undefined;
  try {
    await follower.connect(settings);
    return await new Promise((resolve) => {
      follower.onChange = () => resolve(follower.state);
      timer = setInterval(() => follower.contact.failure && resolve(follower.contact.failure), POLL_MS);
    });
  } catch (error) {
    return (error as Error).message;
  } finally {
    clearInterval(timer);
    await follower.stop();
  }
}

/** What the running agent says, as far as `check` repeats it. */
interface Report {
  readonly problems?: readonly string[];
  readonly cluster?: { readonly networkPolicies?: number };
}

/** Returns `undefined` if no agent runs. */
async function askAgent({ local }: Survey): Promise<Report | undefined> {
  const silent = ({ message }: Error): string => JSON.stringify({ problems: [message] });
  const answer = await ask(local.paths.control, "status").catch(silent);
  return answer === undefined ? undefined : (JSON.parse(answer) as Report);
}

function trafficProblems({ model, local, cluster }: Survey, running: Report | undefined): string[] {
  const folders = installedFolders(local.records);
  const present = model.settings.uplinks.filter(({ name }) => local.host.link(name));
  return [
    ...present.flatMap(({ name }) => uplinkProblem(name) ?? []),
    // A running agent has said so itself, and knows the cluster better than its record does.
    ...(cluster && !running ? podRangeProblems(model) : []),
    ...(folders ? cniProblems(folders) : []),
    ...(running?.problems ?? []),
  ];
}

function policyNote({ kubernetes }: Settings, count: number | undefined): string[] {
  if (!kubernetes) return [];
  if (!kubernetes.networkPolicy) return ["kubernetes.networkPolicy is false, so NetworkPolicy objects are ignored."];
  return count === undefined ? [] : [`NetworkPolicy objects in the cluster: ${count}. All of them are enforced.`];
}

export async function check(file: string, json: boolean): Promise<number> {
  let listed: ClusterState | string | undefined;
  const unlisted = (): string[] => (typeof listed === "string" ? [listed] : []);
  const found = await survey(file, async (settings) => {
    listed = await listCluster(settings);
    return typeof listed === "string" ? undefined : listed;
  }).catch((error: unknown) => {
    throw error instanceof Problems && unlisted().length > 0 ? new Problems([...unlisted(), ...error.problems]) : error;
  });
  const { model, local } = found;
  const {
    reason,
    problems: fatal,
    warnings,
    drivers,
    ...choice
  } = await withProgress("trying the dataplanes", () => assess(model, local));
  const canAsk = machineProblems().length === 0;
  const running = canAsk ? await askAgent(found) : undefined;
  // The record has no policies, and with no agent to keep it current it says nothing of whether the server answers.
  if (canAsk && model.settings.kubernetes && running?.cluster?.networkPolicies === undefined) {
    const again = listed ?? (await listCluster(model.settings));
    // An agent that runs knows best whether the server can be reached.
    listed = running && typeof again === "string" ? listed : again;
  }
  const state = typeof listed === "object" ? listed : undefined;
  const networkPolicies = running?.cluster?.networkPolicies ?? state?.policyCount;
  const others = canAsk ? [...trafficProblems(found, running), ...(state?.policyKnowledge.problems ?? [])] : [];
  const problems = [...new Set([...fatal, ...unlisted(), ...others])];
  const dataplane = fatal.length === 0 ? choice.dataplane : undefined;
  const uplinks = model.settings.uplinks.map(({ name }, position) => ({
    name,
    driver: dataplane && (drivers?.uplinks[position]?.driver ?? "kernel"),
  }));
  const notes = [...(drivers?.reasons ?? []), ...policyNote(model.settings, networkPolicies)];
  const lines = [
    ...problems.map((problem) => `problem: ${problem}`),
    ...warnings.map((warning) => `warning: ${warning}`),
    ...(dataplane
      ? [
          `dataplane: ${dataplane} (${reason})`,
          ...uplinks.map(({ name, driver }) => `uplink ${name}: driver ${driver}`),
          ...notes.map((note) => `note: ${note}`),
        ]
      : []),
  ];
  const ok = problems.length === 0;
  console.log(
    json
      ? JSON.stringify({
          ok,
          dataplane: dataplane ?? null,
          reason,
          uplinks,
          problems,
          warnings,
          notes,
          networkPolicies,
        })
      : lines.join("\n"),
  );
  return ok ? 0 : 1;
}
