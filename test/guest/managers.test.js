import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, onTestFinished } from "vitest";
import { labPerTest } from "../rig/fixtures.js";
import { bootGuest } from "../rig/guest.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { CLI } from "../rig/node.js";
import { describeWithVpp } from "../rig/requirements.js";
import { BESIDE, cable } from "../rig/stacks.js";

async function boot() {
  const layer = execFileSync("sh", [`${ROOT}test/rig/guest-services.sh`], { encoding: "utf8" }).trim();
  const machine = await bootGuest(["-virtfs", `local,path=${layer},mount_tag=extra,security_model=none,readonly=on`]);
  await machine.sh(
    "rm -f /etc/machine-id /.dockerenv; systemd-machine-id-setup; systemd-sysusers; ldconfig; mkdir -p /run/dbus /run/systemd; dbus-daemon --system --fork >/dev/null 2>&1",
  );
  return machine;
}

describeWithVpp("a VPP node under the host's own managers", () => {
  const bare = labPerTest(boot);

  /** A failure shows what the daemons logged. */
  async function build() {
    const lab = await bare();
    const until = lab.until.bind(lab);
    lab.until = (attempt, seconds = 8) =>
      until(attempt, seconds).catch(async (error) => {
        console.error(
          await lab.machine.sh("cd /run/lab; tail -n 25 services systemd dnsmasq a/log 2>&1 || true; ip -n a address"),
        );
        throw error;
      });
    return lab;
  }

  /** Node a with no addresses, udev running, and a server that leases it one of each family, to be renewed every 15 s. */
  async function leased() {
    const lab = await build();
    const { a, machine } = lab;
    await a.sh("ip address flush dev eth0 scope global; ip -6 route flush default");
    const ranges = [
      "--dhcp-range=192.168.0.100,192.168.0.199,2m",
      "--dhcp-range=fd00::100,fd00::1ff,64,2m",
      "--dhcp-option=option:T1,15",
    ];
    const server = await lab.advertise([...ranges, "--no-ping", "--log-dhcp", "--address=/peer.test/203.0.113.2"]);
    await machine.sh(
      "rm -rf /run/NetworkManager /run/systemd/netif /run/udev /etc/resolv.conf; mkdir -p /run/systemd/netif; chown systemd-network: /run/systemd/netif",
    );
    const start = (...argv) => lab.daemon("a", ["ip", "netns", "exec", "a", ...argv], "/run/lab/services");
    const udev = await start("/usr/lib/systemd/systemd-udevd");
    // An event from before udev listens would never settle.
    await lab.until(() => a.sh("udevadm control --ping && echo listening"));
    await machine.sh("timeout 60 ip netns exec a udevadm trigger --settle -c add -s net");
    await a.configure();
    const addresses = async () =>
      (await a.ip("address show eth0 scope global"))[0].addr_info.flatMap(({ local }) => local ?? []).sort();
    const files = () => machine.sh("find /etc/systemd/network /etc/NetworkManager /etc/udev -type f -exec md5sum {} +");

    /** Takes over and releases. At each stage the lease is renewed, the name resolves, and nothing about the host has changed. */
    async function survive(lookUp, kind) {
      const [held, before] = [await addresses(), await files()];
      // A udev that lags behind the network manager must not matter.
      const lagging = async (change) => {
        const signal = (name) => machine.call("kill", { pid: udev, signal: name });
        await signal("STOP");
        await Promise.all([change(), sleep(5000).then(() => signal("CONT"))]);
      };
      for (const change of [() => a.start(), () => lagging(() => a.stop())]) {
        await change();
        const acknowledged = async () => (await server()).split("DHCPACK").length;
        await sleep(5000);
        const count = await acknowledged();
        await lab.until(async () => (await acknowledged()) > count, 10);
        await lab.eventually(async () => expect(await addresses()).toEqual(held));
        await lab.eventually(async () => expect(await a.sh(lookUp)).toContain(Lab.EXT[0]));
        const [link] = await a.ip("-d link show eth0");
        expect([link.address, link.linkinfo.info_kind]).toEqual([a.nicMac, (await a.exit(0)) === null ? kind : "veth"]);
        await lab.tcp("a", "ext", Lab.EXT[0], 100_000);
      }
      expect(await files()).toBe(before);
      expect(await server()).not.toContain("DHCPDECLINE");
    }

    return {
      lab,
      a,
      machine,
      server,
      start,
      survive,
      configured: () => lab.until(async () => (await addresses()).length === 2),
    };
  }

  it("keeps its leases, its DHCPv6 identity, its DNS and its MAC under systemd-networkd", async () => {
    const { a, machine, server, start, survive, configured } = await leased();
    const network = (match) =>
      machine.call("write", {
        path: "/etc/systemd/network/10-lab.network",
        text: `[Match]\n${match}\n[Network]\nDHCP=yes\nDNSSEC=no\n`,
      });
    await network("Name=eth0\nDriver=veth");
    await start("/usr/lib/systemd/systemd-networkd");
    await start("/usr/lib/systemd/systemd-resolved");
    await configured();
    expect(await a.cli("check")).toMatchObject({
      code: 1,
      stdout: expect.stringMatching(/10-lab\.network matches it by Driver/),
    });
    await network("Name=eth0");
    await a.sh("networkctl reload");
    await configured();
    await survive("resolvectl query --cache=no -4 peer.test", "tun");
    const identities = (await server()).match(/ia-na +IAID=\d+/g);
    expect([identities.length > 2, new Set(identities).size]).toEqual([true, 1]);
  });

  it("serves a bond and its VLAN that systemd-networkd made, also after that has restarted", async () => {
    const lab = await build();
    const { a, machine } = lab;
    await cable(lab, { bond: "active-backup" });
    await machine.sh(
      "rm -rf /run/systemd/netif /run/udev; mkdir -p /run/lab /run/systemd/netif /run/systemd/network; chown systemd-network: /run/systemd/netif",
    );
    const files = {
      "bond.netdev": "[NetDev]\nName=bond0\nKind=bond\n[Bond]\nMode=active-backup\nMIIMonitorSec=0.1",
      "storage.netdev": "[NetDev]\nName=storage\nKind=vlan\n[VLAN]\nId=200",
      "members.network": "[Match]\nName=m0 m1\n[Network]\nBond=bond0",
      "bond.network": `[Match]\nName=bond0\n[Network]\nVLAN=storage\nAddress=192.168.0.1/24\nAddress=fd00::1/64\nGateway=${Lab.RTR[0]}`,
      "storage.network": `[Match]\nName=storage\n[Network]\nAddress=${BESIDE.own}/24\n[Route]\nDestination=${BESIDE.routed}\nGateway=${BESIDE.router}`,
    };
    for (const [name, text] of Object.entries(files))
      await machine.call("write", { path: `/run/systemd/network/${name}`, text });
    onTestFinished(() => machine.sh("rm -r /run/systemd/network").catch(() => {}));
    const start = (program) =>
      lab.daemon("a", ["ip", "netns", "exec", "a", `/usr/lib/systemd/${program}`], "/run/lab/services");
    await start("systemd-udevd");
    await lab.until(() => a.sh("udevadm control --ping && echo listening"));
    await machine.sh("timeout 60 ip netns exec a udevadm trigger --settle -c add -s net");
    const networkd = await start("systemd-networkd");
    const expectServed = async (kind) => {
      // The manager gets the time to undo whatever it does not like.
      await sleep(5000);
      await lab.until(() => lab.pings("a", Lab.EXT[0]));
      await lab.tcp("ext", "a", a.addresses[0], 100_000);
      await lab.tcp("a", "rtr", BESIDE.routed, 100_000);
      expect((await a.ip("-d link show bond0"))[0].linkinfo.info_kind).toBe(kind);
    };
    await expectServed("bond");
    await a.configure({ uplinks: [{ name: "bond0" }] });
    await a.start();
    await expectServed("tun");
    await machine.call("kill", { pid: networkd, signal: "TERM" });
    await machine.call("wait", { pid: networkd, timeout: 30 });
    await start("systemd-networkd");
    await expectServed("tun");
    await a.stop();
    await expectServed("bond");
    expect((await a.ip("link show master bond0")).map(({ ifname }) => ifname)).toEqual(["m0", "m1"]);
  });

  it("names the profile and the remedy under NetworkManager, and with it keeps its leases, DNS and MAC", async () => {
    const { a, machine, start, survive, configured } = await leased();
    const profile = `[connection]\nid=lab\nuuid=11111111-2222-3333-4444-555555555555\ntype=ethernet\n[ethernet]\nmac-address=${a.nicMac}\n[ipv6]\naddr-gen-mode=eui64\nmethod=auto\n`;
    await machine.call("write", { path: "/etc/NetworkManager/system-connections/lab.nmconnection", text: profile });
    // That resolvconf is systemd-resolved's, which a host without it would not have.
    await machine.sh("chmod 600 /etc/NetworkManager/system-connections/*; rm -f /usr/sbin/resolvconf");
    await start("NetworkManager", "--debug");
    await configured();
    const { code, stdout } = await a.cli("check");
    const [, lines, path] = /profile "lab"\. Put the lines (.*) in (\S+),/.exec(stdout);
    expect(code).toBe(1);
    await machine.call("write", { path, text: `${lines.replace(/, | and /g, "\n")}\n` });
    await a.sh("nmcli general reload");
    await survive("getent hosts peer.test", "veth");
  });

  it("keeps VPP through a crash of the agent under the shipped units, and releases the NIC when the agent cannot come back", async () => {
    const lab = await build();
    const { a, machine } = lab;
    const before = await a.state();
    a.runDir = "/run/tapwright";
    a.file = "/etc/tapwright/tapwright.yaml";
    await a.configure();
    await machine.call("write", {
      path: "/usr/local/bin/tapwright",
      text: `#!/bin/sh\nexec ${process.execPath} ${CLI} "$@"\n`,
    });
    await machine.call("write", {
      path: "/run/lab/units/lab.target",
      text: "[Unit]\nDefaultDependencies=no\nWants=tapwright.service\n",
    });
    await machine.sh(`chmod +x /usr/local/bin/tapwright; cp ${ROOT}config/systemd/* /run/lab/units; cd /run/lab/units
      for name in sysinit basic network-online; do printf '[Unit]\\nDefaultDependencies=no\\n' >$name.target; done`);
    const systemd = [
      "env",
      "container=lab",
      "SYSTEMD_UNIT_PATH=/run/lab/units",
      "/usr/lib/systemd/systemd",
      "--unit=lab.target",
    ];
    await lab.daemon("a", ["unshare", "--pid", "--mount-proc", "--kill-child", ...systemd], "/run/lab/systemd");
    const ready = (accept) =>
      lab.until(async () => ((status) => status.ready && accept(status) && status)(await a.status()), 30);
    const killAgent = async () => a.signal("KILL", Number(await machine.sh(`pgrep -f 'main[.]js run'`)));
    const first = await ready(() => true);
    await lab.tcp("ext", "a", a.addresses[0], 1000);
    const stop = await lab.stream("ext", "a", a.addresses[0], 20);
    await killAgent();
    expect((await ready(({ pid }) => pid !== first.pid)).vpp.pid).toBe(first.vpp.pid);
    expect((await stop()).lost).toBe(0);
    await machine.call("write", { path: a.file, text: "broken" });
    await killAgent();
    await lab.eventually(async () => expect([await a.vppPids(), await a.state()]).toEqual([[], before]), 30);
  });
});
