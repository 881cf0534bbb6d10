import { readdirSync } from "node:fs";
import { describe } from "vitest";
import { CHART_TOOLS, KUBERNETES, NO_CHART_TOOLS, NO_KUBERNETES, NO_VPP, VPP_BINARY } from "./announce.js";
import { missingKubernetes } from "./cluster/requirements.js";
import { guestKernel } from "./guest.js";

/** Tests run in a shuffled order, so that none leans on another. This is for the few that are steps of one story. */
export const describeInOrder = (name, body) => describe(name, { shuffle: false }, body);

export const describeWithVpp = (name, body) =>
  VPP_BINARY ? describe(name, body) : describe.skip(`${name} (${NO_VPP})`, body);

export const describeWithKubernetes = (name, body) =>
  KUBERNETES ? describe(name, body) : describe.skip(`${name} (${NO_KUBERNETES})`, body);

export const describeWithChartTools = (name, body) =>
  CHART_TOOLS ? describe(name, body) : describe.skip(`${name} (${NO_CHART_TOOLS})`, body);

export const describeWithCluster = (name, body) =>
  missingKubernetes().length === 0 ? describe(name, body) : describe.skip(`${name} (${missingKubernetes()[0]})`, body);

export function hasTcx(release) {
  const [major, minor] = release.split(".").map(Number);
  return major > 6 || (major === 6 && minor >= 6);
}

export const guestHasTcx = () => hasTcx(readdirSync(`${guestKernel()}/root/lib/modules`)[0]);
