import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { basename, dirname } from "node:path";
import { createInterface } from "node:readline";
import { describe, expect, it, onTestFinished, vi } from "vitest";
import { KUBERNETES } from "../rig/announce.js";
import { ROOT } from "../rig/machine.js";

const COMMAND = `${ROOT}test/cluster/main.js`;
const sh = (script) => execFileSync("sh", ["-c", script], { encoding: "utf8" });

/** What a kubelet or kube-proxy would write, and what else a cluster could leave on this computer. */
const machineState = () =>
  sh(`
    cd /proc/sys; grep . vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max* \\
      kernel/hostname net/ipv4/ip_forward net/ipv4/conf/all/route_localnet net/netfilter/nf_conntrack_max 2>/dev/null
    cat /sys/module/nf_conntrack/parameters/hashsize 2>/dev/null
    find /sys/fs/cgroup -name 'tapwright*' -o -name 'kubepods*' -o -name k8s.io
    cut -d ' ' -f 2 /proc/mounts; ip -brief link; ip netns list; lsns --noheadings --output NS,TYPE | sort
    ls -d \${TMPDIR:-/tmp}/tapwright-cluster-* /var/lib/kubelet /etc/cni/net.d/*tapwright* /run/tapwright 2>/dev/null || true`);

/** Starts the command in a process group of its own, as a shell does, and waits for a line of its output. */
async function startUntil(args, stream, pattern) {
  const child = spawn(process.execPath, [COMMAND, ...args], { detached: true });
  const closed = once(child, "close");
  let errors = "";
  child.stderr.on("data", (chunk) => (errors += chunk));
  onTestFinished(() => void child.kill("SIGTERM"));
  const line = await new Promise((resolve, reject) => {
    createInterface(child[stream]).on("line", (each) => pattern.test(each) && resolve(each));
    void closed.then(() => reject(new Error(errors)));
  });
  return { line, closed, signal: (name) => process.kill(-Number(child.pid), name) };
}

describe("npm run cluster", () => {
  it("prints a KUBECONFIG that works from outside, and leaves nothing after Ctrl-C", async () => {
    const before = machineState();
    const args = ["--nodes", "eBPF, ebpf", "--kube-proxy", "nftables"];
    const { line, closed, signal } = await startUntil(args, "stdout", /^KUBECONFIG=/);
    const folder = dirname(line.split("=")[1]);
    const nodes = sh(`${line} HOME=${folder} ${KUBERNETES}/kubectl get nodes --no-headers`);
    expect(nodes).toMatch(/^a +Ready .*\nb +Ready .*\n$/);
    expect(machineState()).toContain(basename(folder));
    signal("SIGINT");
    expect([await closed, existsSync(folder)]).toEqual([[0, null], false]);
    expect(machineState()).toBe(before);
  });

  it("leaves nothing when it is killed halfway through its start", async () => {
    const before = machineState();
    const { signal } = await startUntil(["--nodes", "ebpf,ebpf"], "stderr", /installing tapwright/);
    signal("SIGKILL");
    await vi.waitFor(() => expect(machineState()).toBe(before), { timeout: 60_000, interval: 500 });
  });

  it.each([
    [["--nodes", "ebpf"], {}, 2, /two or three of vpp and ebpf/],
    [["--kube-proxy", "ipvs"], {}, 2, /iptables, nftables/],
    [["--nodes", "vpp,ebpf"], { PATH: "/nowhere" }, 1, /no vpp on PATH[^]*runc is not on PATH/],
    [[], { TAPWRIGHT_CACHE: "/nowhere", PATH: "/usr/sbin:/usr/bin" }, 1, /missing: .*kubelet[^]*containerd is not in/],
  ])("refuses %j with %j before anything starts", (args, env, status, message) => {
    const before = machineState();
    const result = spawnSync(process.execPath, [COMMAND, ...args], {
      env: { ...process.env, ...env },
      encoding: "utf8",
    });
    expect(result).toMatchObject({ status, stdout: "", stderr: expect.stringMatching(message) });
    expect(machineState()).toBe(before);
  });

  it("names what the kernel refuses", () => {
    const withoutNetworking = ["--bounding-set", "-net_admin", process.execPath, COMMAND];
    const { status, stderr } = spawnSync("setpriv", withoutNetworking, { encoding: "utf8" });
    expect([status, stderr]).toEqual([1, expect.stringMatching(/this kernel does not offer veth: /)]);
  });
});
