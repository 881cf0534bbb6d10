/** Under a real kubelet, a VPP node stays reachable whatever is done to the agent, the manager and VPP. */
import { setTimeout as sleep } from "node:timers/promises";
import { afterAll, afterEach, beforeAll, expect, it } from "vitest";
import { Cluster } from "../rig/cluster/cluster.js";
import { AGENT, MANAGER, Operator } from "../rig/cluster/operator.js";
import { Workload } from "../rig/cluster/workload.js";
import { CHAOS_SEEDS, Random } from "../rig/random.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const PROCESSES = {
  [AGENT]: "^node .*tapwright run",
  [MANAGER]: "^node .*tapwright vpp",
  vpp: "^[^ ]*/vpp -c /run/tapwright",
};
const TO_A_POD = ["left", "killed", "frozen", "deleted"];
const COMBINATIONS = TO_A_POD.flatMap((agent) =>
  TO_A_POD.flatMap((manager) => ["left", "killed", "frozen"].map((vpp) => ({ agent, manager, vpp }))),
).slice(1);
/** The kubelet would otherwise wait five minutes before each restart of a container that has been killed so often. */
const KUBELET = {
  featureGates: { KubeletCrashLoopBackOffMax: true },
  crashLoopBackOff: { maxContainerRestartPeriod: "3s" },
};
/** With `auto`, five crashes in a minute would move the node to eBPF. */
const B_ON_VPP = { overrides: [{ nodeSelector: { "kubernetes.io/hostname": "b" }, config: { dataplane: "vpp" } }] };
/** The promise counts from VPP's end. The agent gives a frozen VPP 8 s before it ends it. */
const PROMISE_SECONDS = 10;
const WATCHDOG_SECONDS = 8;

function story() {
  const cluster = new Cluster({ dataplanes: ["ebpf", "vpp"], kubelet: KUBELET });
  const operator = new Operator(cluster);
  const random = new Random(CHAOS_SEEDS[0]);
  let workload, b;
  /** The processes on node b that a test has suspended. */
  let frozen = [];
  beforeAll(async () => {
    await cluster.start();
    await cluster.install(B_ON_VPP);
    await operator.restart(AGENT);
    [, b] = cluster.nodes;
    workload = await Workload.start(cluster, b, cluster.nodes[0]);
  });
  afterEach(() => thaw());
  afterAll(() => cluster.stop());

  /** Lists the processes of the container in which that program runs, but for VPP. */
  async function containerOf(name) {
    const pid = (await b.sh(`pgrep -n -f '${PROCESSES[name]}'`)).trim();
    const pids = await b.sh(`pgrep --ns ${pid} --nslist mnt | grep -vx "$(pgrep -f '${PROCESSES.vpp}')"`);
    return pids.trim().replaceAll("\n", " ");
  }

  async function thaw() {
    for (const pids of frozen) await b.sh(`kill -CONT ${pids} 2>/dev/null || true`);
    frozen = [];
  }

  /** Gives the longest time for which the host did not answer the outside, from `action` until it does so steadily. */
  async function hostOutage(action) {
    const { lab } = cluster;
    const stop = await lab.stream("ext", "b", b.addresses[0], 100);
    await sleep(100);
    await action();
    await sleep(1000);
    await lab.until(() => lab.delivers("ext", "b", b.addresses[0]), 40);
    await sleep(100);
    return (await stop()).longestGap;
  }

  async function expectPodsReturn() {
    await cluster.eventually(async () => {
      expect(await b.status()).toMatchObject({
        ready: true,
        vpp: { manager: { pending: null, pid: expect.any(Number) } },
      });
      const { items } = await cluster.get("pods", "--namespace=kube-system", "--field-selector=spec.nodeName=b");
      const ours = items.filter(({ metadata }) => metadata.name.startsWith("tapwright"));
      const isWell = ({ metadata, status }) => !metadata.deletionTimestamp && status.containerStatuses[0].ready;
      expect(ours.map(isWell)).toEqual([true, true]);
      await workload.expectServed();
    });
  }

  it.each(random.shuffled(COMBINATIONS))(
    "recovers with the agent $agent, the manager $manager and VPP $vpp",
    async ({ agent, manager, vpp }) => {
      const victims = [
        { name: AGENT, fate: agent, pids: await containerOf(AGENT) },
        { name: MANAGER, fate: manager, pids: await containerOf(MANAGER) },
        { fate: vpp, pids: (await b.status()).vpp.pid },
      ];
      const seconds = await hostOutage(async () => {
        for (const { name, fate, pids } of random.shuffled(victims)) {
          if (fate === "deleted") await operator.deletePod(name, b);
          if (fate === "frozen") frozen.push(pids);
          // An earlier blow may have ended it already.
          if (fate === "frozen" || fate === "killed")
            await b.sh(`kill -${fate === "frozen" ? "STOP" : "KILL"} ${pids} || true`);
        }
      });
      console.log(`agent ${agent}, manager ${manager}, VPP ${vpp}: the host was cut off for ${seconds.toFixed(1)} s`);
      await thaw();
      await expectPodsReturn();
      expect(seconds).toBeLessThan(PROMISE_SECONDS + (vpp === "frozen" && agent === "left" ? WATCHDOG_SECONDS : 0));
    },
  );

  it("has its network back when both pods are frozen and deleted, and no successor can start", async () => {
    for (const name of [AGENT, MANAGER])
      await operator.kubectl(
        "patch",
        `daemonset/${name}`,
        "--patch",
        '{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null}}}',
      );
    for (const name of [AGENT, MANAGER])
      await operator.kubectl("set", "image", `daemonset/${name}`, "*=localhost/tapwright:gone");
    const pids = [await containerOf(AGENT), await containerOf(MANAGER)];
    const seconds = await hostOutage(async () => {
      await b.sh(`kill -STOP ${pids.join(" ")}`);
      for (const name of [AGENT, MANAGER]) await operator.deletePod(name, b, "--grace-period=3");
      await cluster.eventually(() => b.sh(`! pgrep -f '${PROCESSES.vpp}'`));
    });
    expect(seconds).toBeLessThan(PROMISE_SECONDS);
    expect(await b.sh("cat /run/tapwright/guard.log")).toContain("gave eth0 back to Linux");
    await cluster.install(B_ON_VPP);
    for (const name of [AGENT, MANAGER]) await operator.deletePod(name, b);
    await expectPodsReturn();
  });

  it("has its network back when the cgroup of all pods is frozen", async () => {
    const freeze = (on) =>
      b.sh(`cd /sys/fs/cgroup
        if [ -d freezer ]; then echo ${on ? "FROZEN" : "THAWED"} >freezer/kubepods/freezer.state; else echo ${Number(on)} >kubepods/cgroup.freeze; fi`);
    const seconds = await hostOutage(() => freeze(true)).finally(() => freeze(false));
    expect(seconds).toBeLessThan(PROMISE_SECONDS);
    await expectPodsReturn();
  });

  it("is released from the host's console, which has no Node.js", async () => {
    const agent = await containerOf(AGENT);
    await b.sh(`! node --version; kill -STOP ${agent.split(" ")[0]}; sh /run/tapwright/rescue/release`);
    frozen.push(agent);
    expect(await b.nicState()).toMatch(/eth0 +UP/);
    expect(await b.sh("ps -e -o comm")).not.toMatch(/vpp_main|guard/);
    await cluster.lab.tcp("ext", "b", b.addresses[0]);
    await thaw();
    await expectPodsReturn();
  });
}

describeWithVpp("a VPP node under a kubelet", () => describeInOrder("in a seeded order of failures", story));
