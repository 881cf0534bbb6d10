/** The kernel's side is in test/guest, since not every machine's kernel has WireGuard. */
import { expect, it } from "vitest";
import { labPerTest, namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { wireguardSuite } from "../suites/wireguard.js";

describeWithVpp("between two VPP nodes", () => wireguardSuite(namespaces, ["vpp", "vpp"]));

describeWithVpp("a VPP without a crypto engine", () => {
  const build = labPerTest();

  it("is refused for WireGuard by name, before the NIC is touched", async () => {
    const { a } = await build();
    const extraConfig = "crypto-engines { default { disable } }";
    await a.configure({ wireguard: { enabled: true }, vpp: { extraConfig } });
    expect(await a.json("check")).toMatchObject({
      ok: false,
      problems: [expect.stringContaining("vpp-crypto-engines")],
    });
  });
});
