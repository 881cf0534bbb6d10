import { mkdirSync, writeFileSync } from "node:fs";

const xml = (text) => String(text).replace(/[&<>"]|\p{Cc}/gu, (c) => (c < " " ? " " : `&#${c.charCodeAt(0)};`));
const cell = (text) =>
  String(text)
    .replace(/\s+/g, " ")
    .replace(/[|<\\]/g, "\\$&");
const table = (rows) =>
  [rows[0], rows[0].map(() => "---"), ...rows.slice(1)].map((row) => `| ${row.map(cell).join(" | ")} |`).join("\n");

/** `steps` have `name`, `outcome` (passed, failed or skipped), `seconds` and `detail`. */
export function writeReport(folder, facts, steps) {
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
`,
  );
}
