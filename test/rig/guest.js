import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { Machine, PROBE, ROOT } from "./machine.js";

const folderFrom = (script, args, env) =>
  execFileSync("sh", [`${ROOT}test/rig/${script}`, ...args], {
    encoding: "utf8",
    env: { ...process.env, ...env },
  }).trim();

/** `release` is the codename of a Debian whose kernel to take, unless TAPWRIGHT_KERNEL_DEBS names another. */
export function guestKernel(release) {
  const debs = process.env.TAPWRIGHT_KERNEL_DEBS ?? (release && folderFrom("debian-kernel.sh", [release]));
  return folderFrom("guest-kernel.sh", [], { TAPWRIGHT_KERNEL_DEBS: debs });
}

/** A QEMU guest with the distribution's kernel. It sees this computer's files read-only, and has no NIC. */
export async function bootGuest(extra = [], kernelOptions = "", { launcher = [], thread = "multi", release } = {}) {
  const folder = guestKernel(release);
  const scratch = mkdtempSync(`${tmpdir()}/tapwright-guest-`);
  // With norandmaps, QEMU translates a program's code once instead of once per process.
  const options = `console=ttyS0 quiet panic=-1 mitigations=off norandmaps net.ifnames=0 ${kernelOptions} PROBE=${PROBE} KERNEL=${folder} SEARCH=${process.env.PATH}`;
  const machine = new Machine(
    [
      launcher,
      [
        "qemu-system-x86_64",
        "-accel",
        `tcg,thread=${thread}`,
        "-machine",
        "q35",
        "-cpu",
        process.env.TAPWRIGHT_GUEST_CPU ?? "Haswell",
        "-smp",
        "2",
        "-m",
        "3G",
      ],
      ["-nodefaults", "-display", "none", "-no-reboot", "-serial", `file:${scratch}/console`],
      ["-kernel", `${folder}/vmlinuz`, "-initrd", `${folder}/initrd`, "-append", options],
      // An IOMMU has to come before every other device.
      extra,
      ["-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"],
      ["-device", "virtio-serial", "-chardev", "stdio,id=probe,signal=off", "-device", "virtserialport,chardev=probe"],
    ].flat(),
    { slow: 8 },
  );
  const stop = machine.stop.bind(machine);
  machine.stop = () => stop().finally(() => rmSync(scratch, { recursive: true, force: true }));
  const giveUp = setTimeout(() => void stop(), 180_000);
  try {
    await machine.sh("modprobe -a tun vhost_net veth bridge vxlan nf_conntrack");
    return machine;
  } catch (error) {
    error.message += readFileSync(`${scratch}/console`, "utf8");
    await machine.stop();
    throw error;
  } finally {
    clearTimeout(giveUp);
  }
}
