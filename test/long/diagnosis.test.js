import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { newKeys } from "../rig/keys.js";
import { Lab } from "../rig/lab.js";
import { NODE_PORT, RANGES, VIPS, WEB_ON_B } from "../rig/paths.js";
import { describeInOrder, describeWithVpp } from "../rig/requirements.js";

const POLICY = [
  { action: "allow", ports: [9998] },
  { action: "deny", protocol: "udp", ports: ["9998-9999"] },
];
const EMPTY = { name: "empty", clusterIPs: ["10.96.0.2"], ports: [{ port: 80 }] };

function diagnosisSuite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const [a] = await cluster(lab, [dataplane, "ebpf"], {
      cluster: RANGES,
      services: [WEB_ON_B, EMPTY],
      policy: POLICY,
    });
    await lab.backend("b-pod", 8080);
    const web = await a.addPod("web", { env: { CNI_ARGS: "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web" } });
    return { a, web };
  });

  let started = 0;
  /** Starts a command of node a, and waits for its first line. */
  async function start(greeting, ...args) {
    const { lab, a } = shared;
    const log = `/run/lab/command-${started++}`;
    const pid = await lab.daemon("a", [...a.command, ...args, "--config", a.file], log);
    const output = () => lab.machine.call("read", { path: log });
    await lab.eventually(async () => expect(await output()).toContain(greeting));
    return { output, stop: (signal = "INT") => a.stop(signal, pid), exit: () => a.exit(10, pid) };
  }

  const denied = () =>
    shared.lab.datagrams("ext", "web", shared.web.addresses[1], [10], { port: 9999, tries: 1, timeout: 0.05 });
  const dumped = async (file) =>
    (await shared.lab.machine.sh(`tcpdump -nr - <${file} 2>/dev/null`)).split("\n").filter(Boolean);

  describeInOrder("diagnosis", () => {
    it("counts a drop in status, and shows it to two monitors with the pod's name", async () => {
      const { lab, a, web } = shared;
      const [json, text] = await Promise.all([start("watching", "monitor", "--json"), start("watching", "monitor")]);
      expect(await a.dropsDuring(denied)).toMatchObject({ policy_deny: 1 });
      await lab.eventually(async () => {
        const events = (await json.output())
          .trim()
          .split("\n")
          .slice(1)
          .map((line) => JSON.parse(line));
        expect(events.filter(({ reason }) => reason === "policy_deny")).toMatchObject([
          {
            origin: "uplink",
            protocol: "udp",
            source: Lab.EXT[1],
            destination: web.addresses[1],
            destinationPort: 9999,
            destinationPod: "shop/web",
          },
        ]);
        expect(await text.output()).toMatch(/policy_deny from uplink.*:9999 \(shop\/web\)/);
      });
      await lab.sh(
        "web",
        "ip address add 10.244.1.99 dev eth0; ping -c 1 -W 0.1 -I 10.244.1.99 10.244.1.2 || true; ip address delete 10.244.1.99 dev eth0",
      );
      await lab.eventually(async () =>
        expect(await text.output()).toMatch(/spoofed_source from pod.*icmp 10\.244\.1\.99 > 10\.244\.1\.2 /),
      );
      expect([await json.stop(), await text.stop()]).toEqual([0, 0]);
    });

    it.each([
      ["shop/web", "b-pod", () => shared.web.addresses[0]],
      ["10.244.1.3", "b-pod", () => shared.web.addresses[1]],
      ["uplink", "ext", () => shared.web.addresses[0]],
      ["host", "ext", () => shared.a.addresses[1]],
      ["host", "web", () => shared.a.addresses[0]],
    ])("captures %s as %s pings it, in both directions", async (where, source, address) => {
      const filter = "icmp[0] == 0 or icmp[0] == 8 or (icmp6 and ip6[40] & 254 == 128)";
      const capture = await start(
        "capturing",
        "capture",
        where,
        "--output",
        "/run/lab/pcap",
        "--count",
        "4",
        "--filter",
        filter,
      );
      await shared.lab.sh(source, `bash -c 'echo x >/dev/udp/${address()}/9'; ping -c 3 -i 0.05 ${address()}`);
      expect(await capture.exit()).toBe(0);
      const lines = await dumped("/run/lab/pcap");
      expect(lines.map((line) => /echo (\w+)/.exec(line)?.[1])).toEqual(["request", "reply", "request", "reply"]);
      expect(lines.every((line) => line.includes(address()))).toBe(true);
    });

    it("captures into a pipe, and leaves nothing behind when it is killed", async () => {
      const { lab, a } = shared;
      const before = await a.state();
      const piped = a.sh(
        `${a.command.join(" ")} -c ${a.file} capture uplink --seconds 8 2>/dev/null | tcpdump -c 1 -nr - udp port 4789 2>/dev/null`,
      );
      const stop = await lab.stream("a-pod", "b-pod", lab.b.pod.addresses[0], 50);
      expect(await piped).toContain("VXLAN");
      await stop();
      await (await start("capturing", "capture", "uplink", "--output", "/run/lab/pcap")).stop("KILL");
      if (dataplane === "vpp")
        await lab.eventually(async () => expect(await a.vppctl("pcap trace status")).toContain("disabled"));
      await sleep(100);
      expect([await a.state(), await lab.machine.sh("ls /tmp | grep '^tapwright-.*pcap' || true")]).toEqual([
        before,
        "",
      ]);
    });

    it.each([
      [["capture", "nobody"], "is no pod of this node"],
      [["capture", "uplink", "--filter", "port of call"], "--filter:"],
      [["explain", "shop/nobody", "web"], '"shop/nobody" is no address'],
      [["explain", "shop/web", "web:70000"], "is not a port"],
      [["explain", "10.244.1.3", "fd00::2"], "of one family"],
    ])("refuses %j", async (args, message) => {
      expect(await shared.a.cli(...args)).toMatchObject({
        code: 2,
        stdout: "",
        stderr: expect.stringContaining(message),
      });
    });

    it.each([
      [
        ["shop/web", "web"],
        0,
        /service web\. Its backend is 10\.244\.2\.2:8080[\s\S]*peer b.*VXLAN, with an MTU of 1450/,
      ],
      [["shop/web", "empty:80"], 1, /STOP service .*no backend/],
      [["shop/web", `[${Lab.EXT[1]}]:443`], 0, /masquerade .*replaced[\s\S]*route to ::\/0 leads out by eth0/],
      [[Lab.EXT[0], "shop/web:9999", "--protocol", "UDP"], 1, /STOP policy .*policy\[1\] says deny/],
      [[Lab.EXT[0], `a:${NODE_PORT}`], 0, /service web/],
      [["host", "10.244.1.77"], 1, /No pod has that address/],
    ])("explains %j", async (args, code, says) => {
      expect(await shared.a.cli("explain", ...args)).toMatchObject({ code, stdout: expect.stringMatching(says) });
    });

    it("says where what is programmed differs from the explanation", async () => {
      const { a, web } = shared;
      await a.signal("STOP");
      try {
        if (dataplane === "vpp") await a.vppctl("set interface state tun2 down");
        else await a.sh(`ip route delete ${web.addresses[0]}`);
        await expect(a.sh(`ping -c 1 -W 0.2 ${web.addresses[0]}`)).rejects.toThrow();
        const { code, stdout } = await a.cli("explain", "host", "shop/web");
        expect([code, stdout]).toEqual([
          1,
          expect.stringMatching(/to .*shop\/web.*\n +DIFFERS .*(10\.244\.1\.3\/32.* is missing|tun2 has up false)/),
        ]);
      } finally {
        await a.signal("CONT");
      }
      await a.cli("resync");
      expect((await a.cli("explain", "host", "shop/web")).code).toBe(0);
    });

    it.runIf(dataplane === "vpp")("leaves VPP no closed socket to poll for ever", async () => {
      const { lab, a } = shared;
      const [pid] = await a.vppPids();
      const descriptors = () => lab.machine.sh(`ls /proc/${pid}/fd | wc -l`);
      const before = await descriptors();
      for (let round = 0; round < 2; round++) {
        // Forwarding leaves VPP's errno at EAGAIN, by which it then judges the end of a client's stream.
        await lab.tcp("web", "ext", Lab.EXT[0]);
        await a.status();
        await a.cli("plan");
        await lab.eventually(async () => expect(await descriptors()).toBe(before), 1);
      }
    });

    it("has a short status, and lists pods, services, peers and flows", async () => {
      const { lab, a } = shared;
      const client = await lab.dial("web", VIPS[0], 80);
      await client.chat();
      const shown = async (...args) => (await a.cli("status", ...args)).stdout;
      const summary = await shown();
      expect(summary).toMatch(/^pods: 2$/m);
      expect(summary.split("\n").length).toBeLessThanOrEqual(24);
      expect(await shown("pods")).toMatch(/^shop\/web +10\.244\.1\.3,/m);
      expect(await shown("services")).toMatch(/^web +10\.96\.0\.1,\S+ +80\/udp +30080 +2$/m);
      expect(await shown("peers")).toMatch(/^b +192\.168\.0\.2 +vxlan/m);
      expect(await shown("flows")).toMatch(/^tcp +shop\/web +10\.244\.1\.3:\d+ +10\.96\.0\.1:80 +10\.244\.2\.2:8080 /m);
      await client.close();
    });

    it("bundles a running node and a broken one, without the keys and tokens that were planted", async () => {
      const { lab, a } = shared;
      const { machine } = lab;
      const keys = [newKeys().privateKey, newKeys().privateKey];
      const tokens = [
        "eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJ4In0.c2lnbmF0dXJl",
        "abcdef.0123456789abcdef",
        "hunter2-in-a-comment",
        "s3cr3t-under-a-name",
      ];
      const unpack = async () => {
        expect(await a.cli("bundle", "--output", "/run/lab/bundle.tgz")).toMatchObject({ code: 0 });
        const all = await machine.sh("tar -xzOf /run/lab/bundle.tgz");
        for (const secret of [...keys, Buffer.from(keys[0], "base64").toString("hex"), ...tokens])
          expect(all).not.toContain(secret);
        return (name) => machine.sh(`tar -xzOf /run/lab/bundle.tgz tapwright-bundle/${name}`);
      };
      await machine.sh(`umask 077; echo ${keys[0]} >${a.runDir}/wireguard.key`);
      if (dataplane === "vpp") await a.reload({ wireguard: { enabled: true } });
      await a.sh(`ip link set lo alias '${tokens[0]} ${keys[0]}'`);
      const running = await unpack();
      expect(JSON.parse(await running("status.json"))).toMatchObject({ ready: true, dataplane });
      expect(await running("verify.txt")).toContain("CHECK");
      expect(await running("logs/agent.log")).toContain(`ready on ${dataplane}`);
      expect(await running(dataplane === "vpp" ? "vppctl/show-interface.txt" : "maps/pods.txt")).toMatch(
        /host-eth0|0af40103/,
      );
      await a.stop("KILL");
      const text = `runDir: ${a.runDir}\n# ${tokens[2]}\nwireguard: { privateKey: ${keys[1]}\npassword: "${tokens[3]}"\njoin: ${tokens[1]}\n`;
      await machine.call("write", { path: a.file, text });
      const broken = await unpack();
      expect(await broken("config.yaml")).toContain("privateKey: [redacted]");
      expect(await broken("status.json")).toContain("no agent is running");
      expect(await broken("host/addresses.txt")).toContain("192.168.0.1/24");
    });
  });
}

describe("on eBPF", () => diagnosisSuite("ebpf"));
describeWithVpp("on VPP", () => diagnosisSuite("vpp"));
