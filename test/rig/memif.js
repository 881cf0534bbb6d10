/** A second VPP as the application of a pod with a memif port, set up by the shipped example. */
import { readFileSync } from "node:fs";
import { parseAllDocuments } from "yaml";
import { ROOT } from "./machine.js";

const [configMap, example] = parseAllDocuments(readFileSync(`${ROOT}config/examples/memif-pod.yaml`, "utf8")).map(
  (document) => document.toJS(),
);

export const EXAMPLE_ANNOTATIONS = example.metadata.annotations;

/** The CNI config with which containerd hands over a pod's annotations. */
export const annotated = (annotations) => ({ runtimeConfig: { "io.kubernetes.cri.pod-annotations": annotations } });

/** Resolves once the application is connected. `commands` stands in for the example's, and `startup` adds to its own. */
export async function startApplication(lab, pod, { commands = configMap.data.commands, startup = "" } = {}) {
  const { machine } = lab;
  const folder = `/run/lab/${pod.name}`;
  const apart = `api-segment { prefix ${pod.name} } statseg { socket-name ${folder}/stats.sock }`;
  const text = configMap.data["startup.conf"]
    .replaceAll("/run/vpp", folder)
    .replace("nodaemon", `nodaemon runtime-dir ${folder}`);
  await machine.call("write", { path: `${folder}/startup.conf`, text: `${text}\n${apart}\n${startup}` });
  await machine.call("write", { path: `${folder}/commands`, text: commands.replaceAll("POD_IP", pod.addresses[0]) });
  const pid = await lab.daemon(pod.name, ["vpp", "-c", `${folder}/startup.conf`], `${folder}/log`);
  const vppctl = async (command) => (await machine.sh(`vppctl -s ${folder}/cli.sock ${command}`)).replaceAll("\r", "");
  const connected = () => machine.until(async () => /flags.* connected/.test(await vppctl("show memif")), 20);
  await connected();
  return {
    vppctl,
    connected,
    signal: (signal) => machine.call("kill", { pid, signal }),
    received: async () => Number(/\bip4 +(\d+)/.exec(await vppctl("show interface memif1/0"))?.[1] ?? 0),
    /** Sends UDP datagrams out of the memif. */
    async send({ from = pod.addresses[0], to, port, count = 5 }) {
      const stream = `packet-generator new { name s limit ${count} node ip4-input interface memif1/0 size 100-100 data { UDP: ${from} -> ${to} UDP: 4444 -> ${port} incrementing 72 } }`;
      await vppctl(`'${stream}'`);
      await vppctl("packet-generator enable-stream s");
      await machine.until(async () => !/\bYes\b/.test(await vppctl("show packet-generator")));
      await vppctl("packet-generator delete s");
    },
  };
}
