import { expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";

export async function killVpp(node, signal = "KILL") {
  const { pid } = (await node.ready()).vpp;
  await node.signal(signal, pid);
  return (seconds) => node.ready((status) => status.vpp?.pid !== pid, seconds);
}

/** What pods live through. */
export function crashSuite(boot) {
  const build = labPerTest(boot);

  it("keeps pods' devices and TCP connections through a VPP crash, and on to eBPF when VPP cannot start again", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const { machine } = lab;
    await lab.a.sh("ip neigh add 192.168.0.9 lladdr 02:00:00:00:00:09 dev eth0");
    const before = await lab.a.state();
    await machine.sh(`mkdir -p /run/lab; ln -s "$(command -v vpp)" /run/lab/vpp`);
    const [a, b] = await cluster(lab, ["auto", "kernel"], { vpp: { binary: "/run/lab/vpp" } });
    const pods = [a.pod, await a.addPod("second"), await a.addPod("third")];
    const devices = async () =>
      (await Promise.all(pods.map(({ name }) => lab.ip(name, "address show eth0")))).map(([each]) => [
        each.ifindex,
        each.addr_info,
      ]);
    const found = await devices();
    const connections = [
      await lab.connect("second", "third", pods[2].addresses[1]),
      await lab.connect(b.pod.name, a.pod.name, a.pod.addresses[0]),
      await lab.connect("ext", "a", a.addresses[0]),
    ];
    const carryOn = () => Promise.all(connections.map((connection) => connection.exchange(300_000)));

    expect(await (await killVpp(a))()).toMatchObject({ dataplane: "vpp" });
    await carryOn();
    expect(await devices()).toEqual(found);
    expect(await a.sh("ip neigh show nud permanent")).toContain("192.168.0.9");
    await lab.sh("wire", "ip link set to-a down");
    await lab.until(async () => (await a.sh("ip link show eth0")).includes("NO-CARRIER"));
    await lab.sh("wire", "ip link set to-a up");
    await lab.until(async () => (await a.sh("ip link show eth0")).includes("LOWER_UP"));

    await machine.sh("ln -sf /bin/false /run/lab/vpp");
    expect(await (await killVpp(a))()).toMatchObject({
      dataplane: "ebpf",
      reason: expect.stringContaining("VPP did not start"),
    });
    await carryOn();
    expect((await devices()).map(([, addresses]) => addresses)).toEqual(found.map(([, addresses]) => addresses));
    await a.cli("release");
    // Linux drops static neighbours when a link loses its carrier.
    await a.sh("ip neigh replace 192.168.0.9 lladdr 02:00:00:00:00:09 dev eth0");
    await lab.eventually(async () => expect(await a.state()).toBe(before), 3);
  });
}
