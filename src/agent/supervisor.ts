/** Gets a dataplane running and, when it cannot, leaves the host as it was. */
import type { Host } from "../linux/host.ts";
import type { Config } from "../model/config.ts";
import { requireFit } from "./choice.ts";
import type { Dataplane, Surroundings } from "./dataplane.ts";
import { openVpp, recoverVpp, releaseVpp } from "./vpp-lifecycle.ts";

export class Supervisor {
  reason = "starting";
  readonly #host: Host;
  readonly #surroundings: Surroundings;

  constructor(host: Host, surroundings: Surroundings) {
    this.#host = host;
    this.#surroundings = surroundings;
  }

  async open<T>(
    config: Config,
    _lostBecause: string | undefined,
    start: (dataplane: Dataplane) => Promise<T>,
  ): Promise<T> {
    const { paths, log } = this.#surroundings;
    await recoverVpp(config, paths, log);
    this.#host.refresh(true);
    await requireFit(config, paths, this.#host);
    const dataplane = await openVpp(config, this.#host, this.#surroundings);
    this.reason = "VPP can run";
    try {
      return await start(dataplane);
    } catch (error) {
      dataplane.close();
      throw error;
    }
  }

  async stop(dataplane: Dataplane | undefined): Promise<void> {
    dataplane?.close();
    await releaseVpp(this.#surroundings.paths, this.#surroundings.log);
  }
}
