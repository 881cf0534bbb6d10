import { existsSync } from "node:fs";
import { inLab, inTurns, ratio } from "./measure.js";

const REFERENCE = ["/usr/lib/cni", "/opt/cni/bin"].find((folder) => existsSync(`${folder}/ptp`));

/** In milliseconds, for the whole process. The pod goes again afterwards. */
export async function timeAdd(
  node,
  plugin = node.plugin,
  network = { type: "tapwright", socket: `${node.runDir}/cni.sock` },
) {
  const { machine } = node;
  const call = async (command) => {
    const { code, stdout, seconds } = await machine.run([plugin], {
      name: node.name,
      stdin: JSON.stringify({ cniVersion: "1.0.0", name: "bench", ...network }),
      env: {
        CNI_COMMAND: command,
        CNI_CONTAINERID: "timed",
        CNI_NETNS: "/run/netns/timed",
        CNI_IFNAME: "eth0",
        CNI_PATH: REFERENCE ?? "",
      },
    });
    if (code !== 0) throw new Error(`${plugin} ${command}: ${stdout}`);
    return seconds * 1000;
  };
  await machine.sh("ip netns add timed");
  const time = await call("ADD");
  await call("DEL");
  await machine.sh("ip netns delete timed; sleep 0.05");
  return time;
}

/** Both give the pod IPv4 alone: with IPv6, ptp waits a second or more for duplicate address detection. */
export const cni = (dataplane) =>
  inLab({ nodes: ["a", "b"] }, async ({ a, b }) => {
    const work = `${dataplane}: CNI ADD / ptp with host-local`;
    if (!REFERENCE) return [{ work, skipped: "no ptp plugin" }];
    await a.configure({
      dataplane,
      nodes: [a, b].map(({ entry }) => ({ ...entry, podCidrs: entry.podCidrs.slice(0, 1) })),
    });
    const { vpp } = await a.start();
    const ipam = {
      type: "host-local",
      subnet: b.podCidrs[0],
      dataDir: "/run/lab/ipam",
      routes: [{ dst: "0.0.0.0/0" }],
    };
    const samples = await inTurns(
      31,
      () => timeAdd(a),
      () => timeAdd(b, `${REFERENCE}/ptp`, { type: "ptp", ipam }),
    );
    return [ratio(vpp ? `${work} (${vpp.ports})` : work, samples, "ms", { atMost: vpp ? 2 : 1 })];
  });
