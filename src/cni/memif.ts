/** Reads the annotations with which a pod asks for a memif port. They are those of Calico VPP. */
import { z } from "zod";
import type { Pod } from "../model/pod.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { CniError, CODE } from "./error.ts";

export type Annotations = Readonly<Record<string, string>>;

const PREFIX = "cni.projectcalico.org/";
const PORTS = `${PREFIX}vppExtraMemifPorts`;
const SPEC = `${PREFIX}vppExtraMemifSpec`;
const VCL = `${PREFIX}vppVcl`;
const MAX_RANGES = 32;
const MAX_LENGTH = 4096;

/** The application, as memif's client, chooses the queues and their sizes. So these are checked, and need no more. */
const count = z.int().min(0).max(65536).optional();
const spec = z.strictObject({
  rx: count,
  tx: count,
  rxqsz: count,
  txqsz: count,
  isl3: z.boolean().default(false),
  rxmode: z.enum(["polling", "interrupt", "adaptive"]).default("polling"),
});

function refuse(annotation: string, why: string): never {
  throw new CniError(CODE.CONFIG, `the annotation ${annotation}: ${why}`);
}

function portsIn(text: string): NonNullable<Pod["memif"]>["ports"] {
  const items = text
    .split(",")
    .map((item) => item.trim())
    .filter(Boolean);
  if (items.length === 0 || items.length > MAX_RANGES)
    refuse(PORTS, `expected 1 to ${MAX_RANGES} ranges, such as udp:4444-4450`);
  return items.map((item) => {
    const [, protocol = "", from, to = from] =
      /^(tcp|udp)\s*:\s*(\d{1,5})(?:\s*-\s*(\d{1,5}))?$/.exec(item.toLowerCase()) ?? [];
    const [first, last] = [Number(from), Number(to)];
    if (!(first >= 1 && first <= last && last <= 65535))
      refuse(
        PORTS,
        `${JSON.stringify(item.slice(0, 40))} is not tcp or udp with a port or a range, such as udp:4444-4450`,
      );
    return { protocol: protocol === "tcp" ? PROTOCOLS.tcp : PROTOCOLS.udp, first, last };
  });
}

/** Calico's reader takes keys in any letter case, so this does too. */
function specIn(text: string): z.output<typeof spec> {
  let json: unknown;
  try {
    json = JSON.parse(text.toLowerCase());
  } catch {
    refuse(SPEC, 'it is not JSON, such as {"isl3": true}');
  }
  const { data, error } = spec.safeParse(json);
  return data ?? refuse(SPEC, z.prettifyError(error).replaceAll("\n", " "));
}

/** Throws a `CniError` that names an annotation which is wrong, or which stock VPP cannot honour. */
export function memifOf(annotations: Annotations = {}): Pick<Pod, "memif"> {
  for (const name of [PORTS, SPEC])
    if ((annotations[name]?.length ?? 0) > MAX_LENGTH) refuse(name, `it is longer than ${MAX_LENGTH} characters`);
  if (annotations[VCL]?.trim().toLowerCase() === "enable")
    refuse(VCL, "tapwright does not give pods VPP's host stack. Use memif.");
  const [ports, written] = [annotations[PORTS], annotations[SPEC]];
  if (ports === undefined)
    return written === undefined ? {} : refuse(SPEC, `it needs ${PORTS}, which says what the memif gets`);
  const { isl3, rxmode } = specIn(written ?? "{}");
  return { memif: { ports: portsIn(ports), layer: isl3 ? 3 : 2, rxMode: rxmode } };
}
