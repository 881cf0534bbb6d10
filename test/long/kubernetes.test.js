import { expect, it } from "vitest";
import { namespaces, sharedLab } from "../rig/fixtures.js";
import { ApiServer, nodeObject, serviceObjects } from "../rig/kubernetes.js";
import { Lab } from "../rig/lab.js";
import { ROOT } from "../rig/machine.js";
import { describeInOrder, describeWithKubernetes, describeWithVpp } from "../rig/requirements.js";

const WEB = ["10.96.1.1", "fd10:96::1:1"];
const CLUSTER = { podCidrs: ["10.244.0.0/16", "fd10:244::/48"], serviceCidrs: ["10.96.0.0/16", "fd10:96::/108"] };

/** The tests are one story, in order. Node b runs eBPF. The periodic pass is off. */
function clusterSuite(dataplane) {
  const shared = sharedLab(namespaces, { nodes: ["a", "b"], periodicPass: false }, async (lab) => {
    const api = await ApiServer.start(lab);
    const applied = await api.kubectl(["apply", "-k", `${ROOT}config/kubernetes/base`]);
    await api.mountToken();
    await lab.forgetPodRoutes();
    const join = async (node, kind) => {
      await api.apply(nodeObject(node));
      await node.configure({
        dataplane: kind,
        node: undefined,
        nodes: undefined,
        kubernetes: {},
        cluster: CLUSTER,
      });
      node.environment = { ...api.environment, NODENAME: node.name };
      await node.start();
      node.pod = await node.addPod(`${node.name}-pod`);
      await lab.backend(node.pod.name, 8080);
    };
    await join(lab.a, dataplane);
    return { api, applied, join, a: lab.a, b: lab.b };
  });
  const served = (source, address, port = 80) => shared.lab.visit(source, address, port, { timeout: 0.5 });
  const serves = (backend, ...target) =>
    shared.lab.eventually(async () => expect(await served(...target)).toMatchObject({ backend }));

  it("applies the manifests, whose account may read no secret, and change no pod and no Node itself", async () => {
    const { api, applied, a } = shared;
    expect(applied).toContain("daemonset.apps/tapwright created");
    const can = (...what) =>
      api
        .kubectl(["auth", "can-i", "--as=system:serviceaccount:kube-system:tapwright", ...what])
        .then(Boolean, () => false);
    const asked = [can("watch", "nodes"), can("patch", "nodes"), can("list", "secrets"), can("patch", "pods")];
    expect(await Promise.all(asked)).toEqual([true, false, false, false]);
    expect(await api.kubectl(["apply", "--dry-run=server", "-k", `${ROOT}config/kubernetes/uninstall`])).toContain(
      "daemonset.apps/tapwright configured",
    );
    expect((await a.status()).problems).toEqual([]);
  });

  it("reaches a node that joins, and the API server by its service", async () => {
    const { lab, a, b, join } = shared;
    await join(b, "ebpf");
    await a.ready(({ peers }) => peers.length === 1);
    for (const address of b.pod.addresses) await lab.tcp(a.pod.name, b.pod.name, address, 5_000_000);
    await lab.sh(
      a.pod.name,
      `/usr/bin/python3 -c 'import ssl; assert ssl.get_server_certificate(("10.96.0.1", 443), timeout=5)'`,
    );
  });

  it("carries a Service's traffic, and follows its endpoints", async () => {
    const { lab, api, a, b } = shared;
    await api.apply(...serviceObjects("web", 1, [a.pod]));
    for (const address of WEB) await serves("a-pod", b.pod.name, address);
    await api.apply(...serviceObjects("web", 1, [b.pod], { ready: false }));
    await lab.until(async () => (await served(a.pod.name, WEB[0])).error === "ECONNREFUSED");
    await api.apply(...serviceObjects("web", 1, [b.pod]));
    for (const family of [0, 1]) {
      await serves("b-pod", "ext", a.addresses[family], 30001);
      for (const udp of [false, true]) {
        const visit = await lab.visit(a.pod.name, WEB[family], 80, { udp, size: udp ? 1000 : 5_000_000 });
        expect(visit).toMatchObject({ backend: "b-pod", intact: true });
      }
    }
    await lab.until(async () => (await a.json("verify")).ok);
  });

  it("drops nothing while the API server is away, starts without it, and catches up", async () => {
    const { lab, api, a, b } = shared;
    const client = await lab.dial(a.pod.name, WEB[0], 80);
    expect(await client.chat()).toMatchObject({ intact: true });
    const stop = await lab.stream(a.pod.name, b.pod.name, b.pod.addresses[0], 200);
    await api.down();
    await lab.until(async () => (await a.log()).includes("cannot read nodes"));
    await a.stop("KILL");
    expect(await a.start()).toMatchObject({ peers: [{ name: "b" }], services: { length: 2 } });
    await api.up();
    await api.apply(...serviceObjects("late", 2, [b.pod]));
    await a.ready(({ services }) => services.length === 3);
    expect(await stop()).toMatchObject({ lost: 0 });
    expect(await client.chat()).toMatchObject({ backend: "b-pod", intact: true });
  });

  it("prunes nothing while one of its lists is refused", async () => {
    const { lab, api, a } = shared;
    const grant = (resources) =>
      api.kubectl([
        "patch",
        "clusterrole",
        "tapwright",
        "--type=json",
        "-p",
        JSON.stringify([{ op: "replace", path: "/rules/0/resources", value: resources }]),
      ]);
    await a.stop("KILL");
    await grant(["services"]);
    await a.start();
    await lab.until(async () => /cannot read nodes.*forbidden/.test(await a.log()));
    expect(await a.status()).toMatchObject({ ready: true, peers: [{ name: "b" }] });
    await serves("b-pod", a.pod.name, WEB[0]);
    await grant(["nodes", "services"]);
  });

  it("removes a node that leaves, and a Service that is deleted", async () => {
    const { lab, api, a, b } = shared;
    await api.kubectl(["delete", "node/b", "service/web"]);
    await a.ready(({ peers, services }) => peers.length === 0 && services.length === 2);
    await lab.until(async () => !(await lab.delivers(a.pod.name, b.pod.name, b.pod.addresses[0])));
    expect(await served(a.pod.name, WEB[0])).toHaveProperty("error");
    await lab.tcp("a", "ext", Lab.EXT[0]);
    expect(await a.stop()).toBe(0);
  });
}

describeWithKubernetes("on Kubernetes", () => {
  describeInOrder("an eBPF node", () => clusterSuite("ebpf"));
  describeWithVpp("with VPP", () => describeInOrder("a node", () => clusterSuite("vpp")));
});
