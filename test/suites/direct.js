import { describe, expect, it } from "vitest";
import { sharedLab } from "../rig/fixtures.js";
import { cluster } from "../rig/kernel-node.js";
import { carriagesDuring, moveEverything, RANGES, visitThrough, WEB_ON_B } from "../rig/paths.js";

/** `overlay.mode: direct` between nodes of the given kinds. Node b has the service's backend. */
export function directSuite(boot, kinds, { bulk = 10_000_000, wire = "veth" } = {}) {
  const names = kinds.map((_, position) => String.fromCharCode(97 + position));
  const shared = sharedLab(boot, { nodes: names, wire }, async (lab) => {
    await lab.forgetPodRoutes();
    const nodes = await cluster(lab, kinds, {
      overlay: { mode: "direct" },
      cluster: RANGES,
      services: [WEB_ON_B],
      policy: [{ action: "deny", ports: [9999] }],
    });
    await lab.backend("b-pod", 8080);
    return { nodes };
  });
  const pairs = kinds.flatMap((from, i) => kinds.map((to, j) => ({ from, to, i, j }))).filter(({ i, j }) => i < j);

  describe.each(pairs)("between $from (node $i) and $to (node $j)", ({ i, j }) => {
    it("moves TCP and UDP at the uplink's full MTU", () =>
      moveEverything(shared.lab, shared.nodes[i], shared.nodes[j], { bulk, mtu: 1500 }));

    it("sends no tunnel, keeps the pod's address, and takes one off the TTL at each node", async () => {
      const { lab } = shared;
      const ends = [shared.nodes[i], shared.nodes[j]];
      const seen = await carriagesDuring(lab, ends, async () => {
        for (const [{ pod: source }, { pod: sink }] of [ends, ends.toReversed()])
          for (const family of [0, 1])
            expect(
              await lab.datagrams(source.name, sink.name, sink.addresses[family], [100], { ttl: 9 }),
            ).toMatchObject([{ intact: true, ttl: 7, from: source.addresses[family] }]);
      });
      expect(seen).toEqual(["bare"]);
    });
  });

  const ours = kinds.map((kind, i) => ({ kind, i })).filter(({ kind }) => kind !== "kernel");
  describe.each(ours)("on $kind (node $i)", ({ i }) => {
    it("serves a cluster IP and a NodePort", () => visitThrough(shared.lab, shared.nodes[i]));

    it("applies its policy to other nodes' pods", async () => {
      const { lab } = shared;
      const [{ pod }, other] = [shared.nodes[i], shared.nodes.at(-1)];
      for (const address of pod.addresses) {
        const delivers = (port) =>
          lab.delivers(other.pod.name, pod.name, address, [100], { port, tries: 1, timeout: 0.3 * lab.machine.slow });
        expect([await delivers(9998), await delivers(9999)], address).toEqual([true, false]);
      }
    });

    it("lets no pod send from another's address", async () => {
      const { lab } = shared;
      const [node, other] = [shared.nodes[i], shared.nodes.at(-1)];
      for (const [family, forged] of [`10.244.${i + 1}.99`, `fd10:244:0:${i + 1}::99`].entries()) {
        const target = other.pod.addresses[family];
        const delivers = () =>
          lab.delivers(node.pod.name, other.pod.name, target, [100], { timeout: 0.3 * lab.machine.slow });
        expect(await delivers()).toBe(true);
        await lab.sh(
          node.pod.name,
          `ip address add ${forged} dev eth0 ${family ? "nodad" : ""}; ip route add ${target} dev eth0 src ${forged}`,
        );
        const arrived = await delivers();
        await lab.sh(node.pod.name, `ip route delete ${target}; ip address delete ${forged} dev eth0`);
        expect(arrived, forged).toBe(false);
      }
    });

    it("shows the paths, and has nothing left to do", async () => {
      const node = shared.nodes[i];
      const { peers, problems } = await node.status();
      expect([problems, new Set(peers.map(({ path }) => path))]).toEqual([[], new Set(["direct"])]);
      expect(await node.json("plan")).toMatchObject({ steps: [] });
    });
  });
}
