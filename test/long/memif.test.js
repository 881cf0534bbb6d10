import { describe, expect, it } from "vitest";
import { labPerTest, namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { annotated, EXAMPLE_ANNOTATIONS, startApplication } from "../rig/memif.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const PORTS = "cni.projectcalico.org/vppExtraMemifPorts";
const toService = (name, address, backend) => ({
  name,
  clusterIPs: [address],
  ports: [{ protocol: "udp", port: 80, backends: [backend] }],
});

describe("memif on an eBPF node", () => {
  const build = labPerTest();

  it("fails the ADD with the reason, and leaves nothing", async () => {
    const { a, machine } = await build();
    await a.configure({ dataplane: "ebpf" });
    await a.start();
    await machine.sh("ip netns add fast");
    const { code, output } = await a.cni("ADD", "fast", annotated(EXAMPLE_ANNOTATIONS));
    expect([code, output.msg]).toEqual([1, expect.stringMatching(/memif.*eBPF|eBPF.*memif/)]);
    expect((await a.status()).pods).toEqual([]);
  });
});

describeWithVpp("a pod with a memif port", () => {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"] }, async (lab) => {
    const services = [
      toService("in", "10.96.0.1", "10.244.1.3:4444"),
      toService("out", "10.96.0.2", "10.244.2.2:7002"),
    ];
    await cluster(lab, ["vpp", "ebpf"], { services, memif: { namespaces: ["*"] } });
    const pod = await lab.a.addPod("fast", annotated(EXAMPLE_ANNOTATIONS));
    return { pod, application: await startApplication(lab, pod) };
  });

  const sendFrom = (source, address, port) =>
    shared.lab.sh(source, `for each in 1 2 3 4 5; do bash -c 'echo x >/dev/udp/${address}/${port}'; done`);

  async function expectToReceive(count, action) {
    const { lab, application } = shared;
    const before = await application.received();
    await action();
    await lab.eventually(async () => expect((await application.received()) - before).toBe(count));
  }

  /** Returns how many of five datagrams from the application arrive in `sink`. */
  async function arrivals(sink, port, datagram) {
    const received = await shared.lab.listen(sink, port);
    await shared.application.send({ port, ...datagram });
    return (await received()).length;
  }

  describeInOrder("in its life", () => {
    it("gets the listed ports by memif, from pods, hosts and a service, and all else on its tun", async () => {
      const { lab, pod } = shared;
      for (const source of ["a-pod", "b-pod", "a", "b"]) {
        await expectToReceive(5, () => sendFrom(source, pod.addresses[0], 4450));
        await expectToReceive(5, () => sendFrom(source, "10.96.0.1", 80));
        await expectToReceive(0, () => lab.tcp(source, pod.name, pod.addresses[0]));
      }
      const received = await lab.listen(pod.name, 4451);
      await sendFrom("b-pod", pod.addresses[0], 4451);
      expect(await received()).toHaveLength(5);
    });

    it("sends to pods and services, and from no address but its own", async () => {
      expect(await arrivals("a-pod", 7000, { to: "10.244.1.2" })).toBe(5);
      expect(await arrivals("b-pod", 7001, { to: "10.244.2.2" })).toBe(5);
      expect(await arrivals("b-pod", 7002, { to: "10.96.0.2", port: 80 })).toBe(5);
      for (const [port, from] of [
        [7003, "10.244.1.2"],
        [7004, "10.244.1.99"],
      ])
        expect(await arrivals("b-pod", port, { from, to: "10.244.2.2" }), from).toBe(0);
    });

    it("gets all pieces of a large datagram, and can be captured", async () => {
      const { lab, pod } = shared;
      const send = (size) => `bash -c 'head -c ${size} /dev/zero >/dev/udp/${pod.addresses[0]}/4446'`;
      // The application counts the three pieces, and then the datagram that it has made of them.
      await expectToReceive(4, () => lab.sh("b-pod", send(4000)));
      const pid = await lab.daemon(
        "a-pod",
        ["sh", "-c", `for n in $(seq 200); do ${send(9)}; sleep 0.1; done`],
        "/dev/null",
      );
      const flags = ["--filter", "udp dst port 4446", "--count", "2", "--seconds", "15", "--output", "/run/lab/m.pcap"];
      const { stderr } = await lab.a.cli("capture", `${pod.addresses[0]}:memif`, ...flags);
      await lab.a.stop("KILL", pid);
      expect(stderr).toContain("captured 2 packets");
    });

    it("is held to policy", async () => {
      const { a } = shared.lab;
      await a.reload({
        policy: [{ action: "deny", protocol: "udp", ports: [4445] }],
      });
      await a.resyncAndWait();
      await expectToReceive(5, async () => {
        for (const port of [4445, 4446]) await sendFrom("b-pod", shared.pod.addresses[0], port);
      });
      await a.reload({ policy: undefined });
    });

    it("harms no other pod while its application stalls", async () => {
      const { lab, pod, application } = shared;
      await application.signal("STOP");
      const stop = await lab.stream("b-pod", "a-pod", lab.a.pod.addresses[0]);
      const flood = `import socket; s = socket.socket(type=socket.SOCK_DGRAM); [s.sendto(b"x", ("${pod.addresses[0]}", 4444)) for _ in range(20000)]`;
      await lab.sh("a-pod", `python3 -c '${flood}'`);
      await stop();
      await lab.tcp("a-pod", "b-pod", lab.b.pod.addresses[0], 10_000_000);
      await application.signal("CONT");
      await application.connected();
    });

    it("stays connected while the agent restarts, and returns after VPP does", async () => {
      const { lab, pod, application } = shared;
      const { a } = lab;
      await a.stop("KILL");
      await expectToReceive(5, () => sendFrom("b-pod", pod.addresses[0], 4444));
      await a.start();
      await expectToReceive(5, () => sendFrom("b-pod", pod.addresses[0], 4444));
      expect(await a.json("plan")).toMatchObject({ steps: [] });
      const [vpp] = await a.vppPids();
      // Packets for the pod arrive all the while that the new VPP is being programmed.
      const stop = await lab.stream("b-pod", pod.name, pod.addresses[0], 5000);
      await a.signal("KILL", vpp);
      await a.ready((status) => status.vpp.pid !== vpp);
      await stop();
      expect((await a.log()).match(/VPP died/g)).toHaveLength(1);
      await lab.until(async () => /flags.* connected/.test(await a.vppctl("show memif")), 20);
      await application.connected();
      await expectToReceive(5, () => sendFrom("a-pod", pod.addresses[0], 4444));
    });

    it("goes with the pod, and can be had again as Ethernet", async () => {
      const { lab, pod, application } = shared;
      const { a } = lab;
      await application.signal("KILL");
      await a.removePod(pod);
      expect(await a.vppctl("show memif")).not.toMatch(/memif-eth0|interface memif/);
      shared.pod = await a.addPod(
        "ethernet",
        annotated({ [PORTS]: "udp:4444", "cni.projectcalico.org/vppExtraMemifSpec": '{"rxMode": "interrupt"}' }),
      );
      const commands = `create memif socket id 1 filename abstract:vpp/memif-eth0
create interface memif socket-id 1 slave hw-addr 02:00:00:00:00:01
set interface ip address memif1/0 POD_IP/16
set interface state memif1/0 up
`;
      shared.application = await startApplication(lab, shared.pod, { commands });
      await expectToReceive(5, () => sendFrom("b-pod", shared.pod.addresses[0], 4444));
      // The first packets make the application ask by ARP, and are lost.
      await shared.application.send({ to: "10.244.2.2", port: 9 });
      expect(await arrivals("b-pod", 7007, { to: "10.244.2.2" })).toBe(5);
      expect(await a.vppctl("show interface rx-placement")).toMatch(/memif\d+ queue 0 \(interrupt\)/);
      expect([(await a.status()).problems, (await a.json("plan")).steps]).toEqual([[], []]);
    });

    it("is refused for a bad annotation, which is named", async () => {
      const { a, machine } = shared.lab;
      await machine.sh("ip netns add wrong");
      const before = (await a.status()).pods;
      const { output } = await a.cni("ADD", "wrong", annotated({ [PORTS]: "udp:9-1" }));
      expect([output.msg, (await a.status()).pods]).toEqual([expect.stringContaining(PORTS), before]);
    });
  });
});

describeWithVpp("a memif", () => {
  const build = labPerTest();

  it("is only for the namespaces that are trusted, and is closed when that trust ends", async () => {
    const lab = await build({ nodes: ["a", "b"] });
    const [a, b] = await cluster(lab, ["vpp", "kernel"]);
    const add = (namespace, name) =>
      a.addPod(name, {
        ...annotated(EXAMPLE_ANNOTATIONS),
        env: { CNI_ARGS: `K8S_POD_NAMESPACE=${namespace};K8S_POD_NAME=${name}` },
      });
    const listens = async (name) => (await lab.sh(name, "ss -xl")).includes("vpp/memif-eth0");
    await expect(add("nfv", "early")).rejects.toThrow("memif.namespaces");
    await a.reload({ memif: { namespaces: ["nfv"] } });
    await expect(add("shop", "stranger")).rejects.toThrow("memif.namespaces");
    const pod = await add("nfv", "trusted");
    expect(await Promise.all(["early", "stranger", "trusted"].map(listens))).toEqual([false, false, true]);

    await a.reload({ memif: {} });
    await a.ready(({ problems }) => problems.join().includes("pod nfv/trusted: its memif is closed"));
    expect(await listens("trusted")).toBe(false);
    await lab.tcp(b.pod.name, pod.name, pod.addresses[0]);
    expect(await a.json("plan")).toMatchObject({ steps: [] });
  });
});
