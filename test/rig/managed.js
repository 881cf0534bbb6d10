import { Lab } from "./lab.js";

export const WEB = "10.96.0.1";

/** Starts node a under a VPP manager, with two pods. The second is the backend of a service, as ext is of port 8080. */
export async function managedNode(lab, changes = {}) {
  const { a } = lab;
  const before = await a.state();
  const services = [{ name: "web", clusterIPs: [WEB], ports: ["tcp", "udp"].map(portOf) }];
  await lab.forgetPodRoutes();
  await a.configure({ services, ...changes, vpp: { manager: "external", ...changes.vpp } });
  const manager = await a.startManager();
  await a.start();
  const pods = [await a.addPod("client"), await a.addPod("server")];
  for (const name of ["server", "ext"]) await lab.backend(name, 8080);
  return {
    a,
    manager,
    pods,
    /** New connections work through the service and through masquerade, and bring their bytes back whole. */
    expectServed: async () => {
      for (const [address, port, backend] of [
        [WEB, 80, "server"],
        [Lab.EXT[0], 8080, "ext"],
      ]) {
        const { backend: found, intact } = await lab.visit("client", address, port, { size: 1_000_000 });
        if (found !== backend || !intact) throw new Error(`the pod gets no good answer from ${address}`);
      }
    },
    /** The host has its own NIC as it was, and nothing of the takeover runs. */
    expectRestored: async (seconds = 3) => {
      await lab.eventually(async () => {
        const left = [...(await a.vppPids()), ...(await a.guardPids())];
        if (left.length > 0 || (await a.state()) !== before) throw new Error(`not restored: ${left.join()} still run`);
      }, seconds);
      await lab.tcp("ext", "a", a.addresses[0], 100_000);
    },
  };
}

const portOf = (protocol) => ({ protocol, port: 80, backends: ["10.244.1.3:8080"] });
