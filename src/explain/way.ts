/** Says what becomes of a flow's first packet, step by step. */

import { familyOf, ofFamily, within } from "../model/address.ts";
import { type ClusterNode, tunnelAddress } from "../model/cluster.ts";
import { endText } from "../model/flow.ts";
import { OWNERS } from "../model/owners.ts";
import { podKey } from "../model/pod.ts";
import type { Endpoint } from "../model/service.ts";
import { configPolicyStep, NetworkPolicyJudge } from "./policy.ts";
import type { Question } from "./question.ts";
import type { Translation } from "./translation.ts";
import { translate } from "./translation.ts";
import { describePlace, type Place, placeOf, type Step, type World } from "./world.ts";

/** How a flow goes on to one backend or, without a service, to its destination. */
export interface Way {
  readonly to: string;
  readonly address: string;
  readonly port: number;
  /** The address that the server's node sees the client by. */
  readonly source: string;
  readonly arrives: boolean;
  readonly steps: readonly Step[];
  /** The flow as this node's flow core gets it. This is absent if the flow does not pass this node. */
  readonly passes?: Question | undefined;
}

export interface Explanation {
  /** The steps that all ways share. */
  readonly steps: readonly Step[];
  readonly ways: readonly Way[];
}

const PATHS = { vxlan: "in VXLAN", wireguard: "encrypted by WireGuard", direct: "with no tunnel", none: "" };

/** An address in this node's pod range that no pod has is a dead end. */
function endStep(what: string, place: Place): Step {
  const isVacant = place.kind === "pod" && (place.isHere ? !place.pod : !place.node);
  const says = `${describePlace(place)}.${isVacant ? " No pod has that address." : ""}`;
  return { what, says, stops: isVacant, owners: place.pod ? [OWNERS.pod(podKey(place.pod))] : [] };
}

/** The step between this node and a peer's pod, in either direction. */
function peerStep(world: World, { address, node }: Place, isOutward: boolean): Step {
  const peer = node && world.peer(node.name);
  const route = peer?.routes.find(({ prefix }) => within([prefix])(address));
  if (!peer || !route) return { what: "peer", says: `This node has no way to ${address}.`, stops: true };
  const owners = [OWNERS.peer(peer.name)];
  if (route.path === "none") return { what: "peer", says: peer.problems.join(" "), stops: true, owners };
  const via = route.path === "direct" ? (route.nextHop ?? `the host's route to ${route.hostRoute}`) : peer.remote;
  const says = `The route to ${route.prefix} leads to the peer ${peer.name}, by ${via}. The flow ${isOutward ? "leaves" : "comes"} ${PATHS[route.path]}, with an MTU of ${route.mtu}.`;
  return { what: "peer", says, owners };
}

/** The steps by which a flow leaves this node, or reaches a pod or the host on it. */
function routeSteps(world: World, client: Place, server: Place): Step[] {
  if (server.isHere) {
    const says = server.pod
      ? `It goes to the pod's ${server.pod.ifName}, with an MTU of ${world.podMtu}.`
      : "It goes to Linux.";
    return server.kind === "pod" && !server.pod ? [] : [{ what: "route", says }];
  }
  if (server.kind === "pod") return server.node ? [peerStep(world, server, true)] : [];
  const route = world.routeTo(server.address);
  const doubt = world.mayDivert(server.address) ? " An `ip rule` of the host may decide otherwise." : "";
  if (!route) return [{ what: "route", says: `The host has no route to ${server.address}.${doubt}`, stops: !doubt }];
  const peer = server.node && world.peer(server.node.name);
  if (client.kind === "pod" && peer?.path === "wireguard")
    return [
      {
        what: "peer",
        says: `The flow leaves for the peer ${peer.name} ${PATHS.wireguard}, with an MTU of ${peer.mtu}.`,
        owners: [OWNERS.peer(peer.name)],
      },
    ];
  const says = `The host's route to ${route.prefix} leads out by ${route.link}, with an MTU of ${route.mtu}.${doubt}`;
  return [...masqueradeStep(world, client, server), { what: "route", says, owners: [OWNERS.route(route.prefix)] }];
}

function isMasqueraded({ model }: World, client: Place, server: Place): boolean {
  const { enabled, except } = model.settings.masquerade;
  const isAway = server.kind !== "pod" && server.node?.name !== client.node?.name;
  return client.kind === "pod" && isAway && enabled && !within(except)(server.address);
}

function masqueradeStep(world: World, client: Place, server: Place): Step[] {
  if (client.kind !== "pod") return [];
  const says = isMasqueraded(world, client, server)
    ? "The pod's address is replaced by the node's."
    : "The pod keeps its address, so the network needs a route back to it.";
  return [{ what: "masquerade", says }];
}

/** A flow's ends, and the node that gives it its backend, if any does. */
interface Ends {
  readonly client: Place;
  readonly server: Place;
  readonly translator: ClusterNode | undefined;
}

/** Returns the address that the server's node sees the client by. `asked` is the place that the client sends to. */
function sourceSeen(world: World, { client, server, translator }: Ends, asked: Place): string {
  const family = familyOf(client.address);
  const tunnelEnd = (node: ClusterNode | undefined): string | undefined =>
    ofFamily(node?.podCidrs ?? [], family).map(tunnelAddress)[0];
  const isFar = client.node?.name !== server.node?.name;
  if (!translator || translator.name === client.node?.name) {
    // On a direct path only an eBPF node's host has that source, unless a service gives it.
    const isDirect = world.peer((client.isHere ? server : client).node?.name ?? "")?.path === "direct";
    const usesTunnel =
      client.kind === "host" &&
      server.kind === "pod" &&
      isFar &&
      (translator || (client.isHere && (!isDirect || world.dataplane === "ebpf")));
    return (usesTunnel && tunnelEnd(client.node)) || client.address;
  }
  const arriving =
    (isMasqueraded(world, client, asked) && ofFamily(client.node?.addresses ?? [], family)[0]) || client.address;
  if (translator.name === server.node?.name) return arriving;
  // A node that sends a stranger's flow on to another puts its own address in, so that the replies come back to it.
  const other = server.isHere ? translator : server.node;
  return other && world.forwardsWith(other.name) ? arriving : (tunnelEnd(translator) ?? arriving);
}

function wayTo(
  world: World,
  judge: NetworkPolicyJudge,
  question: Question,
  to: Endpoint,
  translation: Translation | undefined,
): Way {
  const translator = translation?.node;
  const [client, server, asked] = [question.source, to.address, question.destination].map((each) =>
    placeOf(world, each),
  ) as [Place, Place, Place];
  const { protocol } = question;
  const isTranslatedHere = translator?.name === world.model.view.self.name;
  // The client's node knows the backend only if it is the one that chooses it.
  const isTranslatedLater = translator !== undefined && translator.name !== client.node?.name;
  const sent = isTranslatedLater ? { address: asked.address, port: question.port } : to;
  const source = sourceSeen(world, { client, server, translator }, asked);
  const isOwnNode = client.kind === "host" && !isTranslatedLater && client.node?.name === server.node?.name;
  const entered = {
    protocol,
    source: isTranslatedHere ? client.address : source,
    destination: to.address,
    port: to.port,
  };
  const steps: Step[] = [
    ...judge.step(client, "egress", { peer: sent.address, protocol, port: sent.port }),
    ...(!client.isHere && client.kind === "pod" && server.isHere ? [peerStep(world, client, false)] : []),
    ...(server.isHere || isTranslatedHere ? configPolicyStep(world, entered) : []),
    ...(client.isHere || server.isHere || isTranslatedHere
      ? routeSteps(world, client, client.isHere && isTranslatedLater ? asked : server)
      : []),
    ...(source === client.address ? [] : [{ what: "source", says: `The far end sees the client as ${source}.` }]),
    ...(isOwnNode ? [] : judge.step(server, "ingress", { peer: source, protocol, port: to.port })),
    endStep("to", server),
  ];
  const last = steps.findIndex(({ stops }) => stops);
  return {
    to: endText(to.address, to.port),
    address: to.address,
    port: to.port,
    source,
    passes:
      client.isHere || isTranslatedHere
        ? { ...question, ...(isTranslatedHere && translation?.frontend) }
        : server.isHere
          ? entered
          : undefined,
    arrives: last < 0,
    steps: last < 0 ? steps : steps.slice(0, last + 1),
  };
}

export function explainFlow(world: World, question: Question): Explanation {
  const client = placeOf(world, question.source);
  const start = endStep("from", client);
  if (start.stops) return { steps: [start], ways: [] };
  const translation = translate(world, client, question);
  const judge = new NetworkPolicyJudge(world);
  const ends = translation?.backends ?? [{ address: question.destination, port: question.port }];
  return {
    steps: [start, ...(translation ? [translation.step] : [])],
    ways: ends.map((to) => wayTo(world, judge, question, to, translation)),
  };
}
