/** Policy on an eBPF node: all the rules are one map entry, so that a packet sees either the old ones or the new. */
import { pack, sizeOf } from "../ebpf/layouts.ts";
import { byNumber, entryHandler, entryKind, mappedBits } from "../ebpf/map-kind.ts";
import type { Maps } from "../ebpf/maps.ts";
import { u32 } from "../linux/attributes.ts";
import { addressOf, familyOf, fromNumber, lengthOf } from "../model/address.ts";
import { ACTIONS, type CompiledPolicy, type FlatRule, MAX_RULES } from "../model/policy.ts";
import type { Handler, Resource } from "../reconcile/kind.ts";

const policyEntry = entryKind<readonly FlatRule[]>("policy");

function packPolicy(rules: readonly FlatRule[]): Buffer {
  const mask = (prefix: string): string =>
    fromNumber((1n << 128n) - (1n << BigInt(128 - lengthOf(prefix) - mappedBits(prefix))), 6);
  const packed = rules.map(({ action, protocol, ports, from, to }) =>
    pack("rule", {
      from: addressOf(from),
      from_mask: mask(from),
      to: addressOf(to),
      to_mask: mask(to),
      first_port: ports?.[0] ?? 0,
      last_port: ports?.[1] ?? 65535,
      version: familyOf(from),
      any_protocol: Number(protocol === undefined),
      protocol: protocol ?? 0,
      verdict: ACTIONS.indexOf(action),
    }),
  );
  return Buffer.concat([u32(rules.length), ...packed], 4 + MAX_RULES * sizeOf("rule"));
}

/** The programs know by themselves which packets come from inside the node, so they need no list of trusted sources. */
export const policyResources = ({ rules }: CompiledPolicy): Resource[] => [policyEntry({ key: "0", value: rules })];

export const policyHandler = (maps: Maps): Handler =>
  entryHandler(policyEntry, maps, { keys: byNumber, bytesOf: packPolicy });
