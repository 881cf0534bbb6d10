/** npm run bench -- [--json] [--chart FILE] [GROUP...] */
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { cpus, release } from "node:os";
import { parseArgs } from "node:util";
import { KUBERNETES, NO_KUBERNETES, NO_VPP, VPP_BINARY } from "../test/rig/announce.js";
import { api } from "./api.js";
import { chart } from "./chart.js";
import { cni } from "./cni.js";
import { firstPacketClocks, flowClocks, workerClocks } from "./flow-clocks.js";
import { flowHistory } from "./flow-history.js";
import { kubeProxy, kubeProxyPackets } from "./kube-proxy.js";
import { converging, ebpfSinceRelease, podOutages } from "./last-release.js";
import { intervalOfMedian, median } from "./measure.js";
import { memif, memifNetwork } from "./memif.js";
import { mirror } from "./mirror.js";
import { names } from "./names.js";
import { managed, manyRoutes, outages, replacement } from "./outages.js";
import { direct, overlay } from "./overlay.js";
import { overlayClocks } from "./overlay-clocks.js";
import { directVpp, wireguard } from "./paths.js";
import { policy, widePolicies } from "./policy.js";
import { scale } from "./scale.js";
import { services } from "./services.js";
import { handMade, overlayVpp } from "./vpp-path.js";

const GROUPS = {
  "vpp-api": api,
  "vpp-overlay": overlayVpp,
  "ebpf-overlay": overlay,
  "ebpf-direct": direct,
  "kube-proxy": kubeProxy,
  "kube-proxy-packets": kubeProxyPackets,
  "ebpf-policy": () => policy("ebpf"),
  "vpp-policy": () => policy("vpp"),
  "ebpf-wide-policy": () => widePolicies("ebpf"),
  "vpp-wide-policy": () => widePolicies("vpp"),
  "vpp-flows": flowClocks,
  "vpp-first-packet": firstPacketClocks,
  "vpp-tunnel": overlayClocks,
  "vpp-direct": directVpp,
  "vpp-wireguard": wireguard,
  "vpp-memif": memif,
  "vpp-network": memifNetwork,
  "ebpf-names": () => names("ebpf"),
  "vpp-names": () => names("vpp"),
  "ebpf-history": () => flowHistory("ebpf"),
  "vpp-history": () => flowHistory("vpp"),
  "ebpf-since-release": ebpfSinceRelease,
  "vpp-workers": workerClocks,
  "vpp-pod-outages": podOutages,
  "vpp-converging": converging,
  "ebpf-services": () => services("ebpf"),
  "vpp-services": () => services("vpp"),
  "vpp-by-hand": handMade,
  "ebpf-cni": () => cni("ebpf"),
  "vpp-cni": () => cni("vpp"),
  "vpp-mirror": mirror,
  "vpp-outages": outages,
  "vpp-routes": manyRoutes,
  "vpp-manager": managed,
  "vpp-container": replacement,
  scale,
};

/** These are the rows that the README's chart shows. */
const HEADLINE = /kube-proxy|Linux bridge|TCP through the overlay(?!, IPv6)|100,000 flows/;

function summarise({ samples, atMost, atLeast, ...row }) {
  if (!samples) return row;
  const middle = median(samples);
  const target = atMost ? `<= ${atMost}` : atLeast ? `>= ${atLeast}` : undefined;
  const met = target && (atMost ? middle <= atMost : middle >= atLeast);
  return { ...row, median: middle, ...intervalOfMedian(samples), target, met };
}

function line({ work, skipped, unit, median: middle, low, high, target, met, note = "" }) {
  if (skipped) return `${work.padEnd(66)} skipped: ${skipped}`;
  const spread = low === high ? "" : ` (${low.toFixed(2)} to ${high.toFixed(2)})`;
  const verdict = target ? `  target ${target}: ${met ? "met" : "MISSED"}` : "";
  return `${work.padEnd(66)} ${middle.toFixed(2)}${unit}${spread}${verdict}  ${note}`;
}

const { values, positionals } = parseArgs({
  options: { json: { type: "boolean" }, chart: { type: "string" } },
  allowPositionals: true,
});
if (positionals.some((name) => !Object.hasOwn(GROUPS, name))) {
  console.error(`The groups are ${Object.keys(GROUPS).join(", ")}.`);
  process.exit(2);
}
const vpp = VPP_BINARY && execFileSync(VPP_BINARY, ["--version"], { encoding: "utf8" }).split(" built")[0].trim();
const machine = { cpu: cpus()[0].model, cores: cpus().length, kernel: release(), vpp };
const rows = [];
if (!values.json) console.log(`${machine.cores} x ${machine.cpu}, Linux ${machine.kernel}, ${vpp ?? NO_VPP}`);
for (const work of positionals.length > 0 ? positionals : Object.keys(GROUPS)) {
  const skipped =
    (work.startsWith("vpp") && !vpp && NO_VPP) ||
    (/scale|kube-proxy|policy|names|first-packet/.test(work) && !KUBERNETES && NO_KUBERNETES);
  const found = (skipped ? [{ work, skipped }] : await GROUPS[work]()).map(summarise);
  if (!values.json) for (const row of found) console.log(line(row));
  rows.push(...found);
}
if (values.json) console.log(JSON.stringify({ machine, rows }));
if (values.chart) writeFileSync(values.chart, chart(rows.filter(({ work, target }) => target && HEADLINE.test(work))));
