import { readdirSync } from "node:fs";
import { dirname } from "node:path";
import { describe } from "vitest";
import { NO_VPP, VPP_BINARY } from "./announce.js";
import { guestKernel } from "./guest.js";

/** Where VPP is installed, such as /usr. */
export const VPP_PREFIX = VPP_BINARY && dirname(dirname(VPP_BINARY));

export const describeWithVpp = (name, body) =>
  VPP_BINARY ? describe(name, body) : describe.skip(`${name} (${NO_VPP})`, body);

export function hasTcx(release) {
  const [major, minor] = release.split(".").map(Number);
  return major > 6 || (major === 6 && minor >= 6);
}

export const guestHasTcx = () => hasTcx(readdirSync(`${guestKernel()}/root/lib/modules`)[0]);
