/** GET requests to the API server. */
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import type { IncomingMessage } from "node:http";
import type { RequestOptions } from "node:https";
import { isIPv6 } from "node:net";
import { text } from "node:stream/consumers";
import { Problems } from "../model/problems.ts";
import type { Settings } from "../model/settings.ts";

const SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount";
const KEEP_ALIVE_MS = 30_000;

interface Access {
  readonly server: string;
  /** Returns the credentials as they are now, since tokens are rotated. */
  options(): Promise<RequestOptions>;
}

export class ApiError extends Error {
  readonly status: number;

  constructor(status: number, message: string) {
    super(`HTTP ${status}: ${message}`);
    this.status = status;
  }
}

function asServiceAccount(server: string | undefined): Access {
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port = "443" } = process.env;
  if (!host) throw new Problems(["kubernetes: this is no pod of a cluster. Set kubernetes.kubeconfig."]);
  return {
    server: server ?? `https://${isIPv6(host) ? `[${host}]` : host}:${port}`,
    async options() {
      const token = await readFile(`${SERVICE_ACCOUNT}/token`, "utf8");
      return { ca: await readFile(`${SERVICE_ACCOUNT}/ca.crt`), headers: { authorization: `Bearer ${token.trim()}` } };
    },
  };
}

/** The library knows every way in which a kubeconfig can log in. It takes 70 MB and a second, so a pod goes without. */
async function byKubeconfig(file: string, server: string | undefined): Promise<Access> {
  const config = new (await import("@kubernetes/client-node")).KubeConfig();
  config.loadFromFile(file);
  if (server) config.clusters = config.clusters.map((cluster) => ({ ...cluster, server }));
  return {
    server: config.getCurrentCluster()?.server ?? "",
    async options() {
      const options: RequestOptions = { headers: {} };
      await config.applyToHTTPSOptions(options);
      return options;
    },
  };
}

export class ApiClient {
  readonly server: string;
  readonly #access: Access;

  private constructor(access: Access) {
    this.server = access.server.replace(/\/+$/, "");
    this.#access = access;
  }

  static async open({ kubeconfig, server }: NonNullable<Settings["kubernetes"]>): Promise<ApiClient> {
    const file = kubeconfig ?? process.env.KUBECONFIG;
    return new ApiClient(file ? await byKubeconfig(file, server) : asServiceAccount(server));
  }

  /** Resolves once the answer's head has come, and throws `ApiError` unless it says 200. */
  async get(path: string, query: Record<string, string>, signal: AbortSignal): Promise<IncomingMessage> {
    const url = new URL(`${this.server}${path}?${new URLSearchParams(query).toString()}`);
    const { get } = await (url.protocol === "http:" ? import("node:http") : import("node:https"));
    const request = get(url, { ...(await this.#access.options()), signal });
    const [response] = (await once(request, "response")) as [IncomingMessage];
    // From here on the response reports what goes wrong.
    request.on("error", () => {});
    response.socket.setKeepAlive(true, KEEP_ALIVE_MS);
    if (response.statusCode !== 200) throw new ApiError(response.statusCode ?? 0, await text(response));
    return response;
  }
}
