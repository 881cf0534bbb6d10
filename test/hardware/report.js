import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";

const xml = (text) => String(text).replace(/[&<>"]|\p{Cc}/gu, (c) => (c < " " ? " " : `&#${c.charCodeAt(0)};`));
const cell = (text) =>
  String(text)
    .replace(/\s+/g, " ")
    .replace(/[|<\\]/g, "\\$&");
const table = (rows) =>
  [rows[0], rows[0].map(() => "---"), ...rows.slice(1)].map((row) => `| ${row.map(cell).join(" | ")} |`).join("\n");

const logEnd = (path) => (existsSync(path) ? readFileSync(path, "utf8").trim().split("\n").slice(-60).join("\n") : "");

function speedTable(speeds) {
  const withRatio = (figures, name) =>
    figures === speeds.Kernel
      ? figures[name]
      : `${figures[name]} (${(figures[name] / speeds.Kernel[name]).toFixed(2)})`;
  const rowOf = (name) => [name, ...Object.values(speeds).map((figures) => withRatio(figures, name))];
  return table([
    ["Speed, and its ratio to the kernel's", ...Object.keys(speeds)],
    ...Object.keys(speeds.Kernel).map(rowOf),
  ]);
}

/** `steps` have `name`, `outcome` (passed, failed or skipped), `seconds` and `detail`. `speeds` has each path's figures. */
export function writeReport(folder, facts, steps, speeds) {
  const count = (outcome) => steps.filter((step) => step.outcome === outcome).length;
  const cases = steps.map(({ name, outcome, seconds, detail }) => {
    const tag = { passed: "system-out", failed: "failure", skipped: "skipped" }[outcome];
    return `  <testcase classname="hardware" name="${xml(name)}" time="${seconds}"><${tag}>${xml(detail)}</${tag}></testcase>`;
  });
  const properties = Object.entries(facts).map(([name, value]) => `<property name="${name}" value="${xml(value)}"/>`);
  mkdirSync(folder, { recursive: true });
  writeFileSync(
    `${folder}/junit.xml`,
    `<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="tapwright hardware" tests="${steps.length}" failures="${count("failed")}" skipped="${count("skipped")}">
  <properties>${properties.join("")}</properties>
${cases.join("\n")}
</testsuite>
`,
  );
  const results = steps.map(({ name, outcome, seconds, detail }) => [name, outcome, seconds, detail]);
  writeFileSync(
    `${folder}/report.md`,
    `# tapwright on ${cell(facts.nic)}: ${count("passed")} of ${steps.length} steps passed

${table([["Fact", "Value"], ...Object.entries(facts)])}

${table([["Step", "Outcome", "Seconds", "Detail"], ...results])}

${speeds.Kernel ? speedTable(speeds) : "Speed was not measured."}

The agent's log ends:

${logEnd(`${folder}/agent.log`).replace(/^/gm, "    ")}
`,
  );
}
