/** What should become of TCP and UDP on the node of core.js, in the plainest way: lists that are searched from the start. */
import { isDeepStrictEqual } from "node:util";
import ipaddr from "ipaddr.js";
import { NODE, OUTSIDE, PODS, REMOTE_POD, TUNNEL, WAY } from "./core.js";

export const reversed = ({ from, port, to, toPort }) => ({ from: to, port: toPort, to: from, toPort: port });
const podOf = (address) => PODS.findIndex((addresses) => addresses.includes(address));
const familyOf = (address) => Number(address.includes(":"));

/** The only way by which packets from an address may come. */
export function wayOf(address) {
  if (podOf(address) >= 0) return WAY.pod(podOf(address));
  return NODE.includes(address) ? WAY.host : REMOTE_POD.includes(address) ? WAY.tunnel : WAY.uplink;
}

function covers(prefix, address) {
  const [network, parsed] = [ipaddr.parseCIDR(prefix), ipaddr.parse(address)];
  return network[0].kind() === parsed.kind() && parsed.match(network);
}

export class FlowModel {
  flows = [];
  /** Each has an `address`, a `port`, a `protocol` and `backends`. */
  frontends = [];
  rules = [];
  isolations = [];

  /** Lets so much time pass that only TCP connections are left. */
  wait() {
    this.flows = this.flows.filter(({ protocol, isAnswered }) => protocol === 6 && isAnswered);
  }

  /** Returns the `reason` for a drop or the ends that the packet leaves with. Where there is a choice, it takes `seen`'s. */
  send(protocol, ends, opens, seen) {
    const has = (key) => (flow) => flow.protocol === protocol && isDeepStrictEqual(flow[key], ends);
    const flow = this.flows.find(has("request")) ?? this.flows.find(has("answer"));
    // No datagram's flow outlasts `wait`, so each is young enough to await answers.
    if (flow && !this.#holds(flow, opens || (protocol === 17 && has("request")(flow))))
      this.flows.splice(this.flows.indexOf(flow), 1);
    else if (flow && has("answer")(flow)) {
      flow.isAnswered = true;
      return { ends: reversed(flow.request) };
    } else if (flow) {
      const reason = opens && this.#denial(protocol, ends.from, reversed(flow.answer));
      return reason ? { reason } : { ends: reversed(flow.answer) };
    }
    return this.#open(protocol, ends, seen);
  }

  #frontend(protocol, { to, toPort }) {
    return this.frontends.find((each) => each.protocol === protocol && each.address === to && each.port === toPort);
  }

  #holds({ protocol, request, answer, hasBackend, isAnswered }, mustFollow) {
    const frontend = this.#frontend(protocol, request);
    const isListed = frontend?.backends.some(({ address, port }) => address === answer.from && port === answer.port);
    if (mustFollow && (hasBackend ? !isListed : frontend)) return false;
    return isAnswered || !this.#denial(protocol, request.from, reversed(answer));
  }

  #denial(protocol, client, { to, toPort }) {
    const admits = (restriction, peer) =>
      !restriction ||
      restriction.permits.some(
        ({ peers, ports }) =>
          peers.some((prefix) => covers(prefix, peer)) &&
          (!ports || ports.some((each) => each.protocol === protocol && each.first <= toPort && toPort <= each.last)),
      );
    const rule = this.rules.find(
      (each) =>
        each.protocol === protocol && covers(each.from, client) && covers(each.to, to) && each.ports[0] === toPort,
    );
    const isFromNetwork = podOf(client) < 0 && !NODE.includes(client);
    if (isFromNetwork && rule && rule.action !== "allow") return `policy_${rule.action}`;
    if (!admits(this.isolations[podOf(client)]?.egress, to)) return "network_policy_egress";
    if (!NODE.includes(client) && !admits(this.isolations[podOf(to)]?.ingress, client)) return "network_policy_ingress";
    return undefined;
  }

  #sourceFor(request, server, hasBackend) {
    const family = familyOf(server);
    if (server === request.from) return request.to;
    const isInside = [...PODS, NODE, TUNNEL, REMOTE_POD].flat().includes(server);
    if (podOf(request.from) >= 0) return isInside ? request.from : NODE[family];
    if (!hasBackend || podOf(server) >= 0) return request.from;
    return OUTSIDE.includes(server) ? NODE[family] : TUNNEL[family];
  }

  #open(protocol, request, seen) {
    const frontend = this.#frontend(protocol, request);
    const servers = frontend?.backends ?? [{ address: request.to, port: request.toPort }];
    if (servers.length === 0) return { reason: "no_backend" };
    const { address, port } = servers.find((each) => each.address === seen.to) ?? servers[0];
    const ends = { from: this.#sourceFor(request, address, frontend), port: request.port, to: address, toPort: port };
    const reason = this.#denial(protocol, request.from, ends);
    if (reason) return { reason };
    const isTaken = () =>
      this.flows.some(
        (flow) =>
          flow.protocol === protocol &&
          [flow.request, flow.answer].some((each) => isDeepStrictEqual(each, reversed(ends))),
      );
    if (isTaken()) ends.port = seen.port;
    if (isTaken()) return { reason: "another flow has those ends" };
    this.flows.push({ protocol, request, answer: reversed(ends), hasBackend: Boolean(frontend), isAnswered: false });
    return { ends };
  }
}
