/** Each release of Linux has a verifier of its own, and a later one may refuse what an earlier one took. */
import { expect, it, onTestFinished } from "vitest";
import { bootGuest } from "../rig/guest.js";
import { ROOT } from "../rig/machine.js";

const LOAD = `
  const { BpfObject } = await import("${ROOT}dist/src/ebpf/object.js");
  await new BpfObject().load({ fragments: { enabled: true, entries: 64 }, maxFlows: 1000 });`;

it("loads all of the datapath on Debian 13's Linux 6.12", async () => {
  const machine = await bootGuest([], "", { release: "trixie" });
  onTestFinished(() => machine.stop());
  const { code, stderr } = await machine.run([process.execPath, "--input-type=module", "--eval", LOAD]);
  expect(code, stderr).toBe(0);
});
