/** Explains a flow, and checks each step against what is programmed. */

import { askAgent } from "../control/requests.ts";
import type { Dataplane } from "../dataplane/contract/lifecycle.ts";
import { DesiredStateBuilder } from "../dataplane/desired-state-builder.ts";
import type { CheckedStep, CheckedWay, Explained } from "../explain/answer.ts";
import { conclude } from "../explain/answer.ts";
import type { Typed } from "../explain/question.ts";
import { questionOf } from "../explain/question.ts";
import { explainFlow } from "../explain/way.ts";
import type { Step, World } from "../explain/world.ts";
import { placeOf } from "../explain/world.ts";
import { Namespace } from "../linux/namespace.ts";
import { findLink } from "../linux/netlink/link.ts";
import { mayDivert } from "../linux/netlink/rules.ts";
import { hostPrefix } from "../model/address.ts";
import { endText, protocolName } from "../model/flow.ts";
import { isNodeOwner } from "../model/owners.ts";
import { hostRouteTo } from "../peer/paths.ts";
import { forwardingPeers } from "../peer/tables.ts";
import { Reconciler } from "../reconcile/reconciler.ts";
import { configMismatch } from "../store/running-config.ts";
import { describeDifference } from "./compare.ts";
import { inspecting } from "./inspect.ts";
import type { Survey } from "./survey.ts";
import { portDoubts, withCoreAnswer } from "./way-checks.ts";

const NAMED_NODES = 3;

async function worldOf({ model, local }: Survey, dataplane: Dataplane, builder: DesiredStateBuilder): Promise<World> {
  const told = await askAgent(local.paths, "knowledge").catch(() => undefined);
  const forwarding = await forwardingPeers(dataplane.tables);
  return {
    model,
    knowledge: told?.knowledge,
    ...builder.site,
    podMtu: builder.podMtu,
    peer: (name) => builder.paths.get(name),
    forwardsWith(name) {
      const peer = builder.paths.get(name);
      return peer?.path === "vxlan" && forwarding.has(peer.remote);
    },
    dataplane: dataplane.name,
    mayDivert: (address) => mayDivert(local.host.policy, hostPrefix(address)),
    routeTo(address) {
      const route = hostRouteTo(local.host, hostPrefix(address));
      const link = route && findLink(Namespace.own.netlink, route.link);
      return link && { prefix: route.prefix, link: link.name, mtu: link.mtu };
    },
  };
}

/** Returns what adds the differences to a step, and a step for those of the node as a whole, if it has any. */
async function checker(
  { local, config }: Survey,
  reconciler: Reconciler,
): Promise<[(step: Step) => CheckedStep, CheckedStep[]]> {
  const planned = await reconciler.plan();
  const byKey = new Map(planned.map((step) => [`${step.kind} ${step.key}`, step]));
  const describe = (step: (typeof planned)[number]): string => `${step.kind} ${describeDifference(step)}`;
  const check = ({ owners = [], ...step }: Step): CheckedStep => {
    const claims = owners.flatMap((owner) => reconciler.desired.claimsOf(owner));
    return { ...step, differences: claims.flatMap(({ kind, key }) => byKey.get(`${kind} ${key}`) ?? []).map(describe) };
  };
  const mismatch = configMismatch(local.records, local.paths, config.digest);
  // What is there and is not wanted has no owner, and may catch any flow.
  const general = planned.filter(({ owner, action }) => isNodeOwner(owner) || action === "remove").map(describe);
  const differences = [...(mismatch ? [mismatch] : []), ...general];
  return [
    check,
    differences.length > 0 ? [{ what: "node", says: "The node's own set-up carries every flow.", differences }] : [],
  ];
}

export async function explainOnNode(surveyed: Survey, typed: Typed): Promise<Explained> {
  return inspecting(surveyed, async (dataplane, reconciler, builder) => {
    const world = await worldOf(surveyed, dataplane, builder);
    const question = questionOf(world, typed);
    const explanation = explainFlow(world, question);
    const [check, ofNode] = await checker(surveyed, reconciler);
    const steps = [...ofNode, ...explanation.steps.map(check)];
    const ways: CheckedWay[] = [];
    for (const each of explanation.ways) {
      const { passes: _, ...way } = await withCoreAnswer(dataplane.flows, each);
      const [{ node }, doubts] = [placeOf(world, way.address), portDoubts(world, way, question.protocol)];
      ways.push({ ...way, node: node?.name, steps: way.steps.map(check), doubts });
    }
    const { arrives, verdict } = conclude(steps, ways);
    const nodes = [placeOf(world, question.source).node?.name, ...ways.map(({ node }) => node)];
    const others = [...new Set(nodes.flatMap((node) => (node && node !== world.model.settings.node ? node : [])))];
    const asker = world.model.settings.kubernetes
      ? "`kubectl tapwright explain` asks there too."
      : "Run this there too.";
    const rest =
      arrives && others.length > 0
        ? ` The flow also passes node ${others.slice(0, NAMED_NODES).join(", ")}. ${asker}`
        : "";
    const flow = `${protocolName(question.protocol)} from ${question.source} to ${endText(question.destination, question.port)}`;
    return { arrives, flow, steps, ways, verdict: verdict + rest };
  });
}
