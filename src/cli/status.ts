/** `tapwright status` prints what the agent says of the node: a summary, or one of its lists. */
import { ask } from "../linux/unix-socket.ts";
import { RunPaths } from "../model/paths.ts";
import { runDirOf } from "./run-dir.ts";
import { table } from "./table.ts";

interface PodRow {
  namespace?: string;
  name?: string;
  containerId: string;
  ifName: string;
  addresses: string[];
  isolated?: Record<string, string[]>;
  denied?: Record<string, number>;
}

interface ServiceRow {
  name: string;
  clusterIPs: string[];
  ports: { protocol: string; port: number; nodePort?: number; backends: number }[];
}

export interface Report {
  ready: boolean;
  reason: string;
  uplinks?: { name: string; driver: string; mac: string; mtu: number }[];
  drops?: Record<string, number>;
  pods?: PodRow[];
  services?: ServiceRow[];
  peers?: { name: string; address: string; path?: string; podCidrs: string[] }[];
  problems?: string[];
  warnings?: string[];
}

/** The summary has at most this many problems, and as many warnings. */
const SHOWN = 3;

const LISTS = {
  pods: ({ pods = [] }: Report): string =>
    table(
      ["POD", "ADDRESSES", "ISOLATED", "DENIED IN", "DENIED OUT"],
      pods.map(({ namespace, name, containerId, ifName, addresses, isolated = {}, denied }) => [
        name ? `${namespace}/${name}` : `${containerId}/${ifName}`,
        addresses.join(","),
        Object.keys(isolated).join(","),
        String(denied?.ingress ?? ""),
        String(denied?.egress ?? ""),
      ]),
    ),
  services: ({ services = [] }: Report): string =>
    table(
      ["SERVICE", "CLUSTER IPS", "PORT", "NODE PORT", "BACKENDS"],
      services.flatMap(({ name, clusterIPs, ports }) =>
        ports.map(({ protocol, port, nodePort, backends }) => [
          name,
          clusterIPs.join(","),
          `${port}/${protocol}`,
          String(nodePort ?? ""),
          String(backends),
        ]),
      ),
    ),
  peers: ({ peers = [] }: Report): string =>
    table(
      ["PEER", "ADDRESS", "PATH", "POD RANGES"],
      peers.map(({ name, address, path = "", podCidrs }) => [name, address, path, podCidrs.join(",")]),
    ),
};

export type List = keyof typeof LISTS;

export async function reportOf({ control }: RunPaths): Promise<Report> {
  const absent = (reason: string): string => JSON.stringify({ ready: false, dataplane: null, reason });
  const answer = await ask(control, "status").catch((error: Error) => absent(error.message));
  return JSON.parse(answer ?? absent(`no agent is running at ${control}`)) as Report;
}

/** The long lists become counts, and the drops that have not happened are left out. */
function summaryOf(report: Report): object {
  const { pods, services, peers, drops, problems, warnings } = report;
  const first = (lines: string[] | undefined): string[] | undefined =>
    lines && lines.length > SHOWN
      ? [...lines.slice(0, SHOWN), `and ${lines.length - SHOWN} more, which --all lists`]
      : lines;
  return {
    ...report,
    pods: pods?.length,
    services: services?.length,
    peers: peers?.length,
    drops: drops && Object.fromEntries(Object.entries(drops).filter(([, count]) => count > 0)),
    problems: first(problems),
    warnings: first(warnings),
  };
}

/** Either form is YAML. In the summary, each mapping takes one line. */
async function textOf(report: Report, all: boolean): Promise<string> {
  const { Document, visit } = await import("yaml");
  const document = new Document(all ? report : summaryOf(report));
  visit(document, {
    Map(_key, map) {
      map.flow = !all && map !== document.contents;
    },
  });
  return document.toString({ lineWidth: 0 }).trimEnd();
}

export async function status(
  file: string,
  json: boolean,
  { list, all = false }: { list?: List | undefined; all?: boolean } = {},
): Promise<number> {
  const report = await reportOf(new RunPaths(await runDirOf(file)));
  if (list && !report[list]) throw new Error(report.reason);
  if (list) console.log(json ? JSON.stringify({ [list]: report[list] }) : LISTS[list](report));
  else console.log(json ? JSON.stringify(report) : await textOf(report, all));
  return report.ready ? 0 : 1;
}
