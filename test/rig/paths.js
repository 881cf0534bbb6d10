/** What the tests of direct routing and WireGuard share. */
import { expect } from "vitest";

export const RANGES = { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/12", "fd10:96::/108"] };
export const VIPS = ["10.96.0.1", "fd10:96::1"];
export const NODE_PORT = 30080;

/** A service of TCP and UDP whose one backend is the first pod of node b. */
export const WEB_ON_B = {
  name: "web",
  clusterIPs: VIPS,
  ports: ["tcp", "udp"].map((protocol) => ({
    protocol,
    port: 80,
    nodePort: NODE_PORT,
    backends: ["10.244.2.2:8080", "[fd10:244:0:2::2]:8080"],
  })),
};

/** Says how a frame carries a pod's packet: by "vxlan", by "wireguard" or "bare". Other frames give `undefined`. */
export function carriageOf(frame) {
  const type = frame.readUInt16BE(12);
  if (type !== 0x0800 && type !== 0x86dd) return undefined;
  const [protocol, transport] = type === 0x0800 ? [frame[23], 34] : [frame[20], 54];
  const prefix = type === 0x0800 ? "0af4" : "fd100244";
  const addressesAt = type === 0x0800 ? [26, 30] : [22, 38];
  if (addressesAt.some((at) => frame.toString("hex", at, at + 4).startsWith(prefix))) return "bare";
  if (protocol !== 17 || frame.length < transport + 8) return undefined;
  return { 4789: "vxlan", 51820: "wireguard" }[frame.readUInt16BE(transport + 2)];
}

/**
 * Agents send hellos, which are empty datagrams to UDP port 9, for some seconds after a peer changes. The peer's host
 * refuses each from its tunnel address. That address is in a pod range, but the packet is not a pod's.
 */
function refusesHello(frame) {
  const isPortUnreachable = frame.length === 70 && frame[23] === 1 && frame.readUInt16BE(34) === 0x0303;
  return frame.readUInt16BE(12) === 0x0800 && isPortUnreachable && frame[51] === 17 && frame.readUInt16BE(64) === 9;
}

/** Returns the ways in which pods' packets left `nodes` while `action` ran, but for those to the node `except`. */
export async function carriagesDuring(lab, nodes, action, except) {
  const captures = await Promise.all(nodes.map(({ name }) => lab.capture("wire", `to-${name}`)));
  await action();
  const frames = (await Promise.all(captures.map((frames) => frames()))).flat();
  const isExcepted = (frame) => frame.toString("hex", 0, 6) === except?.nicMac.replaceAll(":", "");
  const counted = frames.filter((frame) => !isExcepted(frame) && !refusesHello(frame));
  return [...new Set(counted.map(carriageOf).filter(Boolean))].sort((one, other) => one.localeCompare(other));
}

/** Moves TCP and UDP between two nodes, with a pod at one end or both, in both families. */
export async function moveEverything(lab, one, other, { bulk, mtu }) {
  for (const family of [0, 1])
    for (const [source, sink] of [
      [one.pod, other.pod],
      [other.pod, one.pod],
      [one.pod, other],
      [other, one.pod],
      [one, other.pod],
      [other.pod, one],
    ]) {
      const flow = [source.name, sink.name, sink.addresses[family]];
      const full = mtu - (family ? 48 : 28);
      await lab.tcp(...flow, bulk).catch((error) => expect.fail(`${flow.join()}: ${error.message}`));
      const arrived = await lab.datagrams(...flow, [1, full, 4000]);
      expect(
        arrived.map((each) => each?.intact),
        flow.join(),
      ).toEqual([true, true, true]);
      if (source.name.endsWith("pod"))
        expect(await lab.pings(source.name, flow[2], `-M do -s ${full}`), flow.join()).toBe(true);
    }
}

/** Visits `WEB_ON_B` through `node`: by the cluster IP from its pod and its host, and by its NodePort from outside. */
export async function visitThrough(lab, node) {
  for (const family of [0, 1])
    for (const [source, address, port] of [
      [node.pod.name, VIPS[family], 80],
      [node.name, VIPS[family], 80],
      ["ext", node.addresses[family], NODE_PORT],
    ])
      for (const how of [{ size: 300_000 }, { udp: true, size: 1000 }]) {
        const answer = await lab.visit(source, address, port, how);
        expect(answer, `${source} to ${address}`).toMatchObject({ backend: "b-pod", intact: true });
        if (source === node.pod.name && source !== answer.backend)
          expect(answer.client).toBe(node.pod.addresses[family]);
      }
}
