import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { VPP_PREFIX } from "./announce.js";
import { ROOT } from "./machine.js";

const IMAGE = "localhost/tapwright";
const CGROUP = `/tapwright-test-${process.pid}`;

/** Builds the shipped Containerfile into `storage`, on a base made here and with this computer's VPP. */
export async function buildImage(storage) {
  const script = `
    printf '[storage]\\ndriver = "overlay"\\ngraphroot = "%s"\\nrunroot = "%s"\\n' ${storage}/graph ${storage}/run >$CONTAINERS_STORAGE_CONF
    base=$(buildah from scratch)
    buildah add $base "$(sh ${ROOT}test/rig/base-image.sh)" /
    buildah commit --rm $base localhost/base
    cd ${VPP_PREFIX}; mkdir ${storage}/vpp
    cp -a --parents bin/vpp bin/vppctl lib/*/vpp_plugins lib/*/vpp_drivers lib/*/libsvm* lib/*/libvlib* lib/*/libvnet* lib/*/libvppinfra* ${storage}/vpp
    BASE=localhost/base VPP=${storage}/vpp sh ${ROOT}scripts/image.sh ${IMAGE} --isolation chroot --pull-never`;
  // In a mount namespace, so that no mount of buildah's outlives it.
  await promisify(execFile)("unshare", ["--mount", "sh", "-ec", script], {
    env: { ...process.env, CONTAINERS_STORAGE_CONF: `${storage}/storage.conf` },
    maxBuffer: 2 ** 26,
  });
}

/** The image, run by podman in a lab node's namespace with the DaemonSet's mounts. Its machine needs `cgroups`. */
export class NodeContainer {
  #node;
  #storage;

  static async prepare(node, storage, changes) {
    const container = new NodeContainer();
    container.#node = node;
    container.#storage = storage;
    await node.machine.sh(`
      mkdir -p ${node.runDir} /run/lab/etc /run/lab/cni/bin /run/lab/cni/conf
      mount --make-rshared /run`);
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
    const mounts = [
      `${this.#node.runDir}:/run/tapwright:rshared`,
      "/run/netns:/run/netns:rslave",
      "/run/lab/etc:/etc/tapwright:ro",
      "/run/lab/cni/bin:/host/opt/cni/bin",
      "/run/lab/cni/conf:/host/etc/cni/net.d",
    ].map((mount) => `--volume ${mount}`);
    const limits = `--ulimit nofile=4096:4096 --ulimit nproc=4096:4096 --pids-limit 0 --cgroup-parent ${CGROUP}`;
    await this.podman(
      `run --detach --name node --privileged --network ns:/run/netns/${this.#node.name} ${limits} ${mounts.join(" ")} ${IMAGE} ${argument}`,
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
