/** Virtual functions of an emulated igb. VPP has no driver of its own for them, so `avf` runs only as far as the binding. */
import { spawnSync } from "node:child_process";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { bootGuest } from "../rig/guest.js";
import { ROOT } from "../rig/machine.js";
import { CLI } from "../rig/node.js";
import { IOMMU, IOMMU_OPTIONS } from "../rig/pci-guest.js";

const hasIgb = spawnSync("qemu-system-x86_64", ["-device", "igb,help"], { encoding: "utf8" }).stdout?.includes("mac=");
const NIC = [
  ["-device", "pcie-root-port,id=bridge0", "-netdev", "hubport,id=cable,hubid=0"],
  ["-device", "igb,bus=bridge0,netdev=cable,mac=52:54:00:00:00:01"],
].flat();

describe.skipIf(!hasIgb)("a NIC with SR-IOV (it needs QEMU 8 or later)", () => {
  let machine;
  const setCount = (count) =>
    machine.sh(`for count in 0 ${count}; do echo $count >/sys/class/net/uplink0/device/sriov_numvfs; done`);
  const makeFunction = async (number) =>
    JSON.parse(await machine.sh(`${process.execPath} ${ROOT}test/rig/make-function.js ${number}`));
  beforeAll(async () => {
    machine = await bootGuest([...IOMMU, ...NIC], IOMMU_OPTIONS);
    await machine.sh("modprobe -a igb igbvf vfio-pci; ip link set eth0 name uplink0 up");
  });
  afterAll(() => machine?.stop());

  it("makes a function, gives it the NIC's MAC, binds it, and removes it again", async () => {
    await setCount(0);
    const { before, during, after, errors } = await makeFunction(0);
    expect(during).toMatchObject({
      count: "1",
      driver: "vfio-pci",
      functions: [{ address: "52:54:00:00:00:01", trust: true, spoofchk: false }],
    });
    expect([after, errors]).toEqual([before, []]);
  });

  it("borrows a function that is there, and leaves it as it was", async () => {
    await setCount(2);
    const { before, during, after, errors } = await makeFunction(1);
    expect([before.driver, during.driver, during.functions[0]]).toEqual(["igbvf", "vfio-pci", before.functions[0]]);
    expect([after, errors]).toEqual([before, []]);
  });

  it("refuses to unbind a NIC that has functions", async () => {
    await setCount(2);
    const config = { node: "a", dataplane: "vpp", uplinks: [{ name: "uplink0", driver: "dpdk" }] };
    await machine.call("write", { path: "/run/config.yaml", text: JSON.stringify(config) });
    expect(await machine.run([process.execPath, CLI, "check", "-c", "/run/config.yaml"])).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("has 2 virtual functions, which unbinding it would remove"),
    });
  });
});
