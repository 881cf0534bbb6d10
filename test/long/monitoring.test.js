/** The shipped alert rules and dashboard, in a real Prometheus that scrapes a node of each dataplane. */
import { readFileSync } from "node:fs";
import { expect, it } from "vitest";
import { parse } from "yaml";
import { CHART_TOOLS } from "../rig/announce.js";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { ROOT } from "../rig/machine.js";
import { describeWithChartTools, describeWithVpp } from "../rig/requirements.js";

const FILES = `${ROOT}config/helm/tapwright/files`;
const SELECTOR = /\b(?:tapwright_\w+|up)(?:\{[^}]*\})?/g;

function shippedExpressions() {
  const { groups } = parse(readFileSync(`${FILES}/alerts.yaml`, "utf8"));
  const { panels } = JSON.parse(readFileSync(`${FILES}/dashboard.json`, "utf8"));
  const all = [...groups.flatMap(({ rules }) => rules), ...panels.flatMap(({ targets }) => targets)];
  return all.map(({ expr }) => expr.replaceAll("$node", ".*").replaceAll("$__rate_interval", "1m"));
}

function suite() {
  const build = labPerTest();

  it("ask only for series that exist, and an alert follows a refused config", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const [a] = await cluster(lab, ["vpp", "ebpf"], { http: { address: "::" } });
    const targets = lab.nodes.map(({ addresses }) => `${addresses[0]}:9474`);
    const config = {
      global: { scrape_interval: "1s", evaluation_interval: "1s" },
      rule_files: [`${FILES}/alerts.yaml`],
      scrape_configs: [{ job_name: "tapwright", static_configs: [{ targets }] }],
    };
    await lab.machine.call("write", { path: "/run/lab/prometheus.yaml", text: JSON.stringify(config) });
    const flags = ["--config.file=/run/lab/prometheus.yaml", "--storage.tsdb.path=/run/lab/series"];
    await lab.daemon("rtr", [`${CHART_TOOLS}/prometheus`, ...flags], "/run/lab/prometheus.log");
    /** Gives the series of each query. One that Prometheus cannot read is an error. */
    const query = async (...queries) => {
      const script = `import json, sys, urllib.parse, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ask = lambda text: json.load(opener.open("http://127.0.0.1:9090/api/v1/query?query=" + urllib.parse.quote(text)))
print(json.dumps([ask(text)["data"]["result"] for text in sys.argv[1:]]))`;
      const { stdout, stderr } = await lab.machine.run(["/usr/bin/python3", "-c", script, ...queries], { name: "rtr" });
      if (!stdout) throw new Error(stderr);
      return JSON.parse(stdout);
    };
    const expressions = shippedExpressions();
    const selectors = [...new Set(expressions.flatMap((text) => text.match(SELECTOR)))];
    expect(selectors.length).toBeGreaterThan(20);
    await a.reload({ maxPods: 9 });
    await lab.eventually(async () => {
      const found = await query(...selectors);
      expect(selectors.filter((_, position) => found[position].length === 0)).toEqual([]);
    }, 30);
    await query(...expressions);
    await lab.eventually(async () => {
      const [alerts] = await query("ALERTS");
      expect(alerts.map(({ metric }) => `${metric.alertname} ${metric.instance}`).sort()).toEqual([
        `TapwrightConfigRefused ${targets[0]}`,
        `TapwrightProblems ${targets[0]}`,
      ]);
    });
  });
}

describeWithVpp("with VPP", () => describeWithChartTools("the alerts and the dashboard", suite));
