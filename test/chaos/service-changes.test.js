/** Seeded changes to services, their backends and the pods, under traffic. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { CHAOS_SEEDS, Random } from "../rig/random.js";
import { describeWithVpp } from "../rig/requirements.js";

const CHANGES = Number(process.env.TAPWRIGHT_CHAOS_CHANGES ?? 10_000);
const [SERVICES, CHANGES_AT_ONCE, PODS, PORT] = [1000, 500, 6, 8080];
const CLUSTER = { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/12", "fd10:96::/108"] };
/** These are the bytes of VPP's heap that docs/services.md allows. */
const HEAP = { removal: 400, frontend: 400, stickyFrontend: 5000, slack: 2 << 20 };
const [FAMILIES, FRONTENDS] = [2, 4];

const clusterIPs = (number) => [`10.96.${number >> 8}.${number & 0xff}`, `fd10:96::${number}`];

function serviceOf([number, { pods, affinity }]) {
  const backends = pods.flatMap(({ addresses: [v4, v6] }) => [`${v4}:${PORT}`, `[${v6}]:${PORT}`]);
  const ports = ["tcp", "udp"].map((protocol) => ({ protocol, port: 80, backends }));
  return { name: `s${number}`, clusterIPs: clusterIPs(number), affinity, ports };
}

async function heapOf(node) {
  const [, number, unit] = /used: ([\d.]+)([KMG])/.exec(await node.vppctl("show memory main-heap"));
  return Number(number) * 1024 ** ("KMG".indexOf(unit) + 1);
}

/**
 * The agent reloads one file twice if it sees the change before the signal. The second reload's line in the log can then
 * pass for that of the next file, so this also waits until the agent notes that it runs another config.
 */
async function changeServices(lab, node, services) {
  const running = () => lab.machine.call("read", { path: `${node.runDir}/config.json` });
  const before = await running();
  expect(await node.reload({ services })).toContain("reloaded");
  await lab.until(async () => (await running()) !== before);
  expect(await running()).not.toContain("refusal");
}

function suite(dataplane) {
  const build = labPerTest();

  it(`serves the right pods through ${CHANGES} changes`, { timeout: 120_000 + CHANGES * 20 }, async () => {
    const random = new Random(CHAOS_SEEDS[0]);
    const lab = await build({ nodes: ["a", "b"] });
    const [a, b] = await cluster(lab, [dataplane, "kernel"], { cluster: CLUSTER });
    const { vpp } = await a.status();
    let [podsMade, allowed, bind] = [0, HEAP.slack, 2000];
    const newPod = async () => {
      const pod = await a.addPod(`p${podsMade++}`);
      await lab.backend(pod.name, PORT);
      return pod;
    };
    const pods = [b.pod];
    await lab.backend(b.pod.name, PORT);
    while (pods.length < PODS) pods.push(await newPod());
    const numbers = Array.from({ length: SERVICES }, (_, position) => position + 1);
    const services = new Map(numbers.map((number) => [number, { pods: [b.pod], affinity: "none" }]));
    const apply = () => changeServices(lab, a, [...services].map(serviceOf));
    const assign = (number, chosen) => {
      const { pods: before = [], affinity } = services.get(number) ?? { affinity: random.pick(["none", "clientIP"]) };
      if (!services.has(number)) allowed += FRONTENDS * (affinity === "none" ? HEAP.frontend : HEAP.stickyFrontend);
      allowed += FAMILIES * HEAP.removal * before.filter((pod) => !chosen.includes(pod)).length;
      services.set(number, { pods: chosen, affinity });
    };
    await apply();
    for (const address of b.pod.addresses) await lab.until(() => lab.pings(a.pod.name, address));
    // The first service is never deleted, and this connection outlives every change to it.
    const lasting = await lab.dial(a.pod.name, clusterIPs(1)[0], 80);
    expect(await lasting.chat()).toMatchObject({ backend: b.pod.name });
    const stop = await lab.stream(a.pod.name, b.pod.name, b.pod.addresses[0], 100);
    const heap = vpp && (await heapOf(a));

    for (let done = 0; done < CHANGES; done += CHANGES_AT_ONCE) {
      const place = 1 + random.below(PODS - 1);
      const leaving = pods[place];
      pods[place] = await newPod();
      for (const number of random.shuffled(numbers).slice(0, CHANGES_AT_ONCE))
        if (number > 1 && services.has(number) && random.oneIn(4)) services.delete(number);
        else assign(number, random.shuffled(pods).slice(0, random.below(4)));
      for (const [number, { pods: own }] of services)
        assign(
          number,
          own.filter((pod) => pod !== leaving),
        );
      await apply();
      await a.removePod(leaving);
      for (const [number, { pods: own }] of random.shuffled([...services]).slice(0, 8)) {
        const way = { udp: random.oneIn(2), bind: bind++ };
        const { backend, error } = await lab.visit(a.pod.name, random.pick(clusterIPs(number)), 80, way);
        const answers = own.length > 0 ? own.map(({ name }) => name) : ["ECONNREFUSED"];
        expect(answers, `s${number} after ${done} changes`).toContain(backend ?? error);
      }
      expect(await lasting.chat(100_000)).toMatchObject({ backend: b.pod.name, intact: true });
    }

    expect((await stop()).lost).toBe(0);
    expect(await a.json("verify")).toMatchObject({ ok: true });
    if (!vpp) return;
    expect((await a.status()).vpp.pid).toBe(vpp.pid);
    const growth = (await heapOf(a)) - heap;
    console.log(`VPP's heap grew by ${growth >> 10} KiB, and may grow by ${allowed >> 10} KiB.`);
    expect(growth).toBeLessThan(allowed);
  });
}

describe("the services of an eBPF node", () => suite("ebpf"));
describeWithVpp("the services of a VPP node", () => suite("vpp"));
