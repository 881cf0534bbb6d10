/** Ready means that traffic passes. */
import { describe, expect, it } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { Lab } from "../rig/lab.js";
import { describeWithVpp } from "../rig/requirements.js";

const build = labPerTest();
const FOLDERS = ["--bin-dir", "/run/lab/cni/bin", "--conf-dir", "/run/lab/cni/conf"];
const NETWORK = "/run/lab/cni/conf/10-tapwright.conflist";

/** `status`, the probe, `check` and CNI STATUS all say that the node is not ready, and why. */
async function expectBlocked(node, words) {
  const saying = expect.stringContaining(words);
  await node.lab.eventually(async () =>
    expect(await node.status()).toMatchObject({ ready: false, problems: expect.arrayContaining([saying]) }),
  );
  expect(await node.get("/readiness")).toEqual({ status: 503, body: saying });
  expect(await node.json("check")).toMatchObject({ ok: false, problems: expect.arrayContaining([saying]) });
  expect((await node.cni("STATUS")).output).toMatchObject({ code: 50, msg: saying });
}

async function expectWell(node) {
  await node.ready(({ problems }) => problems.length === 0);
  expect([(await node.get("/readiness")).status, (await node.cni("STATUS")).code]).toEqual([200, 0]);
}

function carrierTest(dataplane) {
  it("is not ready while its cable is out", async () => {
    const lab = await build();
    const a = await lab.a.configure({ dataplane });
    await a.start();
    await lab.sh("wire", "ip link set to-a down");
    await expectBlocked(a, "eth0: it has no carrier");
    await lab.sh("wire", "ip link set to-a up");
    await expectWell(a);
  });
}

describeWithVpp("a VPP node", () => carrierTest("vpp"));

describe("an eBPF node", () => {
  carrierTest("ebpf");

  it("listens again when its sockets are deleted, repairs on request, and is not ready without its uplink", async () => {
    const lab = await build({ periodicPass: false });
    const a = await lab.a.configure({ dataplane: "ebpf" });
    await a.start();
    await lab.machine.sh(`rm ${a.runDir}/*.sock`);
    await lab.eventually(() => expectWell(a));
    const pod = await a.addPod("pod");
    await lab.sh("pod", "ip route flush all");
    expect(await a.json("resync")).toEqual({ ok: true, problems: [] });
    await lab.tcp(pod.name, "ext", Lab.EXT[0]);

    await a.reload({ maxPods: 9 });
    const refusal = expect.stringContaining("maxPods changes only with a restart");
    expect(await a.json("check")).toMatchObject({ ok: false, problems: [refusal] });
    expect(await a.get("/readiness")).toEqual({ status: 200, body: refusal });
    await a.sh("ip link delete eth0");
    await expectBlocked(a, "eth0: no such interface");
    await a.stop();
    expect(await a.cli("resync")).toMatchObject({ code: 1, stderr: expect.stringContaining("no agent is running") });
  });

  it("puts its CNI files back, names a config that the runtime would pick instead, and lets go at uninstall", async () => {
    const lab = await build();
    const { machine } = lab;
    const a = await lab.a.configure({ dataplane: "ebpf" });
    const files = () => machine.sh("cd /run/lab/cni; find . -type f | sort | xargs -r sha256sum");
    await a.cli("cni", "install", ...FOLDERS);
    const network = JSON.parse(await machine.call("read", { path: NETWORK }));
    network.plugins.push({ type: "tuning", sysctl: { "net.core.somaxconn": "500" } });
    await machine.call("write", { path: NETWORK, text: JSON.stringify(network) });
    await a.cli("cni", "install", ...FOLDERS);
    await a.spawn();
    await expectBlocked(a, "the CNI plugin tuning, which is not in");
    await machine.sh("touch /run/lab/cni/bin/tuning");
    const installed = await files();
    await machine.sh(`rm ${NETWORK} /run/lab/cni/bin/tapwright`);
    await lab.eventually(async () => expect(await files()).toBe(installed));

    const rival = "/run/lab/cni/conf/10-calico.conflist";
    await machine.call("write", { path: rival, text: '{ "plugins": [{ "type": "calico" }] }' });
    await expectBlocked(a, rival);
    await machine.sh(`mv ${rival} ${rival}.old`);
    await expectWell(a);
    await a.cli("cni", "uninstall", ...FOLDERS);
    expect(await machine.sh(`ls ${a.runDir} /run/lab/cni/*`)).not.toMatch(/tapwright|cni\.json/);
  });
});
