import { expect, it } from "vitest";
import { refusesOptionalKeys, withoutOptionalKeys } from "../../src/vpp/features.ts";

it.each([
  ["cnat_config: unknown input ' session-max 262144 session-cl...'", true],
  ["vlib_call_all_config_functions: unknown input `cnat  session-max 262144 sessi...'", true],
  ["vlib_call_all_config_functions: unknown input `cpus  workers 1'", false],
])("tells from VPP's last words, %s, whether to start it without the optional keys", (lastWords, expected) =>
  expect(refusesOptionalKeys(lastWords)).toBe(expected),
);

it("leaves the other sections of the startup file", () =>
  expect(withoutOptionalKeys("cpu { workers 1 }\ncnat { session-max 9 tcp-max-age 9 }\n")).toBe(
    "cpu { workers 1 }\n\n",
  ));
