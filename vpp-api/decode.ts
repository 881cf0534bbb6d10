import { endianness } from "node:os";
import { VppCodecError } from "./errors.ts";
import { type Composite, type Layout, type Message, minimumSize, type Scalar } from "./schema.ts";

/** A position in received bytes. Decoded values never share memory with them. */
export class Input {
  readonly bytes: Buffer;
  readonly view: DataView;
  at = 0;
  end: number;

  constructor(bytes: Buffer) {
    this.bytes = bytes;
    this.view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    this.end = bytes.length;
  }

  /** Checks that `size` bytes remain, before anything is allocated for them. */
  need(size: number): void {
    if (this.at + size > this.end) throw new VppCodecError("the message is shorter than its layout");
  }

  take(size: number): number {
    this.need(size);
    this.at += size;
    return this.at - size;
  }

  copy(size: number): Uint8Array {
    const at = this.take(size);
    const copy = new Uint8Array(size);
    // For an address, a loop beats making the view that `set` needs.
    if (size > 32) copy.set(this.bytes.subarray(at, at + size));
    else for (let i = 0; i < size; i++) copy[i] = this.bytes[at + i] as number;
    return copy;
  }

  text(length: number): string {
    const size = length || this.view.getUint32(this.take(4));
    const at = this.take(size);
    let stop = at;
    while (stop < at + size && this.bytes[stop] !== 0) stop++;
    return this.bytes.toString("utf8", at, stop);
  }
}

type Read = (input: Input) => unknown;

const SCALARS: Readonly<Record<Scalar, string>> = {
  u8: "view.getUint8(input.take(1))",
  i8: "view.getInt8(input.take(1))",
  bool: "view.getUint8(input.take(1)) !== 0",
  u16: "view.getUint16(input.take(2))",
  i16: "view.getInt16(input.take(2))",
  u32: "view.getUint32(input.take(4))",
  i32: "view.getInt32(input.take(4))",
  u64: "view.getBigUint64(input.take(8))",
  i64: "view.getBigInt64(input.take(8))",
  f64: `view.getFloat64(input.take(8), ${endianness() === "LE"})`,
};

/**
 * Compiles a reader. An object literal per layout gives every row one hidden class, which is most of a
 * dump's speed. Only numbers and JSON-quoted names enter the source.
 */
function compile(layout: Composite): Read {
  const nested: Read[] = [];
  const lines: string[] = [];
  const local = (name: string): string => `f${layout.fields.findIndex(([field]) => field === name)}`;

  function expression(part: Layout): string {
    if (typeof part === "string") return SCALARS[part];
    if (part.kind === "string") return `input.text(${Number(part.length)})`;
    if (part.kind !== "array") return `n${nested.push(readerOf(part)) - 1}(input)`;
    const size = minimumSize(part.of);
    const rest = `Math.floor((input.end - input.at) / ${size})`;
    const count = typeof part.length === "string" ? `Math.max(0, Number(${local(part.length)}))` : part.length || rest;
    if (part.of === "u8") return `input.copy(${count})`;
    const id = lines.length;
    lines.push("");
    lines[id] = `const c${id} = ${count}; input.need(c${id} * ${size}); const a${id} = [];`;
    lines.push(`for (let i = 0; i < c${id}; i++) {`);
    const item = expression(part.of);
    lines.push(`a${id}.push(${item}); }`);
    return `a${id}`;
  }

  layout.fields.forEach(([, member], position) => {
    if (layout.kind === "union") lines.push("input.at = start;");
    const value = expression(member);
    lines.push(`const f${position} = ${value};`);
  });
  if (layout.kind === "union") lines.push(`input.at = start + ${minimumSize(layout)};`);
  const result = layout.fields.map(([name], position) => `${JSON.stringify(name)}: f${position}`).join(", ");
  const body = `const view = input.view, start = input.at;\n${lines.join("\n")}\nreturn { ${result} };`;
  // oxlint-disable-next-line typescript/no-implied-eval
  const factory = new Function(...nested.map((_, position) => `n${position}`), `return (input) => {\n${body}\n};`);
  return (factory as (...readers: Read[]) => Read)(...nested);
}

const readers = new WeakMap<Composite | Message, Read>();

export function readerOf(source: Composite | Message): Read {
  let read = readers.get(source);
  if (!read) {
    read = compile("kind" in source ? source : { kind: "struct", fields: source.fields });
    readers.set(source, read);
  }
  return read;
}

/** Decodes a whole message, id included. Bytes past its layout are ignored, as VPP ignores them. */
export function decode<Body>(message: Message<Body>, bytes: Buffer): Body {
  const input = new Input(bytes);
  input.take(2);
  return readerOf(message)(input) as Body;
}
