import { spawnSync } from "node:child_process";
import { dirname } from "node:path";
import { describe } from "vitest";
import { NO_VPP, VPP_BINARY } from "./announce.js";

/** Where VPP is installed, such as /usr. */
export const VPP_PREFIX = VPP_BINARY && dirname(dirname(VPP_BINARY));

export const describeWithVpp = (name, body) =>
  VPP_BINARY ? describe(name, body) : describe.skip(`${name} (${NO_VPP})`, body);

export const succeeds = (...argv) => spawnSync(argv[0], argv.slice(1)).status === 0;
