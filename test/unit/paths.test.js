import { chmodSync, existsSync, mkdtempSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { afterEach, beforeEach, describe, expect, it } from "vitest";
import { memifOf } from "../../src/cni/memif.ts";
import { NodeModel } from "../../src/model/node.ts";
import { RunPaths } from "../../src/model/paths.ts";
import { compilePeer } from "../../src/peer/compile.ts";
import { NodeKey, publicKeyOf, readKeyFile } from "../../src/peer/key.ts";
import { newKeys } from "../rig/keys.js";

describe("the path to a peer", () => {
  const [own, theirs] = [newKeys().publicKey, newKeys().publicKey];
  const RANGE = "10.244.2.0/24";

  function compiled({ mode = "vxlan", wireguard = {}, address = "192.168.0.2", publicKey, route }) {
    const model = new NodeModel({ node: "a", overlay: { mode }, wireguard });
    model.setNode("a", { name: "a", addresses: ["192.168.0.1"], podCidrs: ["10.244.1.0/24"], publicKey: own });
    model.setNode("b", { name: "b", addresses: [address], podCidrs: [RANGE], publicKey });
    const site = {
      node: model.view,
      subnets: [{ prefix: "192.168.0.0/24", link: 2 }],
      routeTo: () => route && { prefix: route, link: 2 },
      exitFor: () => ({ isRuled: false }),
    };
    const { routes, problems, warnings } = compilePeer(model.peers.get("b"), 1500, site);
    return { ...routes[0], said: [...problems, ...warnings].join() };
  }

  const FAR = "192.168.9.2";
  const ON = { enabled: true };
  it.each([
    [{}, { path: "vxlan", mtu: 1450 }, /^$/],
    [{ mode: "crossSubnet" }, { path: "direct", nextHop: "192.168.0.2" }, /^$/],
    [{ mode: "crossSubnet", address: FAR, route: RANGE }, { path: "vxlan" }, /^$/],
    [{ mode: "direct", route: RANGE }, { path: "direct", hostRoute: RANGE, mtu: 1500 }, /^$/],
    [{ mode: "direct", address: FAR, route: "0.0.0.0/0" }, { path: "direct" }, /but the default one/],
    [{ mode: "direct", address: FAR }, { path: "none" }, /no route/],
    [{ mode: "direct", wireguard: ON, publicKey: theirs }, { path: "wireguard", mtu: 1440 }, /^$/],
    [{ wireguard: ON }, { path: "vxlan" }, /not encrypted/],
    [{ wireguard: { ...ON, strict: true } }, { path: "none" }, /strict/],
    [{ wireguard: ON, publicKey: "nonsense" }, { path: "none" }, /malformed/],
    [{ wireguard: ON, publicKey: own }, { path: "none" }, /key is that of/],
  ])("with %j", (given, expected, said) => {
    expect(compiled(given)).toMatchObject({ ...expected, said: expect.stringMatching(said) });
  });
});

describe("the node's key", () => {
  let folder;
  beforeEach(() => {
    folder = mkdtempSync(`${tmpdir()}/tapwright-test-`);
  });
  afterEach(() => rmSync(folder, { recursive: true }));

  function fileWith(text, mode = 0o600) {
    writeFileSync(`${folder}/key`, text);
    chmodSync(`${folder}/key`, mode);
    return `${folder}/key`;
  }

  it("has the public half that RFC 7748 gives", () => {
    const key = Buffer.from("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a", "hex");
    expect(Buffer.from(publicKeyOf(key), "base64").toString("hex")).toBe(
      "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a",
    );
  });

  it("is read as an editor saves it, and refused by name if it is malformed or open to others", () => {
    const { privateKey } = newKeys();
    expect(readKeyFile(fileWith(`\uFEFF${privateKey}\r\n\r\n`)).toString("base64")).toBe(privateKey);
    expect(() => readKeyFile(fileWith(privateKey, 0o644))).toThrow("others than root");
    expect(() => readKeyFile(fileWith(privateKey.slice(1)))).toThrow(/key is malformed\. It must[^=]*$/);
    expect(() => readKeyFile(`${folder}/none`)).toThrow("does not exist");
  });

  it("is made once, saved only when it is used, and kept when its file goes bad", () => {
    const [paths, settings] = [new RunPaths(folder), { settings: { wireguard: { enabled: true } }, encryption: {} }];
    const key = new NodeKey(paths);
    const publicKey = key.refresh(settings);
    expect(existsSync(paths.key)).toBe(false);
    key.take();
    expect([statSync(paths.key).mode & 0o777, new NodeKey(paths).refresh(settings)]).toEqual([0o600, publicKey]);
    writeFileSync(paths.key, "oops");
    expect([key.refresh(settings), key.problem]).toEqual([publicKey, expect.stringContaining("malformed")]);
  });
});

describe("the annotations of memif", () => {
  const [PORTS, SPEC, VCL] = ["vppExtraMemifPorts", "vppExtraMemifSpec", "vppVcl"].map(
    (name) => `cni.projectcalico.org/${name}`,
  );

  it("are read in any letter case and spacing", () => {
    expect(memifOf({ [PORTS]: " TCP:80 , udp:5-9,\n", [SPEC]: '{"isL3": true, "rxMode": "Adaptive"}' }).memif).toEqual({
      ports: [
        { protocol: 6, first: 80, last: 80 },
        { protocol: 17, first: 5, last: 9 },
      ],
      layer: 3,
      rxMode: "adaptive",
    });
    expect(memifOf({ other: "x" })).toEqual({});
  });

  it.each([
    [{ [PORTS]: "" }, PORTS],
    [{ [PORTS]: "udp:0" }, PORTS],
    [{ [PORTS]: "sctp:5" }, PORTS],
    [{ [PORTS]: "udp:1,".repeat(33) }, PORTS],
    [{ [PORTS]: "udp:1", [SPEC]: "{" }, SPEC],
    [{ [PORTS]: "udp:1", [SPEC]: '{"speed": 1}' }, SPEC],
    [{ [SPEC]: "{}" }, SPEC],
    [{ [VCL]: "enable" }, VCL],
  ])("refuse %j by name", (annotations, name) => expect(() => memifOf(annotations)).toThrow(`the annotation ${name}`));
});
