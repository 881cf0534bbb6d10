import { execFile } from "node:child_process";
import { promisify } from "node:util";

/**
 * Runs a build that may take long, and gives its output. It has mount and pid namespaces of its own, and is killed
 * when this process ends, so none of its processes or mounts outlives an interruption. `lock` is a file to hold.
 */
export async function runBuildStep(argv, { lock, ...options } = {}) {
  const held = lock ? ["flock", "--no-fork", lock] : [];
  const isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];
  const whole = ["--pdeathsig", "KILL", ...held, ...isolated, ...argv];
  const { stdout } = await promisify(execFile)("setpriv", whole, { maxBuffer: 2 ** 26, ...options }).catch((cause) => {
    throw new Error(`a build failed:\n${cause.stderr?.slice(-2000)}`, { cause });
  });
  return stdout;
}
