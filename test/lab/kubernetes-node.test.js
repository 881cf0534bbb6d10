/** What the agent takes from its Node and its cluster, and what it tells them. The tests are one story, in order. */
import { expect, it } from "vitest";
import { VPP_BINARY } from "../rig/announce.js";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { ApiServer, nodeObject, serviceObjects } from "../rig/kubernetes.js";
import { ROOT } from "../rig/machine.js";
import { describeInOrder, describeWithKubernetes } from "../rig/requirements.js";

const KUBEADM = {
  apiVersion: "v1",
  kind: "ConfigMap",
  metadata: { name: "kubeadm-config", namespace: "kube-system" },
  data: { ClusterConfiguration: "networking:\n  dnsDomain: cluster.local\n  podSubnet: 10.244.0.0/16,fd10:244::/48\n" },
};
const DEPARTED = { type: "NetworkUnavailable", status: "True", reason: "CalicoIsDown" };

function story() {
  const dataplane = VPP_BINARY ? "vpp" : "ebpf";
  const shared = sharedLab(namespaces, {}, async (lab) => {
    const { a } = lab;
    const api = await ApiServer.start(lab);
    const { metadata, status, ...node } = nodeObject(a);
    await api.kubectl(["apply", "-k", `${ROOT}config/kubernetes/base`]);
    await api.apply(
      KUBEADM,
      {
        ...node,
        spec: {},
        metadata: { ...metadata, labels: { tier: "fast" } },
        status: { ...status, conditions: [DEPARTED] },
      },
      nodeObject({ name: "b", addresses: ["192.168.0.2"], podCidrs: ["10.244.2.0/24"] }),
    );
    await api.mountToken("a");
    // Nothing answers at the service's address, as after a reboot without kube-proxy.
    a.environment = { KUBERNETES_SERVICE_HOST: "10.96.0.1", NODENAME: "a" };
    await lab.sh("rtr", "ip route add blackhole 10.96.0.0/12");
    const overrides = [
      { nodeSelector: { tier: "fast" }, config: { dataplane, uplinks: [{ name: "eth0" }] } },
      { nodeSelector: { debug: "true" }, config: { policy: [{ action: "deny", protocol: "udp", ports: [7000] }] } },
    ];
    await a.configure({
      node: undefined,
      nodes: undefined,
      cluster: undefined,
      dataplane: "ebpf",
      uplinks: [],
      kubernetes: {},
      overrides,
    });
    return { api, a };
  });

  const expectCondition = (wanted) =>
    shared.lab.eventually(async () => {
      const { status } = JSON.parse(await shared.api.kubectl(["get", "node/a", "--output=json"]));
      expect(status.conditions.find(({ type }) => type === "NetworkUnavailable")).toMatchObject(wanted);
    });

  it("says why it cannot reach the API server, and takes a mended config while it waits", async () => {
    const { lab, api, a } = shared;
    const hint = expect.stringContaining("set kubernetes.server");
    await a.spawn();
    expect(await a.json("check")).toMatchObject({ ok: false, problems: expect.arrayContaining([hint]) });
    await lab.eventually(async () => expect(await a.status()).toMatchObject({ ready: false, problems: [hint] }), 5);
    expect((await a.cni("STATUS")).output).toMatchObject({ code: 50, msg: hint });
    await a.configure({ ...a.config, kubernetes: { server: api.url } });
    await lab.eventually(async () => expect(await a.status()).toMatchObject({ dataplane }));
  });

  it("keeps new pods off a Node without a pod range, says why in an Event, and opens it when the range comes", async () => {
    const { lab, api, a } = shared;
    await expectCondition({ status: "True", message: expect.stringContaining("has no pod range") });
    await lab.eventually(async () =>
      expect(await api.kubectl(["describe", "node/a"])).toMatch(/NetworkProblem.*no pod range/),
    );
    expect(await a.status()).toMatchObject({ ready: false });
    await api.send([["PATCH", "/api/v1/nodes/a", { spec: nodeObject(a).spec }]]);
    await expectCondition({ status: "False", reason: "TapwrightIsUp" });
    expect(await a.json("check")).toMatchObject({ ok: true, dataplane, problems: [] });
  });

  it("takes the ranges from the cluster, and follows its labels", async () => {
    const { lab, api, a } = shared;
    const pod = await a.addPod("pod");
    await lab.backend("pod", 8080);
    const ranges = { apiVersion: "networking.k8s.io/v1", kind: "ServiceCIDR", metadata: { name: "more" } };
    await api.apply({ ...ranges, spec: { cidrs: ["10.97.0.0/16"] } }, ...serviceObjects("web", 1, [pod]));
    const served = async () =>
      expect(await lab.visit("a", "fd10:96::1:1", 80, { timeout: 0.5 })).toMatchObject({ backend: "pod" });
    await lab.eventually(served);
    await lab.eventually(async () =>
      expect(await a.sh("ip route show proto 119")).toMatch(/10\.96\.0\.0\/16[^]*10\.97\.0\.0\/16/),
    );

    const delivers = () => lab.delivers("ext", "a", a.addresses[0], [100], { port: 7000, tries: 1, timeout: 0.2 });
    expect(await delivers()).toBe(true);
    await api.kubectl(["label", "node/a", "debug=true"]);
    await lab.until(async () => !(await delivers()));
    await lab.until(async () => (await a.json("verify")).ok);
  });

  it("may write its own Node's condition and Events, and nothing else", async () => {
    const { api } = shared;
    const token = await shared.lab.machine.call("read", { path: "/run/secrets/kubernetes.io/serviceaccount/token" });
    const attempt = (args, stdin) =>
      api.kubectl([`--token=${token}`, ...args], stdin).then(
        () => "allowed",
        ({ message }) => message,
      );
    const patch = (node, body) =>
      attempt(["patch", `node/${node}`, "--subresource=status", "--patch", JSON.stringify(body), "--dry-run=server"]);
    // kubectl reads the object first, which the agent has no need to.
    await api.kubectl(["create", "clusterrole", "getter", "--verb=get", "--resource=nodes,nodes/status"]);
    await api.kubectl([
      "create",
      "clusterrolebinding",
      "getter",
      "--clusterrole=getter",
      "--serviceaccount=kube-system:tapwright",
    ]);
    const event = (name) =>
      attempt(
        ["create", "--raw=/api/v1/namespaces/default/events", "-f", "-"],
        JSON.stringify({ metadata: { generateName: "e" }, involvedObject: { kind: "Node", name } }),
      );
    expect([await patch("a", { status: { conditions: [DEPARTED] } }), await event("a")]).toEqual([
      "allowed",
      "allowed",
    ]);
    expect(await patch("b", { status: { conditions: [DEPARTED] } })).toContain("its own Node only");
    expect(await event("b")).toContain("about its own Node only");
    for (const body of [
      { metadata: { labels: { tier: null } } },
      { metadata: { annotations: { more: "" } } },
      { status: { addresses: [{ type: "InternalIP", address: "192.168.0.2" }] } },
      { status: { conditions: [{ type: "Ready", status: "False" }] } },
    ])
      expect(await patch("a", body)).toContain("nothing of a Node but its condition");
  });

  it("names the age of the cluster's state while the server is away, and is not ready once that is too old", async () => {
    const { lab, a } = shared;
    await a.stop("KILL");
    await lab.sh("rtr", "ip rule add to 203.0.113.2 ipproto tcp dport 6443 prohibit");
    for (const [minutes, ready, words] of [
      [1, true, "out of date"],
      [10, false, "more than 5 minutes old"],
    ]) {
      await lab.machine.sh(`touch -d '${minutes} minutes ago' ${a.runDir}/cluster.json`);
      await a.spawn();
      const wanted = { ready, state: "running", problems: [expect.stringContaining(words)] };
      await lab.eventually(async () => expect(await a.status()).toMatchObject(wanted));
      expect((await a.status()).cluster.ageSeconds).toBeGreaterThanOrEqual(minutes * 60);
      if (ready) await a.stop("KILL");
    }
    await lab.sh("rtr", "ip rule delete prohibit");
    await a.ready(({ problems, cluster }) => problems.length === 0 && cluster.ageSeconds === 0);
  });

  it("closes the node as it stops, and takes the condition off at an uninstall", async () => {
    const { api, a } = shared;
    expect(await a.stop()).toBe(0);
    await expectCondition({ status: "True", reason: "TapwrightIsAbsent" });
    await a.cli("uninstall", "--bin-dir", "/run/lab/cni", "--conf-dir", "/run/lab/cni");
    expect(await api.kubectl(["get", "node/a", "--output=jsonpath={.status}"])).not.toContain("NetworkUnavailable");
  });
}

describeWithKubernetes("on Kubernetes", () => describeInOrder("a node's own object", story));
