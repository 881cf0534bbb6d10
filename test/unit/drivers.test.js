import { chmodSync } from "node:fs";
import { beforeEach, describe, expect, it, vi } from "vitest";
import { parseConfig } from "../../dist/src/config/load.js";
import { PciDevice } from "../../dist/src/linux/nic/pci.js";
import { driverNamed } from "../../dist/src/uplink/drivers/index.js";
import { selectDrivers } from "../../dist/src/uplink/drivers/selection.js";
import { withDrivers } from "../../dist/src/uplink/drivers/startup-settings.js";
import { undo } from "../../dist/src/uplink/takeover/changes.js";
import { SysfsFixture } from "../rig/sysfs.js";

/** What netlink and ethtool would say of the fixture's NICs. */
const kernel = vi.hoisted(() => ({}));
vi.mock("../../dist/src/linux/nic/ethtool.js", async (original) => ({
  ...(await original()),
  driverInfo: (name) => kernel.links.find((link) => link.name === name).info,
  queuesOf: () => ({ most: 4 }),
}));
vi.mock("../../dist/src/linux/netlink/link.js", async (original) => ({
  ...(await original()),
  listLinks: () => kernel.links,
  findLink: () => kernel.links[0],
  requireLink: () => kernel.links[0],
  changeLink: (_netlink, link, { mac = link.mac }) => Object.assign(link, { mac }),
}));
vi.mock("../../dist/src/linux/nic/virtual-function.js", () => ({
  readVf: (_netlink, _link, number) =>
    kernel.vfs[number] ?? { mac: "00:00:00:00:00:00", trust: false, spoofCheck: true },
  setVf: (_netlink, _link, number, { mac, trust, spoofCheck }) => (kernel.vfs[number] = { mac, trust, spoofCheck }),
}));

const PF = "0000:3b:00.0";
const MAC = "3c:fd:fe:00:00:01";
let sysfs;

beforeEach(() => {
  sysfs = new SysfsFixture();
  Object.assign(kernel, { links: [], vfs: [] });
  for (const file of ["plugins/dpdk_plugin", "plugins/rdma_plugin", "plugins/af_xdp_plugin", "drivers/iavf_driver"])
    sysfs.put(`vpp/lib/vpp_${file}.so`, "");
  sysfs.put("vpp/bin/vpp", "");
  chmodSync(`${sysfs.root}/vpp/bin/vpp`, 0o755);
});

const addLink = (name, driver, bus, flags = 1) =>
  kernel.links.push({ name, kind: "", mac: MAC, mtu: 1500, flags, info: { driver, bus } });

function addNic(id, driver, files) {
  sysfs.addDevice(PF, id, driver, files);
  addLink("eth0", driver, PF);
}

const configFor = (uplink) =>
  parseConfig(
    JSON.stringify({ node: "a", uplinks: [{ name: "eth0", ...uplink }], vpp: { binary: `${sysfs.root}/vpp/bin/vpp` } }),
  ).settings;

function select(uplink, failed) {
  const host = { links: new Map(kernel.links.entries()), link: () => kernel.links[0] };
  const selection = selectDrivers(configFor(uplink), host, new Set(failed), sysfs);
  return {
    ...selection,
    driver: selection.uplinks[0].driver,
    text: [...selection.problems, ...selection.reasons].join("\n"),
  };
}

/** Twice, as after a VPP restart. Gives what undoes it, also twice. */
function prepare(uplink) {
  const changes = [];
  const note = (change) => changes.some(({ path }) => path === change.path) || changes.push(change);
  const [settings] = configFor(uplink).uplinks;
  const site = { position: 0, settings, mac: MAC, pci: new PciDevice(sysfs, PF), sysfs, parking: {}, note };
  for (let round = 0; round < 2; round++) driverNamed[settings.driver].prepare(site);
  return () =>
    expect([0, 1].flatMap(() => undo(JSON.parse(JSON.stringify(changes)), sysfs, {}, "uplink0"))).toEqual([]);
}

const bindingOf = (address) => new PciDevice(sysfs, address).binding;

describe("avf", () => {
  it("makes a function, gives it the NIC's MAC, binds it, and removes it again", () => {
    addNic("8086:1572", "i40e", { sriov_totalvfs: 64, sriov_numvfs: 0 });
    expect(select({ driver: "IAVF" })).toMatchObject({ driver: "avf", problems: [] });
    const release = prepare({ driver: "avf" });
    expect(kernel.vfs).toEqual([{ mac: MAC, trust: true, spoofCheck: false }]);
    expect(kernel.links[0].mac).toBe("02:fd:fe:00:00:01");
    expect([bindingOf(PF).driver, bindingOf("0000:3b:02.0").driver]).toEqual(["i40e", "vfio-pci"]);
    release();
    expect(sysfs.read(`bus/pci/devices/${PF}/sriov_numvfs`)).toBe("0");
    expect(sysfs.writes.filter((write) => write.startsWith(PF))).toEqual(
      [1, 0, 0].map((count) => `${PF}/sriov_numvfs=${count}`),
    );
  });

  it("reuses a free function, and puts back only what it changed", () => {
    addNic("8086:1592", "ice", { sriov_totalvfs: 64, sriov_numvfs: 0 });
    sysfs.write(`bus/pci/devices/${PF}/sriov_numvfs`, "3");
    addLink("eth0v1", "iavf", "0000:3b:02.1", 0);
    addLink("eth0v2", "iavf", "0000:3b:02.2");
    const found = { mac: "02:00:00:00:00:07", trust: false, spoofCheck: false };
    kernel.vfs[1] = found;
    sysfs.writes = [];
    expect([0, 2].map((vf) => select({ driver: "avf", vf }).text)).toEqual(
      Array(2).fill(expect.stringContaining("is in use")),
    );
    expect(select({ driver: "avf", vf: 3 }).text).toContain("it has 3 virtual functions, and vf is 3");
    expect(select({ driver: "avf", vf: 1 }).problems).toEqual([]);
    prepare({ driver: "avf", vf: 1 })();
    expect([kernel.vfs[1], bindingOf("0000:3b:02.1")]).toEqual([found, { driver: "iavf", override: undefined }]);
    expect(sysfs.writes.filter((write) => !write.includes("0000:3b:02.1"))).toEqual([]);
  });

  it("takes a NIC that is a virtual function itself, also under auto", () => {
    addNic("8086:1889", "iavf");
    expect(select({}).driver).toBe("avf");
    const release = prepare({ driver: "avf" });
    expect([bindingOf(PF), kernel.vfs]).toEqual([{ driver: "vfio-pci", override: "vfio-pci" }, []]);
    release();
    expect(bindingOf(PF)).toEqual({ driver: "iavf", override: undefined });
  });
});

describe("auto", () => {
  it("makes no virtual function, and goes down to af_packet as drivers fail", () => {
    addNic("8086:1572", "i40e", { sriov_totalvfs: 64, sriov_numvfs: 0 });
    expect(select({})).toMatchObject({ driver: "af_xdp", text: expect.stringContaining("made only when asked for") });
    expect(select({}, ["0 af_xdp"]).driver).toBe("af_packet");
    expect(sysfs.writes).toEqual([]);
  });

  it("takes rdma where the NIC has a verbs device", () => {
    addNic("15b3:1017", "mlx5_core");
    expect(select({})).toMatchObject({ driver: "af_xdp", text: expect.stringContaining("modprobe -a mlx5_ib") });
    sysfs.put(`bus/pci/devices/${PF}/infiniband_verbs/uverbs0/dev`, "231:192");
    expect(select({}).driver).toBe("rdma");
  });
});

describe("what a driver lacks is named", () => {
  it.each([
    ["vfio", "dpdk", () => sysfs.remove("bus/pci/drivers/vfio-pci"), "modprobe vfio-pci"],
    ["an IOMMU", "dpdk", () => sysfs.remove(`bus/pci/devices/${PF}/iommu_group`), "intel_iommu=on"],
    [
      "a group of its own",
      "dpdk",
      () => sysfs.addDevice("0000:3b:00.1", "144d:a808", "nvme", { group: PF }),
      "with 0000:3b:00.1 (nvme)",
    ],
    ["hugepages", "dpdk", () => sysfs.remove("kernel/mm"), "vm.nr_hugepages"],
    [
      "to have no virtual functions",
      "dpdk",
      () => sysfs.write(`bus/pci/devices/${PF}/sriov_numvfs`, "2"),
      "virtual functions",
    ],
    ["a function of its own", "dpdk", () => addLink("eth1", "i40e", PF), "another port shares"],
    ["the plugin", "dpdk", () => sysfs.remove("vpp/lib/vpp_plugins"), "Install vpp-plugin-dpdk"],
    ["VPP's driver", "avf", () => sysfs.remove("vpp/lib/vpp_drivers"), "Install vpp-drivers"],
    ["SR-IOV", "avf", () => sysfs.remove(`bus/pci/devices/${PF}/sriov_totalvfs`), "Enable SR-IOV"],
  ])("%s", (_, driver, remove, remedy) => {
    addNic("8086:1572", "i40e", { sriov_totalvfs: 64, sriov_numvfs: 0 });
    expect(select({ driver }).problems).toEqual([]);
    remove();
    expect(select({ driver }).problems).toEqual([expect.stringContaining(remedy)]);
  });

  it.each(["avf", "virtio", "vmxnet3", "rdma"])("a NIC of the right kind for %s", (driver) => {
    addNic("8086:100e", "e1000");
    expect(select({ driver }).problems).toEqual([expect.stringMatching(/it is no .*, but e1000/)]);
  });
});

it("leaves a ConnectX under its kernel driver for DPDK", () => {
  addNic("15b3:1017", "mlx5_core");
  expect(select({ driver: "dpdk" }).text).toContain("modprobe -a mlx5_ib");
  sysfs.put(`bus/pci/devices/${PF}/infiniband_verbs/uverbs0/dev`, "231:192");
  expect(select({ driver: "dpdk", pciDriver: "mlx5_core" }).problems).toEqual([]);
  prepare({ driver: "dpdk" })();
  expect(sysfs.writes).toEqual([]);
});

it("counts hugepages by NUMA node", () => {
  addNic("8086:1572", "i40e");
  const give = (...counts) => {
    for (const [node, count] of counts.entries())
      sysfs.put(`devices/system/node/node${node}/hugepages/hugepages-2048kB/free_hugepages`, count);
    return select({ driver: "dpdk" }).text;
  };
  const needed = Number(/needs (\d+) free hugepages of 2 MB on one NUMA node/.exec(give(0, 0))[1]);
  expect([give(needed - 1, needed - 1), give(0, needed)]).toEqual([expect.stringContaining("NUMA"), ""]);
});

it("takes pages of 1 GB on a host that has reserved only those", () => {
  addNic("8086:1572", "i40e");
  const pool = "kernel/mm/hugepages/hugepages-1048576kB";
  sysfs.put(`${pool}/nr_hugepages`, 4);
  sysfs.put(`${pool}/free_hugepages`, 1);
  expect(select({ driver: "dpdk" }).text).toContain("needs 2 free hugepages of 1 GB, and there are 1");
  sysfs.put(`${pool}/free_hugepages`, 4);
  expect(select({ driver: "dpdk" }).text).toBe("");
  const sizeNow = () => withDrivers(configFor({}), [{ driver: "dpdk", pci: PF }], sysfs).vpp.hugepageSize;
  expect(sizeNow()).toBe("1G");
  sysfs.put("kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", 512);
  expect(sizeNow()).toBe("2M");
});

it("foresees that irdma keeps an E810's channels from being set", () => {
  addNic("8086:1592", "ice");
  expect(select({ driver: "af_xdp" }).text).toBe("");
  sysfs.put(`bus/pci/devices/${PF}/infiniband/irdma0/node_type`, "");
  expect(select({ driver: "af_xdp" }).text).toContain("modprobe -r irdma");
});

it.each([
  [{ rxQueues: 17 }, "at most 16 receive queues"],
  [{ txQueues: 2 }, "Lower txQueues to 1"],
])("foresees that vmxnet3 refuses %j", (queues, words) => {
  addNic("15ad:07b0", "vmxnet3");
  expect(select({ driver: "vmxnet3", ...queues }).text).toContain(words);
});

it("turns no-IOMMU mode on only when asked, and off again", () => {
  const mode = "module/vfio/parameters/enable_unsafe_noiommu_mode";
  sysfs.put(mode, "N");
  addNic("1af4:1000", "virtio-pci", { group: "" });
  expect(select({}).driver).not.toBe("virtio");
  expect(select({ unsafeNoIommu: true }).driver).toBe("virtio");
  const release = prepare({ driver: "virtio", unsafeNoIommu: true });
  expect(sysfs.read(mode)).toBe("Y");
  release();
  expect([sysfs.read(mode), bindingOf(PF).driver]).toEqual(["N", "virtio-pci"]);
});

it("writes DPDK's stanza, and sizes the buffer pool for its rings", () => {
  const started = (uplink) => withDrivers(configFor({ driver: "dpdk", ...uplink }), [{ driver: "dpdk", pci: PF }]).vpp;
  const large = started({ rxQueues: 8, rxQueueSize: 4096, offloads: true });
  expect(large).toMatchObject({ hugepages: true, plugins: ["dpdk_plugin"] });
  expect(large.extraConfig).toContain(
    `dev ${PF} { name dpdk0 num-rx-queues 8 num-rx-desc 4096 num-tx-desc 1024 tso on }`,
  );
  expect(large.buffers - started({}).buffers).toBeGreaterThan(7 * 4096);
});
