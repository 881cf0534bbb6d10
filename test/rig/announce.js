import { spawnSync } from "node:child_process";

export const VPP_BINARY = spawnSync("sh", ["-c", "command -v vpp"], { encoding: "utf8" }).stdout.trim();
export const NO_VPP = "no vpp on PATH";

/** Runs once around all tests. */
export default function announce() {
  if (VPP_BINARY) return undefined;
  if (process.env.TAPWRIGHT_REQUIRE_VPP === "1") throw new Error(`TAPWRIGHT_REQUIRE_VPP=1, but there is ${NO_VPP}`);
  const shout = () => console.warn(`\n*** EVERY VPP TEST IS SKIPPED: ${NO_VPP}. Install VPP 26.06 to run them. ***\n`);
  shout();
  return shout;
}
