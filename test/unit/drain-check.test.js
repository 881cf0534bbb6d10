/** A VPP that frees each backend's record does not exist yet. lab/service-clients has the one that loses them. */
import { expect, it } from "vitest";
import { DrainCheck } from "../../src/service/vpp-translations.ts";
import { VppError } from "../../vpp-api/index.ts";

it("names what a VPP loses that keeps no entry for a drained backend, and asks only once", async () => {
  let lookups = 0;
  const api = {
    cnat_translation_update: async () => ({ id: 0 }),
    async ip_route_lookup_v2() {
      lookups++;
      throw new VppError("ip_route_lookup_v2", -6);
    },
  };
  const check = new DrainCheck({ api });
  expect(check.warnings).toEqual([]);
  await Promise.all([check.run(), check.run()]);
  expect(check.warnings).toEqual([expect.stringContaining("ends the TCP connections to a backend")]);
  expect(lookups).toBe(2);
});

it("asks again after VPP has failed to answer", async () => {
  const answers = [() => Promise.reject(new Error("no answer")), () => Promise.resolve({})];
  const check = new DrainCheck({ api: { ip_route_lookup_v2: () => answers.shift()() } });
  await expect(check.run()).rejects.toThrow("no answer");
  await check.run();
  expect([answers, check.warnings]).toEqual([[], []]);
});
