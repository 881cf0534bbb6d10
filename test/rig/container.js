import { writeFileSync } from "node:fs";
import { TAPWRIGHT_IMAGE as IMAGE } from "./images.js";

const CGROUP = `/tapwright-test-${process.pid}`;

/** The image, run by podman in a lab node's namespace with the DaemonSet's mounts. Its machine needs `cgroups`. */
export class NodeContainer {
  #node;
  #storage;

  /** `storage` is a folder for podman, into which the image is loaded from `archive` on first use. */
  static async prepare(node, { storage, archive }, changes) {
    const container = new NodeContainer();
    container.#node = node;
    container.#storage = storage;
    await node.machine.sh(`
      mkdir -p ${node.runDir} /run/lab/etc /run/lab/cni/bin /run/lab/cni/conf
      mount --make-rshared /run`);
    const settings = `[storage]\ndriver = "overlay"\ngraphroot = "${storage}/graph"\nrunroot = "${storage}/run"\n`;
    writeFileSync(`${storage}/storage.conf`, settings);
    if (!(await container.podman("images --quiet"))) await container.podman(`load --quiet --input ${archive}`);
    await container.configure(changes);
    return container;
  }

  async configure(changes) {
    const { config, machine } = await this.#node.configure(changes);
    await machine.call("write", {
      path: "/run/lab/etc/tapwright.yaml",
      text: JSON.stringify({ ...config, runDir: undefined }),
    });
  }

  podman(command) {
    const options = "--runtime runc --cgroup-manager cgroupfs --events-backend none";
    return this.#node.machine.sh(
      `CONTAINERS_STORAGE_CONF=${this.#storage}/storage.conf podman ${options} ${command} 2>&1`,
    );
  }

  async launch(argument = "") {
    await this.remove();
    // The plugin runs on the host, and is told the folders' paths there.
    const folders = "--env CNI_BIN_DIR=/run/lab/cni/bin --env CNI_CONF_DIR=/run/lab/cni/conf";
    const mounts = [
      `${this.#node.runDir}:/run/tapwright:rshared`,
      "/run/netns:/run/netns:rslave",
      "/run/lab/etc:/etc/tapwright:ro",
      "/run/lab/cni:/host/run/lab/cni",
    ].map((mount) => `--volume ${mount}`);
    const limits = `--ulimit nofile=4096:4096 --ulimit nproc=4096:4096 --pids-limit 0 --cgroup-parent ${CGROUP}`;
    await this.podman(
      `run --detach --name node --privileged --network ns:/run/netns/${this.#node.name} ${limits} ${folders} ${mounts.join(" ")} ${IMAGE} ${argument}`,
    );
  }

  async start(argument) {
    await this.launch(argument);
    return argument ? this.#node.machine.until(async () => (await this.log()).includes("is gone")) : this.ready();
  }

  ready(accept = () => true) {
    const attempt = async () => {
      const status = await this.#node.status();
      return status.ready && accept(status) && status;
    };
    return this.#node.machine.until(attempt, 30).catch(async (cause) => {
      throw new Error(`the container is not ready: ${await this.log()}`, { cause });
    });
  }

  exec(script) {
    return this.podman(`exec node bash -c '${script}'`);
  }

  log() {
    return this.podman("logs node");
  }

  /** `how` is stop or kill. Without it, the container is to end by itself. Gives the exit status. */
  async end(how) {
    if (how) await this.podman(`${how} node`);
    return Number(await this.podman("wait node"));
  }

  async remove() {
    await this.podman("rm --force --ignore --time 0 node");
    const { machine } = this.#node;
    const emptied = `for top in /sys/fs/cgroup${CGROUP} /sys/fs/cgroup/*${CGROUP}; do [ ! -d $top ] || find $top -depth -type d -delete; done; echo gone`;
    await machine.until(() => machine.sh(emptied));
  }
}
