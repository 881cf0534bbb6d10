/** Container images, built without a registry on a base made from this computer's distribution, and cached. */
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync } from "node:fs";
import { CACHE, KUBERNETES, VPP_BINARY, VPP_PREFIX } from "./announce.js";
import { runBuildStep } from "./build-step.js";
import { ROOT } from "./machine.js";

const FOLDER = `${CACHE}/images`;

/** The name that the shipped manifests use. */
export const TAPWRIGHT_IMAGE = "localhost/tapwright:latest";
export const RELEASED_IMAGE = "localhost/tapwright:released";
export const PAUSE_IMAGE = "localhost/pause:latest";
export const TOOLS_IMAGE = "localhost/tools:latest";
export const COREDNS_IMAGE = "localhost/coredns:latest";

const FUNCTIONS = `
  printf '[storage]\\ndriver = "overlay"\\ngraphroot = "%s"\\nrunroot = "%s"\\n' $PWD/storage $PWD/run >$CONTAINERS_STORAGE_CONF
  # Makes sure of localhost/base.
  base() {
    buildah inspect --type image localhost/base >/dev/null 2>&1 && return
    container=$(buildah from scratch)
    buildah add $container "$(sh ${ROOT}test/rig/base-image.sh)" /
    buildah commit --rm $container localhost/base
  }`;

function contentOf(path) {
  if (!statSync(path).isDirectory()) return readFileSync(path);
  const names = readdirSync(path).sort();
  return Buffer.concat(names.flatMap((name) => [Buffer.from(name), contentOf(`${path}/${name}`)]));
}

/** Stands for a large program, which is not worth reading. */
export const stampOf = (path) => `${path} ${statSync(path).mtimeMs}`;

/**
 * Gives an archive of the images named in `tags`. `script` builds them, and runs only when it or `inputs` have
 * changed. It may keep an image as $image.
 */
export async function cachedImage({ name, tags, inputs = [], script }) {
  const hash = createHash("sha256").update(script);
  for (const input of inputs) hash.update(input);
  const archive = `${FOLDER}/${name}.${hash.digest("hex").slice(0, 16)}.tar`;
  if (existsSync(archive)) return archive;
  console.error(`Building the image ${name}.`);
  mkdirSync(FOLDER, { recursive: true });
  const whole = `
    [ ! -e ${archive} ] || exit 0
    ${FUNCTIONS}
    image=localhost/cached-${name}
    # An interrupted build may have left containers and files.
    buildah rm --all; rm -rf new.tar ${name}.*.tar
    mount -t tmpfs scratch $TMPDIR
    ${script}
    ${tags.map((tag) => `buildah push --disable-compression ${tag} oci:$TMPDIR/layout:${tag}`).join("\n")}
    tar -cf new.tar -C $TMPDIR/layout .
    buildah rmi --prune
    mv new.tar ${archive}`;
  mkdirSync(`${FOLDER}/scratch`, { recursive: true });
  const env = { ...process.env, CONTAINERS_STORAGE_CONF: `${FOLDER}/storage.conf`, TMPDIR: `${FOLDER}/scratch` };
  await runBuildStep(["sh", "-ec", whole], { lock: "lock", cwd: FOLDER, env });
  return archive;
}

/** The shipped Containerfile, with this computer's VPP or with none. `released` is the root of an earlier release. */
export function tapwrightImage({ vpp, released }) {
  const [root, tag] = released ? [released, RELEASED_IMAGE] : [ROOT, TAPWRIGHT_IMAGE];
  const libraries = "vpp_plugins vpp_drivers vpp_crypto_engines libsvm* libvlib* libvnet* libvppinfra*".replace(
    /\S+/g,
    "lib/*/$&",
  );
  const gather = `mkdir $TMPDIR/vpp; (cd ${VPP_PREFIX}; cp -a --parents bin/vpp bin/vppctl ${libraries} $TMPDIR/vpp)`;
  const shipped = ["dist", "config", "package.json", "scripts/image.sh"].map((path) => contentOf(root + path));
  return cachedImage({
    name: `${released ? "released" : "tapwright"}-${vpp ? "vpp" : "ebpf"}`,
    tags: [tag],
    inputs: [...shipped, vpp ? stampOf(VPP_BINARY) : ""],
    script: `
      base
      ${vpp ? gather : ""}
      BASE=localhost/base VPP=${vpp ? "$TMPDIR/vpp" : "none"} sh ${root}scripts/image.sh $image --isolation chroot --pull-never --layers
      buildah tag $image ${tag}`,
  });
}

/** An image of static programs. `prepare` runs in its root folder. */
function staticImage(name, tag, prepare, entrypoint, inputs) {
  const script = `
    container=$(buildah from scratch)
    (cd "$(buildah mount $container)"; mkdir -p bin etc; mkdir -m 1777 tmp; ${prepare})
    buildah config --env PATH=/bin --entrypoint '${JSON.stringify(entrypoint)}' $container
    buildah commit --rm $container ${tag}`;
  return cachedImage({ name, tags: [tag], inputs, script });
}

const BUSYBOX = 'cp "$(command -v busybox)" bin; chroot . /bin/busybox --install -s /bin';

/** What a cluster needs besides tapwright: the sandbox, CoreDNS, and BusyBox for the tests' workloads. */
export async function clusterImages() {
  const coredns = `${KUBERNETES}/coredns`;
  return [
    await staticImage("pause", PAUSE_IMAGE, BUSYBOX, ["/bin/sleep", "2147483647"]),
    await staticImage("tools", TOOLS_IMAGE, BUSYBOX, ["/bin/sh", "-c"]),
    await staticImage("coredns", COREDNS_IMAGE, `cp ${coredns} bin`, ["/bin/coredns"], [stampOf(coredns)]),
  ];
}
