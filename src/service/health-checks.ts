/** Answers a load balancer that asks, on a service's `healthCheckNodePort`, whether to send this node its clients. */
import { createServer, type Server } from "node:http";

const IDLE_MS = 5000;
const MAX_CONNECTIONS = 256;

export interface Standing {
  /** The number of the service's ready backends on this node. */
  readonly backends: number;
  /** Whether the node passes traffic. */
  readonly isReady: boolean;
}

interface Listener {
  readonly server: Server;
  service: string;
  failure?: string;
}

export class HealthChecks {
  readonly #listeners = new Map<number, Listener>();
  readonly #standing: (service: string) => Standing;

  constructor(standing: (service: string) => Standing) {
    this.#standing = standing;
  }

  get problems(): string[] {
    return [...this.#listeners].flatMap(([port, { service, failure }]) =>
      failure ? `service ${service}: cannot answer health checks on port ${port}: ${failure}` : [],
    );
  }

  /** `wanted` has the port of each service that has one. With `retry`, ports that could not be opened are tried again. */
  update(wanted: ReadonlyMap<string, number>, retry = false): void {
    const byPort = new Map(Array.from(wanted, ([service, port]) => [port, service]));
    for (const [port, { server }] of this.#listeners) {
      if (byPort.has(port)) continue;
      server.close().closeAllConnections();
      this.#listeners.delete(port);
    }
    for (const [port, service] of byPort) {
      const listener = this.#listeners.get(port) ?? this.#open(port, service);
      listener.service = service;
      if (retry && listener.failure) listener.server.listen(port);
    }
  }

  #open(port: number, service: string): Listener {
    const server = createServer((_, response) => {
      const { backends, isReady } = this.#standing(listener.service);
      const [name, namespace = ""] = listener.service.split("/").toReversed();
      // These are the body and the header that kube-proxy sends, which balancers read.
      const body = { service: { namespace, name }, localEndpoints: backends, serviceProxyHealthy: isReady };
      const headers = { "content-type": "application/json", "x-load-balancing-endpoint-weight": backends };
      response.writeHead(backends > 0 && isReady ? 200 : 503, headers).end(JSON.stringify(body));
    });
    const listener: Listener = { server, service };
    server.maxConnections = MAX_CONNECTIONS;
    server.setTimeout(IDLE_MS);
    server.on("listening", () => delete listener.failure);
    server.on("error", ({ message }) => {
      listener.failure = message;
    });
    server.listen(port);
    this.#listeners.set(port, listener);
    return listener;
  }
}
