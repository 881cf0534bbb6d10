import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { dirname } from "node:path";

const { PATH, TAPWRIGHT_CACHE, XDG_CACHE_HOME = `${homedir()}/.cache` } = process.env;
export const folderWith = (folders, ...programs) =>
  folders.find((folder) => programs.every((program) => existsSync(`${folder}/${program}`)));

export const CACHE = TAPWRIGHT_CACHE ?? `${XDG_CACHE_HOME}/tapwright`;
export const VPP_BINARY = folderWith(PATH.split(":"), "vpp")?.concat("/vpp");
/** Where VPP is installed, such as /usr. */
export const VPP_PREFIX = VPP_BINARY && dirname(dirname(VPP_BINARY));
export const NO_VPP = "no vpp on PATH";
/** The folder of its programs. */
export const KUBERNETES = folderWith(
  [`${CACHE}/kubernetes/bin`, ...PATH.split(":")],
  "kube-apiserver",
  "etcd",
  "kubectl",
);
export const NO_KUBERNETES = "no kube-apiserver, etcd and kubectl";
/** The folder of helm and prometheus. */
export const CHART_TOOLS = folderWith([`${CACHE}/charts/bin`, ...PATH.split(":")], "helm", "prometheus");
export const NO_CHART_TOOLS = "no helm and prometheus";

/** Runs once around all tests. */
export default function announce() {
  if (!VPP_BINARY && process.env.TAPWRIGHT_REQUIRE_VPP === "1")
    throw new Error(`TAPWRIGHT_REQUIRE_VPP=1, but there is ${NO_VPP}`);
  const shout = () => {
    if (!VPP_BINARY) console.warn(`\n*** EVERY VPP TEST IS SKIPPED: ${NO_VPP}. Install VPP 26.06 to run them. ***\n`);
    if (!KUBERNETES)
      console.warn(
        `\n*** EVERY KUBERNETES TEST IS SKIPPED: ${NO_KUBERNETES}. With micromamba on PATH, npm test fetches them. ***\n`,
      );
  };
  shout();
  return shout;
}
