/** The endpoints for probes and for Prometheus. */
import { createServer } from "node:http";
import type { Config } from "../model/settings.ts";
import type { Agent } from "./agent.ts";
import type { Log } from "./log.ts";

const MAX_CONNECTIONS = 64;
/** Scrapes that come closer together get the same answer. */
const SCRAPE_MS = 1000;

type Answer = [status: number, body: string, type?: string];

/** `current` gives no agent while the cluster's state is still awaited. Returns what stops serving. */
export function serveHttp({ address, port }: Config["http"], current: () => Agent | undefined, log: Log): () => void {
  if (port === 0) return () => {};
  let scrape: { at: number; text: Promise<string> } | undefined;
  const answer = async (path: string): Promise<Answer> => {
    const agent = current();
    // Killing an agent for being slow would take VPP with it. One that answers at all is alive.
    if (path === "/liveness") return [200, "OK"];
    if (path === "/readiness") return agent?.ready ? [200, "Ready"] : [503, "Not ready"];
    if (path !== "/metrics") return [404, "Try /liveness, /readiness or /metrics"];
    if (!agent) return [503, "Not ready"];
    if (!scrape || performance.now() - scrape.at > SCRAPE_MS)
      scrape = { at: performance.now(), text: agent.samples().then((samples) => agent.metrics.text(samples)) };
    return [200, await scrape.text, agent.metrics.contentType];
  };
  const server = createServer((request, response) => {
    void answer(request.url?.split("?")[0] ?? "")
      .catch((error: Error): Answer => [500, error.message])
      .then(([status, body, type = "text/plain"]) => response.writeHead(status, { "content-type": type }).end(body));
  });
  server.maxConnections = MAX_CONNECTIONS;
  server.setTimeout(30_000);
  server.on("error", (error) => log.warn(`no probes or metrics: ${error.message}. Set http.port.`));
  server.listen(port, address);
  return () => server.close().closeAllConnections();
}
