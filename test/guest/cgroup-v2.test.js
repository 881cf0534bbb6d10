/** A kubelet, containerd and the guard under cgroup v2, which the computer that runs the tests need not have. */
import { expect, it, onTestFinished } from "vitest";
import { CACHE } from "../rig/announce.js";
import { bootGuest } from "../rig/guest.js";
import { clusterImages, tapwrightImage } from "../rig/images.js";
import { ROOT } from "../rig/machine.js";
import { describeWithVpp } from "../rig/requirements.js";

const SECONDS = 3000;

describeWithVpp("a cluster under cgroup v2", () => {
  it("serves a pod, and its guard gives the NIC back while all pods are frozen", {
    timeout: 1000 * (SECONDS + 600),
  }, async () => {
    await clusterImages();
    await tapwrightImage({ vpp: true });
    const machine = await bootGuest(["-m", "8G"]);
    onTestFinished(() => machine.stop());
    await machine.sh(`hostname guest; ln -s /proc/self/fd /dev/fd; mount -t cgroup2 cgroup2 /sys/fs/cgroup
      echo +cpu +cpuset +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
      modprobe -a overlay nf_tables; mkdir /scratch; mount -t tmpfs -o size=6G scratch /scratch`);
    const environment = ["env", "TMPDIR=/scratch", `TAPWRIGHT_CACHE=${CACHE}`, `TAPWRIGHT_SLOW=${machine.slow}`];
    const script = `${ROOT}test/rig/cluster/under-cgroup-v2.js`;
    const { code, stdout, stderr } = await machine.run([...environment, process.execPath, script], {
      timeout: SECONDS,
    });
    expect(code, stderr).toBe(0);
    expect(JSON.parse(stdout)).toEqual({
      peer: "192.168.0.1",
      vpp: expect.stringMatching(/^0::.*kubepods/),
      guard: expect.toSatisfy((path) => path.startsWith("0::") && !path.includes("kubepods")),
      log: expect.stringContaining("gave eth0 back to Linux"),
    });
  });
});
