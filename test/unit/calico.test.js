import { describe, expect, it } from "vitest";
import { parseConfig } from "../../src/config/load.ts";
import { fillPlaceholders } from "../../src/config/placeholders.ts";
import { STOCK_ENVIRONMENT } from "../rig/calico.js";

const read = (changes, file = "") => parseConfig(file, { ...STOCK_ENVIRONMENT, ...changes }).settings;
const interfaces = (...uplinkInterfaces) => ({ CALICOVPP_INTERFACES: JSON.stringify({ uplinkInterfaces }) });

describe("Calico VPP's environment", () => {
  it("gives the uplinks, the main one first, with keys in any case", () => {
    const { uplinks } = read(
      interfaces(
        { interfaceName: "eth1", vppDriver: "" },
        { INTERFACENAME: "eth2", vppdriver: "avf", isMain: true, rx: 4, txqsz: 0 },
      ),
    );
    expect(uplinks).toMatchObject([
      { name: "eth2", driver: "avf", rxQueues: 4 },
      { name: "eth1", driver: "auto" },
    ]);
  });

  it("gives way to the file, and means Kubernetes inside a pod", () => {
    expect(read({ KUBERNETES_SERVICE_HOST: "10.96.0.1" }, "DataPlane: auto\nhttp: { port: 1 }")).toMatchObject({
      dataplane: "auto",
      http: { address: "::", port: 1 },
      kubernetes: {},
      serviceCidrs: ["10.96.0.0/12"],
    });
  });

  it("names what it does not implement", () => {
    const { notices } = read({
      CALICOVPP_BGP_LOG_LEVEL: "info",
      CALICOVPP_FEATURE_GATES: '{"vclEnabled": true, "ipsecEnabled": false}',
    });
    expect(notices.join("\n")).toMatch(/CALICOVPP_BGP_LOG_LEVEL is not implemented[^]*vclEnabled is not implemented/);
  });

  it.each([
    [{ CALICOVPP_FEATURE_GATES: '{"IPSecEnabled": true}' }, "ipsecEnabled is not supported"],
    [{ CALICOVPP_INTERFACES: "{" }, "CALICOVPP_INTERFACES is not JSON"],
    [interfaces({ interfaceName: "eth0", physicalNetworkName: "storage" }), "physicalNetworkName"],
    [interfaces({ interfaceName: "eth0", isMain: true }, { interfaceName: "eth1", isMain: true }), "two uplinks"],
    [interfaces(), "name the interface"],
  ])("refuses %j", (changes, message) => expect(() => read(changes)).toThrow(message));

  it("fills in an annotation only if it is plain text", () => {
    const config = read({ CALICOVPP_HOOK_VPP_RUNNING: "echo __NODE_ANNOTATION:example.org/rack__" });
    const fill = (annotations) => fillPlaceholders(config, { annotations });
    expect(fill({ "example.org/rack": "r 7" }).hooks.vppRunning).toBe("echo r 7");
    expect(() => fill({ "example.org/rack": "$(id)" })).toThrow("not plain text");
    expect(() => fill()).toThrow("stands for nothing");
  });
});
