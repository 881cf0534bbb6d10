import { inLab, inTurns, ratio, timed } from "./measure.js";

const ROUTES = 100_000;
const prefixOf = (n) => `100.${64 + (n >> 16)}.${(n >> 8) & 255}.${n & 255}/32`;

/** From the start of `ip -batch` until VPP has the last route, against `ip -batch` on a node with no agent. */
export const mirror = () =>
  inLab({ nodes: ["a", "b"] }, async (lab) => {
    const { a, b, machine } = lab;
    for (const verb of ["add", "del"]) {
      const text = Array.from({ length: ROUTES }, (_, n) => `route ${verb} ${prefixOf(n)} via 192.168.0.254\n`).join(
        "",
      );
      await machine.call("write", { path: `/run/lab/${verb}`, text });
    }
    await a.start();
    const last = prefixOf(ROUTES - 1);
    const mirrored = async () => (await a.vppctl(`show ip fib table 0 ${last}`)).includes(last);
    const contender = (node, settled) => async () => {
      const seconds = await timed(() => node.sh("ip -batch /run/lab/add").then(() => settled(true)));
      await node.sh("ip -batch /run/lab/del").then(() => settled(false));
      return seconds;
    };
    const ours = contender(a, (wanted) => lab.until(async () => (await mirrored()) === wanted, 120));
    return [
      ratio(
        "Mirroring 100,000 routes into VPP / ip -batch",
        await inTurns(
          5,
          ours,
          contender(b, () => {}),
        ),
        "s",
        { atMost: 2 },
      ),
    ];
  });
