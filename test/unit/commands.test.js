import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { afterEach, describe, expect, it, onTestFinished, vi } from "vitest";
import { parse } from "yaml";
import { status } from "../../src/cli/status.ts";
import { secondsToRecord } from "../../src/cli/tether.ts";
import { redact } from "../../src/diagnosis/bundle/redact.ts";
import { serve } from "../../src/linux/process/unix-socket.ts";
import { CLI } from "../rig/node.js";

afterEach(() => vi.restoreAllMocks());

describe("shell completion", () => {
  const script = (shell = "bash") => execFileSync(process.execPath, [CLI, "completion", shell], { encoding: "utf8" });

  it.each([
    ["tapwright ca", "capture"],
    ["tapwright -c /etc/x status pe", "peers"],
    ["tapwright explain a b --pr", "--protocol"],
    ["tapwright cni un", "uninstall"],
    ["tapwright cni install --bi", "--bin-dir"],
    ["tapwright --config st", ""],
  ])("completes %s", (line, word) => {
    const ask = `COMP_WORDS=(${line}); COMP_CWORD=${line.split(" ").length - 1}; _tapwright; echo "\${COMPREPLY[*]}"`;
    expect(execFileSync("bash", ["-c", `${script()}\n${ask}`], { encoding: "utf8" }).trim()).toBe(word);
  });

  it("works in a zsh that has loaded nothing", () => {
    // This is how zsh itself calls a function of bash's. With that HOME it writes no cache.
    const ask = "COMP_WORDS=(tapwright status pe); COMP_CWORD=2; compgen -F _tapwright";
    const env = { PATH: process.env.PATH, HOME: "/nonexistent" };
    const { stdout, stderr } = spawnSync("zsh", ["-fc", `${script("zsh")}\n${ask}`], { encoding: "utf8", env });
    expect([stdout.split(/\s/), stderr]).toEqual([expect.arrayContaining(["peers", "pods"]), ""]);
  });
});

it("fits the status of a full and troubled node on one screen", async () => {
  const runDir = mkdtempSync(`${tmpdir()}/tapwright-test-`);
  const many = (count, make) => Array.from({ length: count }, (_, position) => make(position));
  const report = {
    ready: true,
    uplinks: [{ name: "eth0", driver: "kernel" }],
    drops: Object.fromEntries(many(30, (position) => [`reason${position}`, position % 10 ? 0 : 5])),
    pods: many(250, (position) => ({ namespace: "x", name: `pod${position}`, addresses: [] })),
    peers: many(1000, (position) => ({ name: `node${position}` })),
    problems: many(100, (position) => `problem ${position}`),
  };
  writeFileSync(`${runDir}/config`, `runDir: ${runDir}`);
  const stop = serve(
    `${runDir}/agent.sock`,
    async () => JSON.stringify(report),
    (error) => expect.fail(error.message),
  );
  const log = vi.spyOn(console, "log").mockImplementation(() => {});
  try {
    await status(`${runDir}/config`, false);
    await status(`${runDir}/config`, false, { all: true });
  } finally {
    stop();
    rmSync(runDir, { recursive: true });
  }
  const [summary, all] = log.mock.calls.flat();
  expect(summary.split("\n").length).toBeLessThan(12);
  expect(parse(summary)).toMatchObject({ pods: 250, peers: 1000, problems: { 3: expect.stringContaining("97 more") } });
  expect(parse(all)).toEqual(report);
});

it.each([
  ["token: abc123", "token: [redacted]"],
  ['{"client-key-data":"abc"}', '{"client-key-data":"[redacted]"}'],
  ['"{\\"apiKey\\":\\"abc\\"}"', '"{\\"apiKey\\":\\"[redacted]\\"}"'],
  [
    "curl -H 'Authorization: Bearer abc' https://me:pw@host/",
    "curl -H 'Authorization: Bearer [redacted]' https://[redacted]@host/",
  ],
  ["join --token abc PASSWORD=x", "join --token [redacted] PASSWORD=[redacted]"],
  ["a\n-----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY-----\nb", "a\n[redacted]\nb"],
  ["it was swordfish!", "it was [redacted]!"],
  ["privateKeyFile: /etc/key", "privateKeyFile: /etc/key"],
])("redacts %j", (text, result) => expect(redact(text, ["swordfish", ""])).toBe(result));

it("bounds a recording in a pod whose kubectl could go unnoticed, and no other", () => {
  const said = vi.spyOn(console, "error").mockImplementation(() => {});
  onTestFinished(() => vi.unstubAllEnvs());
  vi.stubEnv("KUBERNETES_SERVICE_HOST", "");
  expect(secondsToRecord({ tethered: false })).toBeUndefined();
  vi.stubEnv("KUBERNETES_SERVICE_HOST", "10.96.0.1");
  expect([{ tethered: true }, { seconds: 7200 }, {}].map(secondsToRecord)).toEqual([undefined, 7200, 600]);
  expect(said).toHaveBeenCalledExactlyOnceWith(expect.stringContaining("--seconds"));
});
