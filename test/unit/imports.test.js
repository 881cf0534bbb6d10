import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, it } from "vitest";
import { ROOT } from "../rig/machine.js";

const FEATURE = ["src/model", "src/config", "src/reconcile", "src/linux", "src/vpp", "vpp-api"];
const MAY_IMPORT = {
  "vpp-api": [],
  "binapi-gen": ["vpp-api"],
  "src/model": [],
  "src/config": ["src/model"],
  "src/reconcile": [],
  "src/linux": ["src/model", "src/reconcile"],
  "src/vpp": ["src/model", "src/reconcile", "src/linux", "vpp-api"],
  "src/uplink": FEATURE,
  "src/tap": FEATURE,
  "src/punt": FEATURE,
  "src/pod": FEATURE,
  "src/overlay": FEATURE,
  "src/policy": FEATURE,
  "src/service": FEATURE,
  "src/ebpf": ["src/model", "src/reconcile", "src/linux"],
  "src/selftest": ["src/model"],
  "src/kube": ["src/model"],
  "src/cni": ["src/model"],
};
const WIRING = ["src/agent", "src/cli"];

const layerOf = (path) => /^(src\/)?[^/]+/.exec(path)[0];

it("imports only in the directions that the architecture allows", () => {
  const files = ["src", "vpp-api", "binapi-gen"].flatMap((top) =>
    readdirSync(`${ROOT}${top}`, { recursive: true }).map((name) => join(top, name)),
  );
  const imports = files
    .filter((file) => file.endsWith(".ts") && !WIRING.includes(layerOf(file)))
    .flatMap((file) =>
      [...readFileSync(`${ROOT}${file}`, "utf8").matchAll(/^(?:import|export|\}).* from "([^"]+)";$/gm)].map(
        ([, target]) => ({ file, target }),
      ),
    );
  const wrong = imports.filter(({ file, target }) => {
    if (!target.startsWith(".")) return layerOf(file) === "vpp-api" && !target.startsWith("node:");
    return ![layerOf(file), ...MAY_IMPORT[layerOf(file)]].includes(layerOf(join(dirname(file), target)));
  });
  expect(imports.length).toBeGreaterThan(100);
  expect(wrong).toEqual([]);
});
