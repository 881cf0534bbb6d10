/** Classic BPF, which the kernel takes as plain data: socket and tc filters for a node that may have no libbpf. */
import { u32 } from "./attributes.ts";

/** A bare string is a label. Loads are from the frame's start; "keep" saves the loaded value for "if kept". */
export type Line =
  | string
  | readonly ["load" | "load16" | "load8" | "return", number]
  | readonly ["if" | "unless", value: number, label: string]
  | readonly ["if kept", label: string]
  | readonly ["keep"];

const CODES = {
  load: 0x20,
  load16: 0x28,
  load8: 0x30,
  return: 0x06,
  if: 0x15,
  unless: 0x15,
  "if kept": 0x1d,
  keep: 0x07,
} as const;

export function assemble(lines: readonly Line[]): Buffer {
  const instructions = lines.filter((line) => typeof line !== "string");
  const place = (label: string): number =>
    lines.slice(0, lines.indexOf(label)).filter((line) => typeof line !== "string").length;
  const words = instructions.flatMap(([name, first = 0, second], position) => {
    const label = typeof first === "string" ? first : second;
    const jump = label === undefined ? 0 : (place(label) - position - 1) << (name === "unless" ? 24 : 16);
    return [CODES[name] | jump, typeof first === "number" ? first : 0];
  });
  return u32(...words);
}
