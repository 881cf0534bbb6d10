import { describe, expect, it } from "vitest";
import { DRIFT } from "../rig/drift.js";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { describeWithVpp } from "../rig/requirements.js";

/** Each case asks for its full pass, in place of waiting for the timer. `foreignSuite` has the timer on. */
function driftSuite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const [a, b] = await cluster(lab, [dataplane, "kernel"], {
      policy: [{ action: "deny", protocol: "udp", ports: [9999] }],
    });
    return { a, b };
  });

  async function expectHealthy() {
    const { lab, a, b } = shared;
    await lab.eventually(async () => expect(await a.cli("verify")).toMatchObject({ code: 0 }), 10);
    for (const address of a.pod.addresses)
      for (const source of [b.pod.name, "a"]) await lab.tcp(source, a.pod.name, address, 10_000);
    await lab.tcp("ext", "a", a.addresses[0], 10_000);
  }

  it("passes verify, which prints a table", async () => {
    expect(await shared.a.cli("verify")).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/^CHECK +OBJECTS +RESULT\n(.* \d+ {2}ok\n){12,}$/),
    });
  });

  it.each(DRIFT[dataplane])(
    "%s (%#): verify fails with a command that runs, and the agent repairs it",
    async (check, damage) => {
      const { lab, a } = shared;
      // After this one, only a fingerprint that differs makes the next resync read a kind.
      await a.resyncAndWait();
      await a.signal("STOP");
      await damage(a);
      const { code, stdout } = await a.cli("verify", "--json");
      await a.signal("CONT");
      await a.resync();
      expect(code).toBe(1);
      const [{ command }] = JSON.parse(stdout).checks.find((row) => row.check === check).differences;
      await expectHealthy();
      expect(await lab.sh("a", `${command} 2>&1`)).not.toMatch(/unknown input|parse error/);
    },
  );

  it("logs a repair that an event of the uplink, and not the timer, led to", async () => {
    const { lab, a } = shared;
    const { length } = await a.log();
    await a.signal("STOP");
    await a.sh(`ip -6 route flush proto 119; ip link set eth0 alias changed-at-${length}`);
    await a.signal("CONT");
    await lab.until(async () => /repaired: create linux-route fd10:/.test((await a.log()).slice(length)));
    await expectHealthy();
  });

  /** Does damage from which the agent can only start over, and waits for the log to show that it has. */
  async function startsOver(damage, pattern) {
    const { lab, a } = shared;
    const { length } = await a.log();
    await damage(a);
    await a.resync();
    await lab.until(async () => pattern.test((await a.log()).slice(length)));
    await expectHealthy();
  }

  it.runIf(dataplane === "vpp")("recovers when the uplink is deleted in VPP", () =>
    startsOver(
      (a) => a.vppctl("delete host-interface name wire0"),
      /removed from VPP[^]*ready on|VPP died[^]*ready on/,
    ),
  );

  it(`recovers when ${dataplane === "vpp" ? "the tap" : "a pinned map"} itself is deleted`, () =>
    startsOver(
      (a) => a.sh(dataplane === "vpp" ? "ip link del eth0" : `rm ${a.runDir}/bpf/map_pods_v1`),
      /has been removed"[^]*ready on/,
    ));
}

function foreignSuite(dataplane, make, show) {
  const shared = sharedLab(namespaces, {}, async (lab) => ({ a: (await cluster(lab, [dataplane]))[0] }));

  it("repairs by its own timer what no event tells it of", async () => {
    const { lab, a } = shared;
    await lab.sh(a.pod.name, "ip -4 address flush dev eth0");
    await lab.eventually(async () => expect(await a.log()).toContain("repaired: update pod-link"), 10);
    await lab.tcp("a", a.pod.name, a.pod.addresses[0], 10_000);
  });

  it("leaves alone what it does not own", async () => {
    const { lab, a } = shared;
    await make(a);
    const before = await show(a);
    await a.sh("ip -6 route flush proto 119");
    await lab.until(async () => (await a.log()).includes("repaired: create linux-route"));
    await a.stop("KILL");
    await a.start();
    expect(await show(a)).toBe(before);
    expect((await a.cli("verify")).code).toBe(0);
  });
}

describe("drift on an eBPF node", () => driftSuite("ebpf"));
describeWithVpp("drift on a VPP node", () => driftSuite("vpp"));

describe("others' objects on an eBPF node", () =>
  foreignSuite(
    "ebpf",
    (a) =>
      a.sh(
        "ip link add twpod9 type veth peer name other; ip link add theirs type vxlan id 1 dstport 8472; ip route add 10.244.99.0/24 dev vxlan.calico",
      ),
    (a) => a.sh("ip link show twpod9; ip link show theirs; ip route show 10.244.99.0/24"),
  ));

describeWithVpp("others' objects on a VPP node", () =>
  foreignSuite(
    "vpp",
    async (a) => {
      const commands = [
        "create loopback interface instance 3",
        "set interface ip address loop3 172.30.0.1/24",
        "ip table add 5",
        "ip route add 172.29.0.0/16 via 192.168.0.254 host-eth0",
      ];
      for (const command of commands) await a.vppctl(command);
    },
    async (a) =>
      [
        await a.vppctl("show interface address loop3"),
        await a.vppctl("show ip table"),
        (await a.vppctl("show ip fib 172.29.0.0/16")).match(/172\.29\.0\.0\/16.*\n.*/),
      ].join(),
  ),
);
