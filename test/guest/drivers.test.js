import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { bootPciGuest, cabled } from "../rig/pci-guest.js";
import { describeWithVpp } from "../rig/requirements.js";

const prepared = "modprobe -a vfio-pci uio_pci_generic; sysctl -qw vm.nr_hugepages=128";

function guestWith(options) {
  let guest;
  const build = labPerTest(async () => (guest = await bootPciGuest(options)));
  return (model) => cabled(guest, build, model);
}

const UNSAFE = { name: "eth0", unsafeNoIommu: true, pciDriver: "uio_pci_generic" };

/** Runs under `auto`, and expects it to end up with `driver`. */
async function carriesTraffic({ lab, a, machine, bound, state }, driver, binding) {
  await machine.sh(prepared);
  const before = await state();
  await a.configure({ uplinks: [UNSAFE] });
  expect((await a.start()).uplinks, await a.log()).toMatchObject([{ driver }]);
  expect(await bound()).toBe(binding);
  const pod = await a.addPod("pod");
  for (const family of [0, 1])
    for (const sink of [a, pod]) await lab.tcp("ext", sink.name, sink.addresses[family], 500_000);
  const frames = await lab.capture("rtr", "eth0");
  await a.sh("arping -c 1 -U -I eth0 192.168.0.1");
  expect((await frames()).some((frame) => frame.toString("hex", 28, 32) === frame.toString("hex", 38, 42))).toBe(true);
  expect(await a.stop()).toBe(0);
  await lab.eventually(async () => expect(await state()).toEqual(before), 3);
}

describeWithVpp("PCI NICs behind an IOMMU", () => {
  const cabledTo = guestWith({ iommu: true, cpus: 3 });

  it("names what DPDK lacks, before the NIC is unbound", async () => {
    const { a, machine, address, bound } = await cabledTo("twin");
    await a.configure({ uplinks: [{ match: { pci: address }, driver: "dpdk" }] });
    await a.spawn();
    expect(await a.exit()).toBe(1);
    for (const remedy of ["modprobe vfio-pci", "vm.nr_hugepages", "IOMMU group with 0000:00:12.1 (e1000)"])
      expect(await a.log()).toContain(remedy);
    expect([await bound(), await machine.sh(`ls ${a.runDir}`)]).toEqual([
      "e1000\n(null)\n",
      expect.not.stringContaining("takeover"),
    ]);
  });

  it("serves by DPDK with a worker, under a manager that is confined as a pod is", async () => {
    const { lab, a, machine, bound, state } = await cabledTo("e1000");
    const pod = "/sys/fs/cgroup/pod";
    await machine.sh(`${prepared}; mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
      echo +cpuset +hugetlb >/sys/fs/cgroup/cgroup.subtree_control
      mkdir -p ${pod}; echo 1-2 >${pod}/cpuset.cpus; echo 0 >${pod}/hugetlb.2MB.max`);
    await a.sh("ethtool -K eth0 gro off");
    const before = await state();
    // This way into the namespace keeps the mount of the cgroups.
    a.enter = ["nsenter", "--net=/run/netns/a"];
    // DPDK offers this NIC's second transmit queue to the worker, and QEMU's model has only one.
    const uplinks = [{ name: "eth0", driver: "dpdk", txQueues: 1 }];
    await a.configure({ uplinks, vpp: { manager: "external", workers: 1 } });
    await machine.sh(`echo ${await a.startManager()} >${pod}/cgroup.procs`);
    const { code, stdout } = await a.cli("check");
    expect([code, stdout]).toEqual([1, expect.stringContaining("the cgroup of VPP allows 0")]);
    await machine.sh(`echo ${/hugepages-2Mi: (\d+)Mi/.exec(stdout)[1]}M >${pod}/hugetlb.2MB.max`);

    const first = await a.start();
    const { addresses } = await a.addPod("pod");
    const expectServed = async () => {
      await lab.until(() => lab.pings("a", Lab.EXT[0]));
      await lab.tcp("ext", "a", a.addresses[0], 300_000);
      await lab.tcp("ext", "pod", addresses[0], 300_000);
      expect(await a.vppctl("show threads")).toMatch(
        /vpp_main +\d+ +\S+ \S+ +1 .*vpp_wk_0 +workers +\d+ +\S+ \S+ +2 /s,
      );
      expect(Number(await machine.sh(`cat ${pod}/hugetlb.2MB.current`))).toBeGreaterThan(0);
    };
    expect([first.uplinks[0].driver, await bound()]).toEqual(["dpdk", "vfio-pci\nvfio-pci\n"]);
    await expectServed();
    await a.signal("KILL", first.vpp.pid);
    await a.ready(({ vpp }) => vpp.pid !== first.vpp.pid);
    await expectServed();
    // Now only the guard is left to give the NIC back.
    for (const pid of [a.pid, ...a.managers, ...(await a.vppPids())]) await a.signal("KILL", pid);
    await lab.eventually(async () => expect(await state()).toEqual(before), 10);
    await lab.until(() => lab.pings("a", Lab.EXT[0]));
  });
});

describeWithVpp("PCI NICs without an IOMMU", () => {
  const cabledTo = guestWith({ iommu: false });

  it("names the lack, and takes a virtio NIC with VPP's own driver once that is allowed", async () => {
    const cable = await cabledTo("virtio");
    await cable.machine.sh(prepared);
    await cable.a.configure({ uplinks: [{ name: "eth0", driver: "dpdk" }] });
    expect(await cable.a.cli("check")).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("no IOMMU group for 0000:00:13.0"),
    });
    await carriesTraffic(cable, "virtio", "uio_pci_generic\nuio_pci_generic\n");
  });

  // It needs MSI-X, and so vfio's no-IOMMU mode, which the distribution's kernel lacks.
  it("goes on to the next drivers when VPP's own refuses a vmxnet3 NIC", async () => {
    const cable = await cabledTo("vmxnet3");
    await carriesTraffic(cable, "af_packet", "vmxnet3\n(null)\n");
    expect(await cable.a.log()).toMatch(
      /vmxnet3 failed, so the next driver is tried: .*vmxnet3_create.*VPP's log ends/,
    );
  });
});
