import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { CLI } from "../rig/node.js";
import { describeWithVpp } from "../rig/requirements.js";

/** Each NIC under test shares a hub with an e1000 that stands for the switch's port. */
const NICS = {
  e1000: ["0000:00:10.0", "e1000,addr=10"],
  vmxnet3: ["0000:00:11.0", "vmxnet3,addr=11"],
  virtio: ["0000:81:00.0", "virtio-net-pci,bus=outside,disable-legacy=off"],
  twin: ["0000:00:12.0", "e1000,addr=12.0,multifunction=on"],
};
const portOf = (model) => `0000:00:${(0x18 + Object.keys(NICS).indexOf(model)).toString(16)}.0`;

let guest;

async function boot() {
  const devices = Object.entries(NICS).flatMap(([model, [, device]], hub) =>
    [device, `e1000,addr=${portOf(model).slice(8)}`].flatMap((each, side) => [
      ["-netdev", `hubport,id=net${hub}${side},hubid=${hub}`],
      ["-device", `${each},netdev=net${hub}${side},romfile=`],
    ]),
  );
  const machine = await bootGuest(
    [
      ["-machine", "kernel-irqchip=split", "-device", "intel-iommu,intremap=on,caching-mode=on"],
      ["-device", "pxb-pcie,id=bypass,bus_nr=128,bus=pcie.0,bypass_iommu=on"],
      ["-device", "pcie-root-port,id=outside,bus=bypass", "-device", "e1000,addr=12.1,bus=pcie.0,romfile="],
      ...devices.map(([flag, value]) => [
        flag,
        flag === "-device" && !value.includes("bus=") ? `${value},bus=pcie.0` : value,
      ]),
    ].flat(),
    "intel_iommu=on iommu=pt",
  );
  await machine.sh("modprobe -a e1000 vmxnet3 virtio_net");
  guest = machine;
  return machine;
}

describeWithVpp("PCI NICs", () => {
  const build = labPerTest(boot);
  const prepared = "modprobe vfio-pci; sysctl -qw vm.nr_hugepages=128";

  /** Node a's veth gives way to an emulated NIC. */
  async function cabled(model) {
    // The NICs of the last lab come back under names that the next one needs.
    await guest.until(async () => (await guest.sh("ls /sys/class/net | wc -l")).trim() === "10");
    await guest.sh(
      "cd /sys/class/net; for name in *; do case $name in lo | nic*) ;; *) ip link set dev $name name nic$(mktemp -u XXXXXX) ;; esac; done",
    );
    const lab = await build();
    const { a, machine } = lab;
    const [address] = NICS[model];
    const nameOf = (pci) =>
      `$(ls /sys/bus/pci/devices/${pci}/net /sys/bus/pci/devices/${pci}/virtio*/net 2>/dev/null | grep -v '[:/]' | grep .)`;
    await a.sh("ip link delete eth0");
    await lab.until(() => machine.sh(`test -n "${nameOf(address)}" && echo ${nameOf(portOf(model))}`));
    await machine.sh(`ip link set dev ${nameOf(address)} netns a name eth0; ip link set dev ${nameOf(portOf(model))} netns wire name to-a
      ip -n wire link set to-a master lan up; ip -n a link set eth0 address ${a.nicMac} up
      ip -n a address add 192.168.0.1/24 dev eth0; ip -n a address add fd00::1/64 dev eth0 nodad
      ip -n a route add default via ${Lab.RTR[0]}; ip -n a route add default via ${Lab.RTR[1]}`);
    await lab.until(() => a.sh("ip -6 address show dev eth0 scope link -tentative"));
    await lab.until(() => lab.pings("a", Lab.EXT[0]));
    const bound = () =>
      machine.sh(`cd /sys/bus/pci/devices/${address}; basename "$(readlink driver)"; cat driver_override`);
    const state = async () => [await a.state(), await bound(), await a.sh("ethtool -k eth0; ethtool -g eth0")];
    return { lab, a, machine, address, bound, state };
  }

  it("names what DPDK lacks, before the NIC is unbound", async () => {
    const { a, machine, address, bound } = await cabled("twin");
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

  it("passes the hardware kit with DPDK", async () => {
    const { lab, a, machine, state } = await cabled("e1000");
    await machine.sh(`${prepared}; mkdir -p /run/lab`);
    await a.sh("ethtool -K eth0 gro off");
    const before = await state();
    await lab.daemon("ext", [process.execPath, CLI, "selftest", "--listen"], "/run/lab/echo");
    const kit = [
      process.execPath,
      `${ROOT}test/hardware/main.js`,
      "--nic",
      "eth0",
      "--driver",
      "dpdk",
      "--peer",
      Lab.EXT[0],
    ];
    const { code, stdout } = await machine.run([
      ...a.enter,
      ...kit,
      "--pod-cidr",
      a.podCidrs[0],
      "--megabytes",
      "2",
      "--report",
      "/run/lab/report",
    ]);
    expect(code, stdout + (await machine.sh("tail -n 30 /run/lab/report/agent.log || true"))).toBe(0);
    expect(await machine.sh("cat /run/lab/report/hardware-interfaces.txt")).toMatch(/Intel 82540EM/);
    await lab.until(async () => expect(await state()).toEqual(before), 3);
  });

  it.each([
    ["vmxnet3", {}],
    ["virtio", { unsafeNoIommu: true }],
  ])("takes a %s NIC with VPP's own driver under auto", async (model, settings) => {
    const { lab, a, machine, bound, state } = await cabled(model);
    await machine.sh(prepared);
    const before = await state();
    await a.configure({ uplinks: [{ name: "eth0", ...settings }] });
    expect((await a.start()).uplinks, await a.log()).toMatchObject([{ driver: model }]);
    expect(await bound()).toBe("vfio-pci\nvfio-pci\n");
    const pod = await a.addPod("pod");
    for (const family of [0, 1])
      for (const sink of [a, pod]) await lab.tcp("ext", sink.name, sink.addresses[family], 500_000);
    const frames = await lab.capture("rtr", "eth0");
    await a.sh("arping -c 1 -U -I eth0 192.168.0.1");
    expect((await frames()).some((frame) => frame.toString("hex", 28, 32) === frame.toString("hex", 38, 42))).toBe(
      true,
    );
    expect(await a.stop()).toBe(0);
    await lab.until(async () => expect(await state()).toEqual(before), 3);
    expect(await machine.sh("cat /sys/module/vfio/parameters/enable_unsafe_noiommu_mode")).toBe("N\n");
  });
});
