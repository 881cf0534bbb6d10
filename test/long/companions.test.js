/** What runs on a node beside kube-proxy and flannel must work beside tapwright, with no setting. */
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { addProvider, PROVIDER, SECOND } from "../rig/provider.js";
import { describeWithVpp } from "../rig/requirements.js";

const CLUSTER = { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/12", "fd10:96::/108"] };
const CLUSTER_IP = ["10.96.0.10", "fd10:96::10"];
/** These are on the nodes' own subnet. */
const BALANCER = ["192.168.0.77", "fd00::77"];
const PORT = 8080;
const FAMILIES = [0, 1];

function suite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    await addProvider(lab);
    const [a, b] = await cluster(lab, [dataplane, "ebpf"], { cluster: CLUSTER });
    await lab.forgetPodRoutes();
    for (const name of [b.pod.name, "ext", "provider"]) await lab.backend(name, PORT);
    await lab.backend("provider", 9);
    const backends = [`${b.pod.addresses[0]}:${PORT}`, `[${b.pod.addresses[1]}]:${PORT}`];
    const ports = [53, 80].flatMap((port) =>
      ["tcp", "udp"].map((protocol) => ({ protocol, port, nodePort: 30000 + port, backends })),
    );
    await a.reload({ services: [{ name: "dns", clusterIPs: CLUSTER_IP, loadBalancerIPs: BALANCER, ports }] });
    for (const address of [...b.pod.addresses, ...Lab.EXT])
      await lab.until(async () => (await lab.visit(a.pod.name, address, PORT)).intact);
    return { a, b };
  });

  /** The first packets may meet a neighbour that is not known yet, or a change that is still under way. */
  async function expectServed(target, expected) {
    const { lab } = shared;
    await lab
      .until(async () => (await lab.visit(...target, { timeout: 1.5 })).backend === expected.backend, 10)
      .catch(() => {});
    for (const udp of [false, true]) {
      const result = await lab.visit(...target, { udp, size: udp ? 1000 : 500_000 });
      expect(result, `${target.join(" ")}, udp ${udp}`).toMatchObject({ intact: true, ...expected });
    }
  }

  async function expectNoDrift() {
    const { checks } = await shared.a.json("verify");
    expect(checks.flatMap(({ differences }) => differences)).toEqual([]);
  }

  it("leaves DNS to a cache that has the service's address on the host, and serves it again once that is gone", async () => {
    const { lab, a } = shared;
    const places = [...CLUSTER_IP, "169.254.20.10"];
    await lab.backend("a", 53);
    // The real cache has a dummy device, which not every kernel can make.
    await a.sh(
      `ip link add nodelocaldns type bridge; for each in ${places.join(" ")}; do ip address add $each dev nodelocaldns nodad 2>/dev/null; done`,
    );
    await a.sh("ip link set nodelocaldns up");
    for (const address of places) {
      const client = a.pod.addresses[address.includes(":") ? 1 : 0];
      await lab.until(async () => (await lab.visit(a.pod.name, address, 53, { timeout: 1 })).backend === "a");
      expect(await lab.visit(a.pod.name, address, 53, { size: 500_000 })).toMatchObject({ client, intact: true });
      expect(await lab.visit(a.pod.name, address, 53, { udp: true })).toMatchObject({ backend: "a", client });
    }
    for (const address of CLUSTER_IP) await expectServed([a.pod.name, address, 80], { backend: "b-pod" });
    await expectNoDrift();
    // kube-proxy in IPVS mode leaves every cluster IP on a device of this name.
    await a.sh("ip link set nodelocaldns down; ip link set nodelocaldns name kube-ipvs0");
    await a.resyncAndWait();
    await expectServed([a.pod.name, CLUSTER_IP[0], 53], { backend: "b-pod" });
    await a.sh("ip link delete kube-ipvs0");
    for (const address of CLUSTER_IP) await expectServed([a.pod.name, address, 53], { backend: "b-pod" });
  });

  const forgetBalancer = () => shared.lab.sh("rtr", BALANCER.map((each) => `ip neigh flush to ${each}`).join("; "));

  async function expectNobodyAnswers() {
    const { lab } = shared;
    for (const address of BALANCER) {
      await lab.eventually(async () => {
        await forgetBalancer();
        await lab.visit("rtr", address, 80, { timeout: 0.5 });
        expect(await lab.sh("rtr", `ip neigh show to ${address}`)).not.toContain("lladdr");
      }, 10);
    }
  }

  it("serves an address for as long as a program on the host answers for it, as MetalLB does", async () => {
    const { lab, a } = shared;
    await expectNobodyAnswers();
    const argv = ["/usr/bin/python3", `${ROOT}test/rig/announcer.py`, ...BALANCER];
    const speaker = await lab.daemon("a", argv, "/run/lab/speaker");
    for (const address of BALANCER)
      for (const client of ["ext", "a", a.pod.name]) await expectServed([client, address, 80], { backend: "b-pod" });
    await lab.tcp("a", "ext", Lab.EXT[0]);
    await expectNoDrift();
    await a.stop("KILL", speaker);
    await expectNobodyAnswers();
  });

  it("serves an address for as long as the uplink has it, as kube-vip makes it", async () => {
    const { a } = shared;
    await a.sh(
      `ip address add ${BALANCER[0]}/32 dev eth0; ip address add ${BALANCER[1]}/128 dev eth0 nodad preferred_lft 0`,
    );
    await forgetBalancer();
    for (const address of BALANCER)
      for (const client of ["ext", "a", a.pod.name]) await expectServed([client, address, 80], { backend: "b-pod" });
    await expectNoDrift();
    await a.sh(`ip address del ${BALANCER[0]}/32 dev eth0; ip address del ${BALANCER[1]}/128 dev eth0`);
    await expectNobodyAnswers();
  });

  it.each([
    ["nft", "-P FORWARD DROP", "-P FORWARD ACCEPT"],
    ["nft", "-A FORWARD -j REJECT", "-D FORWARD -j REJECT"],
    ["legacy", "-P FORWARD DROP", "-P FORWARD ACCEPT"],
  ])("gets through iptables-%s with %s, behind the operator's own rules", async (backend, closing, opening) => {
    const { lab, a } = shared;
    const both = (command) => a.sh(`iptables-${backend} ${command}; ip6tables-${backend} ${command}`);
    await both("-A FORWARD -p tcp --dport 9 -j REJECT");
    const before = await both("-S");
    await both(closing);
    await a.resyncAndWait();
    for (const family of FAMILIES) {
      await expectServed([a.pod.name, Lab.EXT[family], PORT], { backend: "ext", client: a.addresses[family] });
      await expectServed([a.pod.name, PROVIDER[family], PORT], { backend: "provider", client: SECOND[family] });
      await expectServed(["provider", SECOND[family], 30080], { backend: "b-pod" });
      expect(await lab.visit(a.pod.name, PROVIDER[family], 9)).toHaveProperty("error");
    }
    expect(await both("-S")).toMatch(/-A FORWARD -s 10.244.1.0\/24 .*tapwright.* -j ACCEPT/);
    await expectNoDrift();
    await both(opening);
    await a.resyncAndWait();
    expect(await both("-S")).toBe(before);
    await both("-F FORWARD");
  });

  it("takes its rules out of iptables at release", async () => {
    const { lab, a, b } = shared;
    await a.sh("iptables-nft -P FORWARD DROP; ip6tables-legacy -P FORWARD DROP");
    const rules = () => a.sh("iptables-nft -S 2>/dev/null; ip6tables-legacy -S");
    const before = await rules();
    await a.resyncAndWait();
    expect(await rules()).not.toBe(before);
    await a.stop();
    await a.cli("release");
    expect(await rules()).toBe(before);
    await a.sh("iptables-nft -P FORWARD ACCEPT; ip6tables-legacy -P FORWARD ACCEPT");
    await a.start();
    for (const address of [...b.pod.addresses, ...Lab.EXT])
      await lab.until(async () => (await lab.visit(a.pod.name, address, PORT)).intact);
  });
}

describe("the other programs on an eBPF node", () => suite("ebpf"));
describeWithVpp("the other programs on a VPP node", () => suite("vpp"));
