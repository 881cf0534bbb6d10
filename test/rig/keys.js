/** WireGuard keys for lab nodes. */
import { generateKeyPairSync } from "node:crypto";

export function newKeys() {
  const { privateKey, publicKey } = generateKeyPairSync("x25519");
  const raw = (key, type) => key.export({ format: "der", type }).subarray(-32).toString("base64");
  return { privateKey: raw(privateKey, "pkcs8"), publicKey: raw(publicKey, "spki") };
}

export const keyFileOf = (node) => `/run/lab/${node.name}/key`;

/** Gives a lab node a new key, in the file that `keyFileOf` names. */
export async function giveKey(node) {
  Object.assign(node, newKeys());
  await node.machine.call("write", { path: keyFileOf(node), text: `${node.privateKey}\n` });
  await node.machine.sh(`chmod 600 ${keyFileOf(node)}`);
}
