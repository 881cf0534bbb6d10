import { setTimeout as sleep } from "node:timers/promises";
import { ROOT } from "./machine.js";
import { TWO_WORKERS } from "./workers.js";

export const CLI = `${ROOT}dist/src/cli/main.js`;

/** A lab node, driven as an operator and a container runtime would drive it. */
export class LabNode {
  /** How its processes enter its namespace. This way also gives each a mount namespace that dies with it. */
  enter;
  /** Of its agent and its commands. */
  environment = {};
  plugin = `${ROOT}dist/native/tapwright-cni`;
  command = [process.execPath, CLI];
  /** The pids of the VPP managers that have been started, the newest last. */
  managers = [];

  constructor(lab, name, number) {
    this.lab = lab;
    this.machine = lab.machine;
    this.name = name;
    this.addresses = [`192.168.0.${number}`, `fd00::${number}`];
    this.nicMac = `52:54:00:00:00:0${number}`;
    this.podCidrs = [`10.244.${number}.0/24`, `fd10:244:0:${number}::/64`];
    this.runDir = `/run/lab/${name}/run`;
    this.file = `/run/lab/${name}/config.yaml`;
    this.logFile = `/run/lab/${name}/log`;
    this.enter = ["ip", "netns", "exec", name];
  }

  get entry() {
    return { name: this.name, addresses: this.addresses, podCidrs: this.podCidrs };
  }

  /** Writes the config: the lab's cluster, with `changes` laid over it. */
  async configure(changes = {}) {
    this.config = {
      node: this.name,
      dataplane: "vpp",
      runDir: this.runDir,
      maxPods: 8,
      ...this.lab.settings,
      uplinks: [{ name: "eth0" }],
      cluster: { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/12"] },
      nodes: this.lab.nodes.map((node) => node.entry),
      ...changes,
    };
    if (process.env.TAPWRIGHT_TWO_WORKERS === "1" && this.name === "a") this.config.vpp ??= TWO_WORKERS;
    await this.machine.call("write", { path: this.file, text: JSON.stringify(this.config) });
    return this;
  }

  /** Changes the config of a running agent, and waits for its verdict. */
  async reload(changes) {
    const verdicts = async () => (await this.log()).match(/(reloaded the|kept the running) config[^\n]*/g) ?? [];
    const before = (await verdicts()).length;
    await this.configure({ ...this.config, ...changes });
    await this.signal("HUP");
    return this.machine.until(async () => (await verdicts())[before] ?? false);
  }

  cli(...args) {
    return this.machine.run([...this.enter, ...this.command, ...args, "--config", this.file], {
      env: this.environment,
    });
  }

  async json(command) {
    const { stdout, stderr } = await this.cli(command, "--json");
    if (!stdout) throw new Error(stderr);
    return JSON.parse(stdout);
  }

  async spawn(env = {}) {
    const argv = [...this.enter, ...this.command, "run", "--config", this.file];
    const timer = this.lab.periodicPass ? {} : { NODE_OPTIONS: `--import ${ROOT}test/rig/no-periodic-pass.js` };
    const environment = { ...timer, ...this.environment, ...env };
    this.pid = await this.machine.call("spawn", { argv, log: this.logFile, env: environment });
  }

  /** Resolves with the manager's pid once it is on duty or standing by. */
  async startManager() {
    const log = `${this.logFile}-manager-${this.managers.length}`;
    const argv = [...this.enter, ...this.command, "vpp", "--config", this.file];
    const pid = await this.machine.call("spawn", { argv, log, env: this.environment });
    this.managers.push(pid);
    await this.machine.until(async () => /managing VPP|stands by/.test(await this.machine.call("read", { path: log })));
    return pid;
  }

  /** In a lab without the periodic resync, asks for one now. */
  resync() {
    return this.signal("USR2");
  }

  /** The number of passes that have read the whole dataplane. The figure may be a second old. */
  async fullPasses() {
    return Number(/reconcile_seconds_count\{scope="full"\} (\d+)/.exec((await this.get("/metrics")).body)[1]);
  }

  /** The plugin's answer comes from the same writer as the resync, and so after it. */
  async resyncAndWait() {
    await this.resync();
    await sleep(20);
    await this.cni("CHECK", "nobody");
  }

  async start(env) {
    if (!this.config) await this.configure();
    await this.spawn(env);
    return this.ready();
  }

  /** Straight from the agent's socket: the command takes seconds in a guest. */
  async status() {
    return JSON.parse(await this.machine.call("ask", { path: `${this.runDir}/agent.sock`, request: "status" }));
  }

  async ready(accept = () => true, seconds = 30) {
    const attempt = async () => {
      if ((await this.exit(0)) !== null) throw Object.assign(new Error("the agent ended"), { final: true });
      const status = await this.status();
      return status.ready && accept(status) && status;
    };
    // In a guest, asking often takes the CPU from the agent that is starting.
    return this.machine.until(attempt, seconds, 25 * this.machine.slow).catch(async (cause) => {
      throw new Error(`node ${this.name} is not ready: ${cause.message}\n${(await this.log()).slice(-4000)}`, {
        cause,
      });
    });
  }

  signal(signal, pid = this.pid) {
    return this.machine.call("kill", { pid, signal });
  }

  /** The exit status, negative for a signal, or null if it is still running. */
  exit(seconds = 60, pid = this.pid) {
    return this.machine.call("wait", { pid, timeout: seconds * this.machine.slow });
  }

  async stop(signal = "TERM", pid = this.pid) {
    await this.signal(signal, pid);
    return this.exit(60, pid);
  }

  async abandon() {
    for (const pid of [this.pid, ...this.managers])
      if (pid && (await this.exit(0, pid)) === null) await this.stop("KILL", pid);
    if (this.config) await this.cli("release");
  }

  log() {
    return this.machine.call("read", { path: this.logFile });
  }

  sh(script) {
    return this.lab.sh(this.name, script);
  }

  ip(command) {
    return this.lab.ip(this.name, command);
  }

  /** From the agent's HTTP endpoints. */
  async get(path, port = 9474) {
    const script = `import http.client, json; c = http.client.HTTPConnection("127.0.0.1", ${port}, timeout=10); c.request("GET", "${path}")
r = c.getresponse(); print(json.dumps({"status": r.status, "body": r.read().decode()}))`;
    return JSON.parse(await this.sh(`/usr/bin/python3 -c '${script}'`));
  }

  async vppctl(command) {
    return (await this.machine.sh(`vppctl -s ${this.runDir}/vpp/cli.sock ${command}`)).replaceAll("\r", "");
  }

  /** The drop counters that `action` raised. */
  async dropsDuring(action) {
    const before = (await this.status()).drops;
    await action();
    const raised = Object.entries((await this.status()).drops).map(([name, count]) => [name, count - before[name]]);
    return Object.fromEntries(raised.filter(([name, count]) => count > 0 && name !== "tunnel_multicast"));
  }

  vppPids() {
    return this.#pids(`vpp -c ${this.runDir}/`);
  }

  guardPids() {
    return this.#pids(`^tapwright-guard ${this.runDir} `);
  }

  async #pids(pattern) {
    const { stdout } = await this.machine.run(["pgrep", "-f", pattern]);
    return stdout.split("\n").filter(Boolean).map(Number);
  }

  /** All that `ip` and /proc say of the host's network, less what counts down or is still being worked out. */
  async state() {
    const text = await this.sh(`
      ip -d link; ip -d address; ip -4 -d route show table all; ip -6 -d route show table all | sort
      ip neigh show nud permanent | sort; tc qdisc | sort -s -k5,5; nft list tables; ip rule; ip -6 rule
      cd /proc/sys/net; grep -rs . netfilter/nf_conntrack_tcp_be_liberal ipv4/conf ipv6/conf ipv4/neigh/eth* ipv6/neigh/eth* | grep -v stable_secret | sort`);
    return text.replace(/_lft \d+sec|expires \d+sec/g, "counting").replace(/ link-netns(id)? \S+/g, "");
  }

  /** Calls the plugin as a runtime would. `pod` names both the container and its namespace. */
  async cni(command, pod, { env = {}, ...config } = {}) {
    const { code, stdout } = await this.machine.run([this.plugin], {
      stdin: JSON.stringify({
        cniVersion: "1.1.0",
        name: "lab",
        type: "tapwright",
        socket: `${this.runDir}/cni.sock`,
        ...config,
      }),
      env: {
        CNI_COMMAND: command,
        CNI_CONTAINERID: pod ?? "",
        CNI_NETNS: `/run/netns/${pod}`,
        CNI_IFNAME: "eth0",
        ...env,
      },
    });
    return { code, output: stdout ? JSON.parse(stdout) : undefined };
  }

  async addPod(name, config) {
    await this.machine.sh(`ip netns add ${name}; ip -n ${name} link set lo up`);
    const { code, output } = await this.cni("ADD", name, config);
    if (code !== 0) throw new Error(`ADD ${name}: ${JSON.stringify(output)}`);
    return { name, addresses: output.ips.map(({ address }) => address.split("/")[0]), result: output };
  }

  async removePod({ name }) {
    const { code, output } = await this.cni("DEL", name);
    if (code !== 0) throw new Error(`DEL ${name}: ${JSON.stringify(output)}`);
    await this.machine.sh(`ip netns delete ${name}`);
  }
}
