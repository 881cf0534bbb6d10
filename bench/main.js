import { cpus, release } from "node:os";
import { parseArgs } from "node:util";
import { VPP_BINARY } from "../test/rig/announce.js";
import { outages } from "./outages.js";
import { overlay } from "./overlay.js";

const { values } = parseArgs({ options: { json: { type: "boolean" } } });

const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

function summarise({ samples, atMost, atLeast, ...row }) {
  if (!samples) return row;
  const middle = median(samples);
  const target = atMost ? `<= ${atMost}` : atLeast ? `>= ${atLeast}` : undefined;
  return {
    ...row,
    median: middle,
    min: Math.min(...samples),
    max: Math.max(...samples),
    target,
    met: target && (atMost ? middle <= atMost : middle >= atLeast),
  };
}

const rows = [
  ...(await overlay()),
  ...(VPP_BINARY ? await outages() : [{ work: "VPP outages", skipped: "no vpp on PATH" }]),
].map(summarise);
const machine = { cpu: cpus()[0].model, cores: cpus().length, kernel: release() };
if (values.json) console.log(JSON.stringify({ machine, rows }));
else {
  console.log(`${machine.cores} x ${machine.cpu}, Linux ${machine.kernel}`);
  for (const { work, skipped, unit, median: middle, min, max, target, met, note = "" } of rows) {
    const verdict = target ? `target ${target}: ${met ? "met" : "MISSED"}` : "";
    console.log(
      `${work.padEnd(62)} ${skipped ? `skipped: ${skipped}` : `${middle.toFixed(2)}${unit} (${min.toFixed(2)} to ${max.toFixed(2)})  ${verdict}  ${note}`}`,
    );
  }
}
